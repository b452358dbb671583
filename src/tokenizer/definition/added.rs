//! The added tokens, which up to five files list.

use std::collections::{BTreeMap, HashSet};

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::Value;

use super::{Algorithm, Class, Definition, Files, Prefix};
use crate::error::{Result, fault};
use crate::format::gguf::Metadata;
use crate::model::Model;
use crate::tokenizer::TokenType;

/// The `tokenizers` library's `AddedToken`, with its id.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Added {
    pub id: u32,
    pub content: String,
    pub special: bool,
    pub lstrip: bool,
    pub rstrip: bool,
    pub single_word: bool,
    /// By default, the tokens that are not special are.
    pub normalized: Option<bool>,
    #[serde(skip)]
    pub origin: Origin,
}

/// The last file that described a token.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Origin {
    /// tokenizer.json or tokenizer.model, or a key such as `eos_token`.
    #[default]
    Tokenizer,
    /// added_tokens.json, which gives only an id.
    List,
    /// tokenizer_config.json's `added_tokens_decoder`.
    Decoder,
}

impl Added {
    /// Whether it marks structure, as `<tool>` and `[INST]` do, and is not a word of the text.
    pub fn is_marker(&self) -> bool {
        self.special || self.content.starts_with(['<', '['])
    }
}

impl Definition {
    /// Gathers the added tokens in transformers' order, which decides the ids of the new ones.
    pub fn add_tokens(
        &mut self,
        files: &Files,
        templates: &Metadata,
        rows: usize,
        model: &mut Model,
    ) -> Result<()> {
        let own = std::mem::take(&mut self.added);
        let own_ids: HashSet<_> = own.values().map(|token| token.id).collect();
        let mut listed = listed(files)?;
        listed.retain(|token| token.origin == Origin::Decoder || !own_ids.contains(&token.id));
        let base = self.vocab.values().map(|entry| entry.id.saturating_add(1)).max().unwrap_or(0);
        let (mut next, mut renamed) = (base, HashSet::new());
        let is_in_template = |text: &str| {
            templates.values().any(|it| it.as_str().is_some_and(|it| it.contains(text)))
        };
        for token in own.into_values().chain(listed).filter(|token| !token.content.is_empty()) {
            if let Some(id) = self.id(&token.content) {
                if token.origin != Origin::List || !self.added.contains_key(&token.content) {
                    self.added.insert(token.content.clone(), Added { id, ..token });
                }
                continue;
            }
            let (has_json, is_generic) =
                (self.post_processors.is_some(), files.class == Class::Generic);
            let loses_to_json = has_json && token.id < next && token.origin != Origin::Tokenizer;
            let is_harmless = match loses_to_json {
                // transformers appends it, which matters only if the model can meet it.
                true => {
                    next as usize >= rows
                        && !is_in_template(&token.content)
                        && (is_generic || token.id < base)
                }
                false => token.id == next || !has_json && is_generic && token.id < base,
            };
            if !is_harmless {
                let Added { content, id, .. } = &token;
                let fault = fault!(
                    "the `added_tokens` give {content:?} the id {id}, but the next free id is \
                     {next}, and transformers goes by that"
                );
                model.differ("added_tokens", fault.hint("make the tokenizer's files agree"));
            }
            if !loses_to_json {
                renamed.extend((token.id < base).then_some(token.id));
                next = next.max(token.id.saturating_add(1));
                self.added.insert(token.content.clone(), token);
            }
        }
        self.vocab.retain(|_, entry| !renamed.contains(&entry.id));
        self.add_named(files, next..rows as u32);
        self.add_pieces();
        Ok(())
    }

