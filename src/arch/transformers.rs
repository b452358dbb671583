//! How the modules of a transformers model, which peft's adapters name, relate to the tensors of
//! its checkpoint.

use super::config::Config;

/// The output head, as a [`module_key`].
pub(crate) const HEAD: &str = "lm_head";

/// The token embedding's key, and the start of the first block's keys in such a model.
const EMBEDDINGS: [(&str, &str); 2] = [("embed_tokens", "layers.0."), ("wte", "h.0.")];

/// Modules that only hold others. Which of them a name has depends on the class that saved it.
const CONTAINERS: [&str; 4] = ["model", "transformer", "language_model", "vision_model"];

/// The module that holds a block's routed experts.
const EXPERTS: &str = "experts";

/// The parameters `[experts, rows, columns]` of that module in their order, each with the
/// projections that it holds one above the other.
pub(crate) const STACKED_EXPERTS: [(&str, &[&str]); 2] =
    [("gate_up_proj", &["gate_proj", "up_proj"]), ("down_proj", &["down_proj"])];

/// A name for a module or its weight that is the same in all of transformers' spellings.
pub(crate) fn module_key(name: &str) -> String {
    let words = name.strip_suffix(".weight").unwrap_or(name).split('.');
    let words = words.filter(|word| !CONTAINERS.contains(word)).map(|word| match word {
        "block_sparse_moe" => "mlp",
        "w1" => "gate_proj",
        "w2" => "down_proj",
        "w3" => "up_proj",
        other => other,
    });
    words.collect::<Vec<_>>().join(".")
}

pub(crate) fn is_embedding(key: &str) -> bool {
    EMBEDDINGS.iter().any(|(embedding, _)| key == *embedding)
}

/// The name that the token embedding has, or would have, in a checkpoint with these names.
pub(crate) fn embedding_name<'a>(
    names: impl Iterator<Item = &'a String> + Clone,
) -> Option<String> {
    let stored = names.clone().find(|name| is_embedding(&module_key(name))).cloned();
    let beside_first_block = |(embedding, block): (&str, &str)| {
        let name = names.clone().find(|name| module_key(name).starts_with(block))?;
        Some(format!("{}{embedding}.weight", name.split_once(block)?.0))
    };
    stored.or_else(|| EMBEDDINGS.into_iter().find_map(beside_first_block))
}

/// Whether the module is one of GPT-2's `Conv1D`, whose weight is `[inputs, outputs]`.
pub(crate) fn is_conv1d(config: &Config, key: &str) -> bool {
    let class = config.get("architectures").and_then(|classes| classes.get(0)?.as_str());
    let is_gpt2 = config.get("model_type").is_some_and(|name| name == "gpt2")
        || class.is_some_and(|class| class.starts_with("GPT2"));
    is_gpt2 && key != HEAD
}

pub(crate) fn holds_experts(key: &str) -> bool {
    key.rsplit('.').next() == Some(EXPERTS)
}

/// Splits the key of one expert's projection into the experts' key, the index and the projection.
pub(crate) fn split_expert(key: &str) -> Option<(&str, usize, &str)> {
    let (expert, projection) = key.rsplit_once('.')?;
    let (experts, index) = expert.rsplit_once('.').filter(|(key, _)| holds_experts(key))?;
    Some((experts, index.parse().ok()?, projection))
}
