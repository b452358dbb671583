//! A checkpoint's tensors as mlx-lm 0.32 has them after its `sanitize` step.

use serde_json::{Map, Value};

use super::mlx_families::{FAMILIES, Family};
use super::{CONTAINERS, Dialect, as_published, parts_of, recognised, split_at_block};
use crate::arch::config::Config;
use crate::arch::role::{HEAD_NAMES, Role, is_experts};
use crate::arch::{Architecture, towers};
use crate::error::{Result, fault};
use crate::tensor::Shape;

pub(crate) struct Mlx {
    pub(super) architecture: &'static Architecture,
    pub(super) family: &'static Family,
    pub(super) config: Config,
    /// The `model_type` around the text model, if it has one there.
    pub(super) wrapper: Option<&'static str>,
}

/// Tensors that mlx-lm's converter leaves in their own float type.
const UNCAST: [&str; 3] = ["A_log", "e_score_correction_bias", "expert_bias"];

impl Mlx {
    pub fn of(stated: &Map<String, Value>) -> Result<Self> {
        let (architecture, config) = recognised(stated)?;
        let name = architecture.model_type;
        let Some(family) = FAMILIES.iter().find(|it| it.model_types.contains(&name)) else {
            let name = name.trim_end_matches("_text");
            return Err(
                fault!("mlx-lm does not know the architecture `{name}`").hint("write it as GGUF")
            );
        };
        let is_whole = stated.contains_key("text_config") || !family.stands_alone;
        let wrapper = family.wrapper.filter(|_| is_whole);
        Ok(Self { architecture, family, config, wrapper })
    }

    fn prefix(&self) -> &'static str {
        if self.wrapper.is_some() { "language_model." } else { "" }
    }
}

impl Dialect for Mlx {
    fn name(&self, stored: &str) -> Option<String> {
        let words = stored.split('.').skip_while(|word| CONTAINERS.contains(word));
        let mut name = as_published(self.architecture, &Vec::from_iter(words).join("."));
        for (from, to) in self.family.renames {
            name = name.replace(from, to);
        }
        let trunk = if name == HEAD_NAMES[1] { "" } else { self.family.trunk };
        (!towers::holds(stored)).then(|| format!("{}{trunk}{name}", self.prefix()))
    }

    /// A convolution has its channels last.
    fn shape(&self, stored: &str, shape: &Shape) -> Shape {
        match *shape.extents() {
            [channels, 1, width] if stored.contains("conv") => {
                Shape::new(vec![channels, width, 1]).expect("it has as many elements")
            }
            _ => shape.clone(),
        }
    }

    fn own_names(&self, gguf: &str, stored: &str, _: bool) -> Option<Vec<String>> {
        let (_, stem, ending) = parts_of(gguf).filter(|it| matches!(it.2, "weight" | "bias"))?;
        let name = self.name(stored)?;
        let ((block, _), [gate, up, down]) = (split_at_block(&name)?, self.family.projections);
        let expert = |part| format!("{}.{part}", self.family.experts);
        let modules = match stem {
            "ffn_gate_exps" => vec![expert(gate)],
            "ffn_up_exps" => vec![expert(up)],
            "ffn_gate_up_exps" => vec![expert(gate), expert(up)],
            "ffn_down_exps" => vec![expert(down)],
            "attn_k_b" => vec!["self_attn.embed_q".into()],
            "attn_v_b" => vec!["self_attn.unembed_out".into()],
            "ffn_gate" | "ffn_up" | "ffn_down" if stored.contains("shared_mlp") => {
                vec![format!("mlp.{}_proj", stem.trim_start_matches("ffn_"))]
            }
            _ if self.architecture.naming.conv1d => return Some(vec![name]),
            _ => return None,
        };
        Some(modules.into_iter().map(|module| format!("{block}{module}.{ending}")).collect())
    }

    fn takes_drafts(&self) -> bool {
        false
    }

    fn keeps_plus_one(&self) -> bool {
        self.family.keeps_plus_one
    }

    /// One F32 tensor in a BF16 model would make MLX compute in F32 from there on.
    fn takes_any_float(&self, stored: &str) -> bool {
        UNCAST.iter().any(|it| stored.ends_with(it))
    }

    fn needs_8_bits(&self, gguf: &str) -> bool {
        self.family.has_wide_outputs
            && matches!(Role::of(gguf), Role::Output | Role::Down | Role::Head)
            && !is_experts(gguf)
    }
}
