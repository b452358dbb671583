//! Finds the special tokens in a text, as llama.cpp's `tokenizer_st_partition` does.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use aho_corasick::AhoCorasick;

use super::Keys;
use super::end_of_generation::{self, NAMES};
use crate::error::{Result, fault};
use crate::format::gguf::Value;
use crate::tokenizer::{TokenType, phi3};

/// llama.cpp makes control tokens of these markers for infilling.
const INFILL: &str = "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> \
    <|code_prefix|> <|prefix|> <|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> \
    <|code_suffix|> <|suffix|> <|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> \
    <|code_middle|> <|middle|> <|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD] <|fim_repo|> \
    <|repo_name|> <fim-repo> <REPO> <reponame> <|file_sep|>";

/// It makes user-defined tokens of gpt-oss's markers, so that replies show them.
const HARMONY: [&str; 4] = ["<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"];

pub enum Fragment<'a> {
    Text(&'a str),
    Token(u32),
}

struct Special {
    id: u32,
    is_control: bool,
    lstrip: bool,
    rstrip: bool,
}

pub struct Specials {
    tokens: Vec<Special>,
    finder: AhoCorasick,
}

impl Specials {
    pub fn new(keys: Keys<'_>) -> Result<Self> {
        let (texts, kinds) = (keys.texts("tokens")?, keys.kinds());
        let (strips, mask) = (phi3::strips(keys.0), stripping_mask(keys));
        let has = |text: &str| texts.iter().any(|it| it == text.as_bytes());
        let named: HashSet<_> = NAMES.into_iter().chain(INFILL.split(' ')).collect();
        let (mut tokens, mut patterns) = (Vec::new(), Vec::new());
        for (id, text) in texts.iter().enumerate() {
            let is = |kind: TokenType| kinds.get(id) == Some(&(kind as i32));
            let is_exempt = |text| end_of_generation::is_exempt(text, has);
            let Ok(text) = str::from_utf8(text) else { continue };
            let is_control = match text {
                "" => continue,
                "</s>" if is_exempt(text) => continue,
                _ if HARMONY.contains(&text) || is_exempt(text) => false,
                _ if is(TokenType::Control) || is(TokenType::Unknown) => true,
                _ if named.contains(text) => true,
                _ if is(TokenType::UserDefined) => false,
                _ => continue,
            };
            let rstrip = strips && !phi3::UNSTRIPPED.contains(&text);
            tokens.push(Special { id: id as u32, is_control, lstrip: mask == Some(text), rstrip });
            patterns.push(text);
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
            let is_c_space = |letter| matches!(letter, ' ' | '\t'..='\r');
            let (mut start, mut end) = (found.start(), found.end());
            if token(&found).lstrip {
                let limit = before.map_or(0, |(_, &(end, _))| end);
                start = limit + text[limit..start].trim_end_matches(is_c_space).len();
            }
            if token(&found).rstrip {
                let limit = taken.range(end..).next().map_or(text.len(), |(&start, _)| start);
                end = limit - text[end..limit].trim_start_matches(is_c_space).len();
            }
            taken.insert(start, (end, token(&found).id));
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

/// The mask token that swallows the whitespace before it, in the few models where llama.cpp knows so.
fn stripping_mask(keys: Keys<'_>) -> Option<&'static str> {
    let general = |key| keys.0.get(key).and_then(Value::as_str).unwrap_or_default();
    match (keys.text("pre"), general("general.architecture")) {
        (Some("jina-v2-de" | "jina-v2-es" | "jina-v2-code" | "mmbert"), _)
        | (_, "nomic-bert-moe" | "jina-bert-v3") => Some("<mask>"),
        _ => {
            general("general.name").to_ascii_lowercase().contains("modern-bert").then_some("[MASK]")
        }
    }
}
