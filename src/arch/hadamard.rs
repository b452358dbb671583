//! Where the runtimes that read `prism.hadamard.*` keys apply a Hadamard transform.

use super::role::{HEAD_NAMES, block_of};

/// Those whose runtimes transform the input of every projection.
pub(crate) const ARCHITECTURES: &[&str] =
    &["llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next"];

#[rustfmt::skip]
const PROJECTIONS: &[&str] = &[
    "attn_q", "attn_k", "attn_v", "attn_qkv", "attn_gate", "attn_output", GROUPED,
    "ffn_gate", "ffn_up", "ffn_down", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps",
    "ffn_gate_up_exps", "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp",
];

/// The one projection whose columns a runtime can permute: it groups value heads by key head.
pub(crate) const GROUPED: &str = "ssm_out";

/// `attn_q` for `blk.3.attn_q.weight`.
fn stem(name: &str) -> Option<&str> {
    name.strip_prefix(&format!("blk.{}.", block_of(name)?))?.strip_suffix(".weight")
}

pub(crate) fn transforms_input(name: &str) -> bool {
    name == HEAD_NAMES[0] || stem(name).is_some_and(|stem| PROJECTIONS.contains(&stem))
}

pub(crate) fn groups_heads(name: &str) -> bool {
    stem(name) == Some(GROUPED)
}
