//! Finds the special tokens in a text, as llama.cpp's `tokenizer_st_partition` does.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use aho_corasick::AhoCorasick;

use super::end_of_generation::{self, NAMES};
use crate::error::{Result, fault};
use crate::tokenizer::{TokenType, phi3};

pub enum Fragment<'a> {
    Text(&'a str),
    Token(u32),
}

struct Special {
    id: u32,
    is_control: bool,
    rstrip: bool,
}

pub struct Specials {
    tokens: Vec<Special>,
    finder: AhoCorasick,
}

impl Specials {
    /// `strips` is Phi-3's switch.
    pub fn new(texts: &[Vec<u8>], kinds: &[i32], strips: bool) -> Result<Self> {
        let has = |text: &str| texts.iter().any(|it| it == text.as_bytes());
        let (mut tokens, mut patterns) = (Vec::new(), Vec::new());
        for (id, text) in texts.iter().enumerate() {
            let is = |kind: TokenType| kinds.get(id) == Some(&(kind as i32));
            let is_named = || {
                let name = NAMES.iter().find(|name| name.as_bytes() == text);
                name.is_some_and(|name| !end_of_generation::is_exempt(name, has))
            };
            let is_control = is(TokenType::Control) || is(TokenType::Unknown) || is_named();
            if (is_control || is(TokenType::UserDefined))
                && let Ok(text) = str::from_utf8(text)
                && !text.is_empty()
            {
                let rstrip = strips && !phi3::UNSTRIPPED.contains(&text);
                tokens.push(Special { id: id as u32, is_control, rstrip });
                patterns.push(text);
            }
        }
        let finder = AhoCorasick::new(patterns)
            .map_err(|cause| fault!("the model has too many special tokens: {cause}"))?;
        Ok(Self { tokens, finder })
    }

    /// Longer tokens take their places first. Control tokens count only with `parse_special`.
    pub fn partition<'a>(&self, text: &'a str, parse_special: bool) -> Vec<Fragment<'a>> {
        let token = |found: &aho_corasick::Match| &self.tokens[found.pattern()];
        let mut matches: Vec<_> = (self.finder.find_overlapping_iter(text))
            .filter(|found| parse_special || !token(found).is_control)
            .collect();
        matches.sort_by_key(|found| (Reverse(found.len()), found.pattern(), found.start()));
        // From each token's start to its end and its id.
        let mut taken = BTreeMap::<usize, (usize, u32)>::new();
        for found in matches {
            let before = taken.range(..found.end()).next_back();
            if before.is_some_and(|(_, &(end, _))| end > found.start()) {
                continue;
            }
            let mut end = found.end();
            if token(&found).rstrip {
                let limit = taken.range(end..).next().map_or(text.len(), |(&start, _)| start);
                let is_c_space = |letter| matches!(letter, ' ' | '\t'..='\r');
                end = limit - text[end..limit].trim_start_matches(is_c_space).len();
            }
            taken.insert(found.start(), (end, token(&found).id));
        }
        let (mut fragments, mut at) = (Vec::new(), 0);
        for (start, (end, id)) in taken {
            fragments.extend((at < start).then(|| Fragment::Text(&text[at..start])));
            fragments.push(Fragment::Token(id));
            at = end;
        }
        fragments.extend((at < text.len()).then(|| Fragment::Text(&text[at..])));
        fragments
    }
}
