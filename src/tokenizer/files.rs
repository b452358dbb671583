//! What a tokenizer's JSON files say, apart from the vocabulary.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::error::{Result, fault};
use crate::source::Folder;

pub(super) const TOKENIZER: &str = "tokenizer.json";

pub(super) struct Files {
    /// tokenizer_config.json, or null.
    pub settings: Value,
    pub pipeline: Option<Pipeline>,
    /// The added tokens of added_tokens.json, then of the settings, which know better.
    pub declared: Vec<Added>,
}

/// tokenizer.json without its model, which is large and not always needed.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Pipeline {
    pub added_tokens: Vec<Added>,
    pub normalizer: Value,
    pub pre_tokenizer: Value,
    pub post_processor: Value,
}

#[derive(Deserialize)]
pub(super) struct Added {
    #[serde(default)]
    pub id: u32,
    pub content: String,
    /// Absent where the file does not say.
    pub special: Option<bool>,
}

impl Files {
    pub fn read(folder: &mut Folder) -> Result<Self> {
        let settings: Value = folder.json_if_present("tokenizer_config.json")?.unwrap_or_default();
        let listed: BTreeMap<String, u32> =
            folder.json_if_present("added_tokens.json")?.unwrap_or_default();
        let described =
            Option::<BTreeMap<u32, Added>>::deserialize(&settings["added_tokens_decoder"])
                .map_err(|cause| {
                    fault!("tokenizer_config.json: `added_tokens_decoder`: {cause}")
                })?;
        let declared =
            (listed.into_iter().map(|(content, id)| Added { id, content, special: None }))
                .chain(described.into_iter().flatten().map(|(id, added)| Added { id, ..added }))
                .collect();
        Ok(Self { settings, pipeline: folder.json_if_present(TOKENIZER)?, declared })
    }

    /// The text of the token with a role such as `bos`.
    pub fn token(&self, role: &str) -> Option<&str> {
        let token = &self.settings[format!("{role}_token")];
        token.as_str().or(token["content"].as_str())
    }
}

impl Pipeline {
    pub fn is_byte_level(&self) -> bool {
        steps(&self.pre_tokenizer).iter().any(|step| step["type"] == "ByteLevel")
    }
}

/// The steps of a normalizer, pre-tokenizer or post-processor, with its sequences opened.
pub(super) fn steps(stage: &Value) -> Vec<&Value> {
    let lists = ["normalizers", "pretokenizers", "processors"];
    match lists.iter().find_map(|list| stage[list].as_array()) {
        Some(inner) => inner.iter().flat_map(steps).collect(),
        None => Vec::from_iter((!stage.is_null()).then_some(stage)),
    }
}
