//! The small files that configure a tokenizer, and the class that transformers loads it with.

use serde_json::Value;

use crate::arch::config::Config;
use crate::error::Result;
use crate::source::Folder;

/// A tokenizer class of transformers. All but `Generic` build a pipeline of their own around the
/// vocabulary, and have default special tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// `TokenizersBackend`, which was `PreTrainedTokenizerFast`, or a class that pipe does not know.
    Generic,
    Llama,
    CodeLlama,
    Gemma,
    Gpt2,
    Qwen2,
}

/// An absent file is null.
pub struct Files {
    /// tokenizer_config.json.
    pub settings: Value,
    /// special_tokens_map.json.
    pub special_tokens: Value,
    /// added_tokens.json.
    pub added_tokens: Value,
    /// generation_config.json.
    pub generation: Value,
    /// The keys of config.json that are about the tokenizer.
    pub config: Value,
    pub class: Class,
}

impl Files {
    pub fn read(folder: &mut Folder, config: &Config) -> Result<Self> {
        let mut read = |name| folder.json_if_present::<Value>(name).map(Option::unwrap_or_default);
        let ids = ["bos", "eos", "unk", "sep", "pad", "mask"].map(|it| format!("{it}_token_id"));
        let keys = ids
            .into_iter()
            .chain(["model_type", "tokenizer_class", "type_vocab_size"].map(Into::into));
        let mut files = Self {
            settings: read("tokenizer_config.json")?,
            special_tokens: read("special_tokens_map.json")?,
            added_tokens: read("added_tokens.json")?,
            generation: read("generation_config.json")?,
            config: keys.filter_map(|key| config.get(&key).cloned().map(|it| (key, it))).collect(),
            class: Class::Generic,
        };
        files.class = files.auto_class();
        Ok(files)
    }

    /// The name of the class that the folder asks for, without `Fast`.
    pub fn stated_class(&self) -> Option<&str> {
        let files = [&self.settings, &self.config];
        Some(
            files
                .iter()
                .find_map(|file| file["tokenizer_class"].as_str())?
                .trim_end_matches("Fast"),
        )
    }

    /// Whether it asks for one of these classes, or for none in a model of the type that has them.
    pub fn is_class(&self, classes: &[&str], model_type: &str) -> bool {
        let stated = self.stated_class();
        stated.map_or(self.config["model_type"] == model_type, |class| classes.contains(&class))
    }

    /// Whether transformers uses Qwen3.5's class, which is Qwen2's with another pattern.
    pub fn is_qwen35(&self) -> bool {
        let model_type = self.config["model_type"].as_str().unwrap_or_default();
        ["qwen3_5", "qwen4"].iter().any(|family| model_type.starts_with(family))
            || self.stated_class() == Some("Qwen3_5Tokenizer")
    }

    /// `AutoTokenizer`'s choice. For some model types it overrules the stated class.
    fn auto_class(&self) -> Class {
        match (self.config["model_type"].as_str().unwrap_or_default(), self.stated_class()) {
            ("mistral" | "mixtral" | "phi3" | "olmo2" | "olmo3" | "minimax_m2", _)
            | ("granite" | "granitemoe" | "granitemoehybrid", _) => Class::Generic,
            _ if self.is_qwen35() => Class::Qwen2,
            ("qwen2", _) | (_, Some("Qwen2Tokenizer")) | ("qwen3" | "qwen3_moe", None) => {
                Class::Qwen2
            }
            (_, Some("GemmaTokenizer"))
            | ("gemma2" | "gemma3" | "gemma3_text" | "gemma4" | "gemma4_text", None) => {
                Class::Gemma
            }
            (_, Some("GPT2Tokenizer")) | ("gpt2", None) => Class::Gpt2,
            (_, Some("LlamaTokenizer")) => Class::Llama,
            (_, Some("CodeLlamaTokenizer")) => Class::CodeLlama,
            _ => Class::Generic,
        }
    }

    /// Whether the folder is from before tokenizer_config.json listed the added tokens.
    pub fn is_legacy(&self) -> bool {
        self.settings["added_tokens_decoder"].is_null()
    }

    /// The two files that name special tokens. The one that transformers goes by comes first.
    pub fn naming_tokens(&self) -> [&Value; 2] {
        let files = [&self.settings, &self.special_tokens];
        if self.is_legacy() { [files[1], files[0]] } else { files }
    }

    /// The text of the token with a role such as `bos`, if the folder names one.
    pub fn token(&self, role: &str) -> Option<&str> {
        self.naming_tokens().into_iter().find_map(|file| token_text(&file[format!("{role}_token")]))
    }

    /// The class's token for a role of which the folder says nothing, not even null.
    pub fn default_token(&self, role: &str) -> Option<&'static str> {
        let key = format!("{role}_token");
        if self.naming_tokens().iter().any(|file| file.get(&key).is_some()) {
            return None;
        }
        match (self.class, role) {
            (Class::Gemma, "bos") => Some("<bos>"),
            (Class::Gemma, "eos") => Some("<eos>"),
            (Class::Gpt2, "bos" | "eos") | (Class::Qwen2, "eos") => Some("<|endoftext|>"),
            (Class::Qwen2, _) => None,
            (_, "bos") => Some("<s>"),
            (_, "eos") => Some("</s>"),
            _ => None,
        }
    }
}

/// A token is saved as its text, or as a table with the text under `content`.
pub fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}
