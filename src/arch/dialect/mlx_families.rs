//! What mlx-lm's file for each architecture expects.

use serde_json::{Map, Value};

use super::mlx_config as amend;
use crate::arch::config::Config;
use crate::error::Result;

pub(super) struct Family {
    /// As in [`Architecture`](crate::arch::Architecture).
    pub model_types: &'static [&'static str],
    /// The `model_type` of the whole, which has the text model as `language_model`.
    pub wrapper: Option<&'static str>,
    /// Whether it takes the text model without that, too.
    pub stands_alone: bool,
    /// What comes before each name but the head's.
    pub trunk: &'static str,
    pub renames: &'static [(&'static str, &'static str)],
    /// The module of a block's stacked experts, and their gate, up and down in it.
    pub experts: &'static str,
    pub projections: [&'static str; 3],
    pub keeps_plus_one: bool,
    /// Whether the converter gives 8 bits to the dense matrices that write, and to the head.
    pub has_wide_outputs: bool,
    /// Whether the embedding is the head, where the config has no say in that.
    pub is_tied: Option<bool>,
    /// The kinds of rope scaling that it applies.
    pub scalings: &'static [&'static str],
    /// transformers' defaults for further keys that it requires or has others for, as JSON.
    pub defaults: &'static str,
    /// Restates the text model's keys that it reads in another form.
    pub amend: fn(&mut Map<String, Value>, &Config) -> Result<()>,
}

const PLAIN: Family = Family {
    model_types: &[],
    wrapper: None,
    stands_alone: true,
    trunk: "model.",
    renames: &[],
    experts: "mlp.switch_mlp",
    projections: ["gate_proj", "up_proj", "down_proj"],
    keeps_plus_one: false,
    has_wide_outputs: false,
    is_tied: None,
    scalings: &["linear", "dynamic", "llama3", "yarn", "longrope", "proportional"],
    defaults: "{}",
    amend: |_, _| Ok(()),
};

const UNSCALED: Family = Family { scalings: &[], ..PLAIN };
const TIED: Family = Family { is_tied: Some(true), ..UNSCALED };
const WRAPPED: Family = Family { stands_alone: false, ..PLAIN };
const SPARSE_BLOCK: &str = "block_sparse_moe.switch_mlp";
const QWEN_EXPERTS: &str =
    r#"{ "decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": false }"#;
const DEEPSEEK: &str = r#"{
    "topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1, "attention_bias": false,
    "use_qk_norm": false, "n_group": 1, "topk_group": 1
}"#;
const DELTA: Family = Family { keeps_plus_one: true, amend: amend::attention_interval, ..PLAIN };
const GRANITE: Family = Family {
    experts: SPARSE_BLOCK,
    has_wide_outputs: true,
    defaults: r#"{ "attention_bias": false, "mlp_bias": false }"#,
    ..PLAIN
};

#[rustfmt::skip]
pub(super) const FAMILIES: &[Family] = &[
    Family { model_types: &["llama", "qwen2", "qwen3", "olmo2", "olmo3", "olmoe", "smollm3", "seed_oss"], ..PLAIN },
    Family { model_types: &["mistral", "ministral3"], wrapper: Some("mistral3"), ..PLAIN },
    Family { model_types: &["mixtral"], experts: SPARSE_BLOCK, ..UNSCALED },
    Family { model_types: &["minimax_m2"], experts: SPARSE_BLOCK, amend: amend::minimax, ..UNSCALED },
    Family { model_types: &["llama4_text"], wrapper: Some("llama4"), experts: "feed_forward.experts", is_tied: Some(false), ..WRAPPED },
    Family { model_types: &["qwen2_moe"], is_tied: Some(false), ..UNSCALED },
    Family { model_types: &["qwen3_moe"], defaults: QWEN_EXPERTS, ..UNSCALED },
    Family { model_types: &["qwen2_vl_text"], wrapper: Some("qwen2_vl"), ..WRAPPED },
    Family { model_types: &["qwen2_5_vl_text"], wrapper: Some("qwen2_5_vl"), ..WRAPPED },
    Family { model_types: &["qwen3_vl_text"], wrapper: Some("qwen3_vl"), ..WRAPPED },
    Family {
        model_types: &["qwen3_vl_moe_text"], wrapper: Some("qwen3_vl_moe"), is_tied: Some(false), scalings: &[],
        defaults: r#"{ "decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": true }"#, ..WRAPPED
    },
    Family { model_types: &["qwen3_next"], defaults: QWEN_EXPERTS, ..DELTA },
    Family { model_types: &["qwen3_5_text"], wrapper: Some("qwen3_5"), stands_alone: false, ..DELTA },
    Family { model_types: &["qwen3_5_moe_text"], wrapper: Some("qwen3_5_moe"), stands_alone: false, ..DELTA },
    Family { model_types: &["gemma2", "cohere"], ..TIED },
    Family { model_types: &["gpt2"], amend: amend::gpt2, ..TIED },
    Family { model_types: &["lfm2"], amend: amend::lfm2, ..TIED },
    Family { model_types: &["cohere2"], amend: amend::window_pattern, ..TIED },
    Family { model_types: &["gemma3_text"], wrapper: Some("gemma3"), amend: amend::gemma3, ..PLAIN },
    Family { model_types: &["gemma4_text"], wrapper: Some("gemma4"), experts: "experts.switch_glu", amend: amend::gemma4, ..PLAIN },
    Family { model_types: &["gpt_oss"], experts: "mlp.experts", is_tied: Some(false), ..PLAIN },
    Family { model_types: &["deepseek_v3", "glm_moe_dsa"], is_tied: Some(false), defaults: DEEPSEEK, amend: amend::deepseek, ..PLAIN },
    Family { model_types: &["glm4", "glm4_moe"], is_tied: Some(false), defaults: DEEPSEEK, ..UNSCALED },
    Family {
        model_types: &["nemotron_h"], trunk: "backbone.", experts: "mixer.switch_mlp", projections: ["", "fc1", "fc2"],
        is_tied: Some(false), amend: amend::nemotron, ..UNSCALED
    },
    Family {
        model_types: &["lfm2_moe"], experts: "feed_forward.switch_mlp",
        renames: &[(".w1.", ".gate_proj."), (".w2.", ".down_proj."), (".w3.", ".up_proj.")], ..TIED
    },
    Family { model_types: &["granite", "granitemoe"], ..GRANITE },
    Family { model_types: &["granitemoehybrid"], has_wide_outputs: false, scalings: &[], amend: amend::granite_hybrid, ..GRANITE },
    Family { model_types: &["muse_glimmer_text"], ..UNSCALED },
    Family { model_types: &["phi3"], scalings: &["linear", "longrope", "su"], ..PLAIN },
];
