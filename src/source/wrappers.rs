//! The prefixes and infixes that training wrappers add to tensor names.

/// These wrap the whole model: DistributedDataParallel and DeepSpeed, Lightning, TRL's model with
/// a value head, and peft.
const PREFIXES: [&str; 4] =
    ["module.", "_forward_module.", "pretrained_model.", "base_model.model."];

/// peft keeps a module that it adapts under this name.
pub(super) const BASE_LAYER: &str = "base_layer";

/// These wrap a module at any depth: `torch.compile`, FSDP on GPUs and on XLA, activation
/// checkpointing, and peft.
const INFIXES: [&str; 6] = [
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_fpw_module",
    "_orig_module",
    "_checkpoint_wrapped_module",
    BASE_LAYER,
];

/// The name that the model itself has for a tensor or a module.
pub(super) fn unwrapped(name: &str) -> String {
    let words: Vec<_> = name.split('.').filter(|word| !INFIXES.contains(word)).collect();
    // Early BERT checkpoints have TensorFlow's names.
    let name = words.join(".").replace("LayerNorm.gamma", "LayerNorm.weight");
    let name = name.replace("LayerNorm.beta", "LayerNorm.bias");
    let mut rest = name.as_str();
    while let Some(inner) = PREFIXES.iter().find_map(|prefix| rest.strip_prefix(prefix)) {
        rest = inner;
    }
    rest.into()
}
