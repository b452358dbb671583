//! What llama.cpp expects of a family's tokenizer, beyond what its files say.

use super::definition::Definition;
use crate::model::Model;

#[derive(Clone, Copy, Default)]
pub struct Family {
    /// The converter's names for the pre-tokenizer. They only choose among names that fit.
    pub pre: &'static [&'static str],
    /// Tokens for the roles that the folder leaves open, such as `bos`.
    pub roles: &'static [(&'static str, &'static str)],
    /// Whether it generates no text, even where the folder names no pooling.
    pub is_encoder: bool,
}

const GLM: &[&str] = &["glm4", "chatglm-bpe"];

/// llama.cpp knows neither of the tokens that end GLM's turn by its name.
const GLM_ROLES: &[(&str, &str)] = &[
    ("bos", "[gMASK]"),
    ("eot", "<|user|>"),
    ("eom", "<|observation|>"),
    ("unk", "<|endoftext|>"),
];

const GLM4_ROLES: &[(&str, &str)] =
    &[("bos", "<|endoftext|>"), ("eot", "<|user|>"), ("unk", "<|endoftext|>")];

impl Family {
    pub fn of(model: &Model, definition: &Definition) -> Self {
        let named = |pre| Self { pre, ..Self::default() };
        let glm = |roles| Self { roles, ..named(GLM) };
        match model.architecture_name().unwrap_or_default() {
            "glm4moe" | "glm-dsa" | "glm5-next" => glm(GLM_ROLES),
            // GLM-4.7-Flash has DeepSeek's architecture.
            "deepseek2" if definition.id("[gMASK]").is_some() => glm(GLM_ROLES),
            "glm4" => glm(GLM4_ROLES),
            "muse-glimmer" => Self { roles: &[("eot", "<|eot|>")], ..Self::default() },
            "lfm2" | "lfm2moe" => named(&["lfm2"]),
            "llama4" => named(&["llama4"]),
            "minimax-m2" => named(&["minimax-m2"]),
            "olmo" | "olmoe" => named(&["olmo"]),
            "command-r" | "cohere2" => named(&["command-r"]),
            "bert" => Self { is_encoder: true, ..Self::default() },
            _ => Self::default(),
        }
    }
}
