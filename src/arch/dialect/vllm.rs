//! compressed-tensors as vLLM 0.36 loads it, and transformers with the package of that name.

use serde_json::{Map, Value};

use super::{CONTAINERS, Dialect, as_published, parts_of, recognised, split_at_block};
use crate::arch::role::{HEAD_NAMES, Role, is_experts};
use crate::arch::{Architecture, towers};
use crate::error::{Result, fault};

pub(crate) struct Vllm(&'static Architecture);

/// By `model_type`, with the reason.
const REFUSED: [(&str, &str); 3] = [
    ("gpt2", "its matrices are `Conv1D` modules, which the package does not quantize"),
    ("gpt_oss", "vLLM reads its experts only in layouts of its own"),
    ("deepseek_v4", "vLLM reads it only in its published FP8 and FP4"),
];

/// The stems of plain linear modules. Those of one line are one module in vLLM, in this order.
const MODULES: &[&[&str]] = &[
    &["attn_q", "attn_k", "attn_v"],
    &["attn_qkv", "attn_gate"],
    &["attn_q_a", "attn_kv_a_mqa"],
    &["attn_q_b"],
    &["attn_output"],
    &["ssm_in"],
    &["ssm_out"],
    &["shortconv.in_proj"],
    &["shortconv.out_proj"],
    &["ffn_gate", "ffn_up"],
    &["ffn_down"],
    &["ffn_gate_shexp", "ffn_up_shexp"],
    &["ffn_down_shexp"],
    &["ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps", "ffn_down_exps"],
];

fn module_of(stem: &str) -> Option<&'static [&'static str]> {
    MODULES.iter().copied().find(|stems| stems.contains(&stem))
}

impl Vllm {
    pub fn of(stated: &Map<String, Value>) -> Result<Self> {
        let (architecture, _) = recognised(stated)?;
        match REFUSED.iter().find(|it| it.0 == architecture.model_type) {
            Some((name, why)) => {
                Err(fault!("the architecture `{name}` has no compressed-tensors form: {why}")
                    .hint("write it as GGUF"))
            }
            None => Ok(Self(architecture)),
        }
    }

    /// Whether its rows may end within a block of FP8, since no others follow them in vLLM.
    pub fn ends_module(gguf: &str) -> bool {
        let is_last = parts_of(gguf).is_some_and(|it| matches!(it.1, "attn_v" | "attn_kv_a_mqa"));
        is_last || matches!(Role::of(gguf), Role::Output | Role::Down) && !is_experts(gguf)
    }

    /// Whether it has a global scale of its own, though it shares its type.
    pub fn scales_alone(gguf: &str) -> bool {
        Role::of(gguf) == Role::Down
    }

    pub fn is_of_experts(module: &str) -> bool {
        module.contains(".experts.")
    }

    /// What a config lists for the module of a weight. transformers and vLLM rename the modules of
    /// some checkpoints, each in its own way, and a pattern serves both.
    pub fn target(weight: &str, has_towers: bool) -> Option<String> {
        let whole = |words: &str| Some(format!(r"re:(.*\.)?{words}(\..*)?$"));
        if let Some(word) = weight.split('.').find(|it| towers::holds(it) || *it == "mtp") {
            return whole(word);
        }
        let module = weight.trim_end_matches(".weight");
        let words = Vec::from_iter(module.split('.'));
        // Where `layers` and the block's number start.
        let block = split_at_block(module).map(|it| it.0.matches('.').count().saturating_sub(2));
        match block {
            Some(at) if Self::is_of_experts(weight) => {
                whole(&format!(r"{}\.(.*\.)?experts", words[at..at + 2].join(r"\.")))
            }
            _ if module == weight || Role::of(weight) == Role::Embedding => None,
            _ if module.starts_with("model.layers.") && !has_towers || words.len() == 1 => {
                Some(module.into())
            }
            _ => {
                let first = block.or(words.iter().position(|it| !CONTAINERS.contains(it)))?;
                Some(format!(r"re:(.*\.)?{}$", words[first..].join(r"\.")))
            }
        }
    }

    /// What is ignored although it may have no tensor.
    pub fn head() -> &'static str {
        HEAD_NAMES[1].trim_end_matches(".weight")
    }

    /// An expert's module, after its block's name.
    fn expert(&self, stem: &str) -> String {
        let own = self.0.naming.sources.iter().find(|it| it.0 == stem);
        let part = stem.trim_start_matches("ffn_").trim_end_matches("_exps");
        own.map_or_else(|| format!("mlp.experts.#.{part}_proj"), |it| it.1.into())
    }
}

impl Dialect for Vllm {
    fn name(&self, stored: &str) -> Option<String> {
        Some(as_published(self.0, stored))
    }

    /// Each quantized expert is a module of its own.
    fn own_names(&self, gguf: &str, stored: &str, is_quantized: bool) -> Option<Vec<String>> {
        let (_, stem, _) = parts_of(gguf).filter(|_| is_quantized && is_experts(gguf))?;
        let (block, _) = split_at_block(stored)?;
        let stems = if stem == "ffn_gate_up_exps" {
            vec!["ffn_gate_exps", "ffn_up_exps"]
        } else {
            vec![stem]
        };
        Some(stems.into_iter().map(|it| format!("{block}{}.weight", self.expert(it))).collect())
    }

    fn exemption(&self, gguf: &str) -> Option<&'static str> {
        match parts_of(gguf) {
            None => Some("a tensor outside the blocks, in compressed-tensors"),
            // vLLM joins their projections with some that stay float.
            Some((_, stem, _)) if self.0.name == "glm5-next" && !stem.starts_with("ffn_") => {
                Some("this architecture's attention, in compressed-tensors")
            }
            Some((_, stem, _)) if module_of(stem).is_none() => {
                Some("a small or absorbed matrix, in compressed-tensors")
            }
            Some(_) => None,
        }
    }

    fn fused_set(&self, gguf: &str) -> Option<String> {
        let (block, stem, _) = parts_of(gguf)?;
        Some(format!("{block}.{}", module_of(stem)?[0]))
    }
}