    /// Adds the tokens that keys such as `eos_token` name. One with no id takes a free row, if any.
    fn add_named(&mut self, files: &Files, mut free: std::ops::Range<u32>) {
        let [first, second] = files.naming_tokens();
        let keys =
            ["bos", "eos", "unk", "sep", "pad", "cls", "mask"].map(|it| format!("{it}_token"));
        let roles = keys.iter().filter_map(|key| first.get(key).or(second.get(key)));
        let lists = ["extra_special_tokens", "additional_special_tokens"];
        let lists = lists.iter().filter_map(|key| first.get(key).or(second.get(key))?.as_array());
        let defaults = ["bos", "eos"].into_iter().filter_map(|role| files.default_token(role));
        let defaults = defaults.filter(|it| files.class != Class::Generic && self.id(it).is_some());
        let own = self.roles.iter().map(|(_, text)| text.as_str());
        let defaults = defaults.chain(own.filter(|text| self.id(text).is_some()));
        let defaults: Vec<_> = defaults.map(Value::from).collect();
        for named in roles.chain(lists.flatten()).chain(&defaults) {
            let token = match named.as_str() {
                Some(text) => Added { content: text.into(), ..Added::default() },
                None => Added::deserialize(named).unwrap_or_default(),
            };
            match self.added.get_mut(&token.content) {
                Some(known) if known.origin == Origin::List => known.special = true,
                None if !token.content.is_empty() => {
                    if let Some(id) = self.id(&token.content).or_else(|| free.next()) {
                        let token = Added { id, special: true, ..token };
                        self.added.insert(token.content.clone(), token);
                    }
                }
                _ => {}
            }
        }
    }

    /// transformers adds tokenizer.model's control and user-defined pieces.
    fn add_pieces(&mut self) {
        for (text, entry) in self.vocab.iter_mut().filter(|_| self.post_processors.is_none()) {
            let special = entry.kind == TokenType::Control;
            if special || entry.kind == TokenType::UserDefined {
                let (id, content, normalized) = (entry.id, text.clone(), Some(false));
                let token = Added { id, content, special, normalized, ..Added::default() };
                self.added.entry(text.clone()).or_insert(token);
            }
        }
    }

    /// Whether an added token is better left to llama.cpp's merges. As a user-defined token it
    /// would be followed by a space prefix, which the folder's tokenizer does not put there.
    pub fn is_left_to_merges(&self, token: &Added) -> bool {
        let has_spaces = token.content.contains('▁');
        let gets_no_prefix = match self.prefix {
            Some(Prefix::First) => true,
            Some(Prefix::Always) => has_spaces,
            Some(Prefix::Never) | None => false,
        };
        gets_no_prefix && !token.is_marker() && self.vocab.contains_key(&token.content)
    }

    /// The text that llama.cpp must find for an added token. It looks before it replaces spaces,
    /// so a SentencePiece vocabulary's own pieces, such as Gemma's `▁▁`, have their spaces back.
    pub fn raw_text(&self, token: &Added) -> String {
        let spaced = token.content.replace('▁', " ");
        let is_piece = matches!(self.algorithm, Algorithm::SentencePiece)
            && self.vocab.contains_key(&token.content);
        let keeps_text = token.is_marker() || self.is_left_to_merges(token);
        match is_piece && !keeps_text && self.id(&spaced).is_none() {
            true => spaced,
            false => token.content.clone(),
        }
    }
}

/// tokenizer_config.json's added tokens, or in an old folder added_tokens.json's, by their ids.
fn listed(files: &Files) -> Result<Vec<Added>> {
    let (name, tokens) = match files.is_legacy() {
        true => {
            let ids = Option::<IndexMap<String, u32>>::deserialize(&files.added_tokens);
            let token =
                |(content, id)| (id, Added { content, origin: Origin::List, ..Added::default() });
            ("added_tokens.json", ids.map(|ids| ids.into_iter().flatten().map(token).collect()))
        }
        false => {
            let all = BTreeMap::<u32, Added>::deserialize(&files.settings["added_tokens_decoder"]);
            let token = |(id, token)| (id, Added { origin: Origin::Decoder, ..token });
            let tokens = all.map(|all| all.into_iter().map(token).collect::<BTreeMap<_, _>>());
            ("tokenizer_config.json: `added_tokens_decoder`", tokens)
        }
    };
    let tokens = tokens.map_err(|cause| fault!("{name}: {cause}"))?;
    Ok(tokens.into_iter().map(|(id, token)| Added { id, ..token }).collect())
}
