//! What a tensor's name says about it. This follows `src/llama-quant.cpp` in llama.cpp, so it
//! serves a GGUF of any architecture.

pub(crate) use crate::nn::EMBEDDING;
use crate::tensor::Shape;

/// The output head's name in a GGUF, then in a checkpoint.
pub(crate) const HEAD_NAMES: [&str; 2] = ["output.weight", "lm_head.weight"];
pub(crate) const POSITION_EMBEDDING: &str = "position_embd.weight";

/// The weight and the bias of the norm before the head.
pub(crate) const FINAL_NORM: [&str; 2] = ["output_norm.weight", "output_norm.bias"];

/// The kinds of tensor that presets tell apart: llama.cpp's `tensor_category`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Head,
    Embedding,
    Query,
    Key,
    /// This includes a fused matrix that holds the values.
    Value,
    /// The attention's output projection.
    Output,
    Gate,
    Up,
    Down,
    Other,
}

impl Role {
    pub fn of(name: &str) -> Self {
        const PARTS: &[(&str, Role)] = &[
            ("attn_qkv.weight", Role::Value),
            ("attn_qkv_gate.weight", Role::Value),
            ("attn_kv_b.weight", Role::Value),
            ("attn_v.weight", Role::Value),
            ("attn_k.weight", Role::Key),
            ("attn_q.weight", Role::Query),
            ("attn_output.weight", Role::Output),
            ("ffn_up", Role::Up),
            ("ffn_gate", Role::Gate),
            ("ffn_down", Role::Down),
        ];
        match name {
            _ if HEAD_NAMES.contains(&name) => Self::Head,
            EMBEDDING | "per_layer_token_embd.weight" => Self::Embedding,
            _ if name.ends_with("embed_tokens.weight") => Self::Embedding,
            _ => PARTS.iter().find(|(part, _)| name.contains(part)).map_or(Self::Other, |it| it.1),
        }
    }
}

/// The first number among a name's dotted parts: 3 for `blk.3.attn_q.weight`.
pub(crate) fn layer_of(name: &str) -> Option<usize> {
    name.split('.').find_map(|part| part.parse().ok())
}

/// The same, but only for a block of the text model, whose names start with `blk.`.
pub(crate) fn block_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.").and_then(layer_of)
}

/// Whether it holds the gains of a norm.
pub(crate) fn is_norm(name: &str) -> bool {
    name.ends_with("_norm.weight")
}

/// The names of a block's norms (weight and bias) and of a matrix that reads each, last norm first.
pub(crate) fn norms_and_readers(block: usize) -> [([String; 2], String); 4] {
    let pairs = [
        ("ffn_norm", "ffn_up"),
        ("ffn_norm", "ffn_gate_inp"),
        ("attn_norm", "attn_q"),
        ("attn_norm", "attn_qkv"),
    ];
    pairs.map(|(norm, reader)| {
        let norm = ["weight", "bias"].map(|suffix| format!("blk.{block}.{norm}.{suffix}"));
        (norm, format!("blk.{block}.{reader}.weight"))
    })
}

/// Parts of names. A leading `^` ties a part to the start of the name.
type Parts = &'static [&'static str];

fn has_any(name: &str, parts: Parts) -> bool {
    let has = |part: &&str| match part.strip_prefix('^') {
        Some(start) => name.starts_with(start),
        None => name.contains(part),
    };
    parts.iter().any(has)
}

fn has_any_for(architecture: &str, name: &str, table: &[(&str, Parts)]) -> bool {
    table.iter().any(|(only, parts)| *only == architecture && has_any(name, parts))
}

/// Whether it is a further table of rows for tokens, which is never the head.
pub(crate) fn is_beside_embedding(name: &str) -> bool {
    name == "per_layer_token_embd.weight"
}

/// Whether a file of draft layers alone has this tensor of the model too.
pub(crate) fn is_shared_with_drafts(name: &str) -> bool {
    name == EMBEDDING || name == FINAL_NORM[0]
}

/// Whether the tensor is a stack of routed experts.
pub(crate) fn is_experts(name: &str) -> bool {
    has_any(name, &["_exps.", "_chexps."])
}

/// Whether every quantizing preset gives it Q8_0 in this architecture.
pub(crate) fn needs_8_bits(name: &str, architecture: &str) -> bool {
    const TABLE: &[(&str, Parts)] = &[
        ("glm5-next", &["attn_q_a", "attn_q_b", "nextn.eh_proj"]),
        ("muse-spark", &["ffn_latent", "attn_gate.weight"]),
    ];
    has_any_for(architecture, name, TABLE)
}

/// GGUF's names, then those of checkpoints.
const ROUTERS: Parts =
    &["ffn_gate_inp.weight", "ffn_gate_tid2eid.weight", ".mlp.gate.weight", "_moe.gate.weight"];

#[rustfmt::skip]
const CONVOLUTIONS: Parts = &[
    "ssm_conv1d", "shortconv.conv.weight", "conv2d_spatial.weight", "^a.conv1d.", "conv_dw",
    ".patch_embd", ".patch_merger", "sam.neck.", "sam.net_",
];

#[rustfmt::skip]
const TABLES: Parts = &[
    "^position_embd.weight", "^token_types.weight", ".position_embd", "sam.pos_embd", ".rel_pos",
    "attn_rel_b.weight",
];

const CODEBOOKS: Parts = &["a.rvq.codebook", "mm.a.code_embd", "^a.gen.wav.quant."];

/// Matrices that are tiny, or that are not the weight of a matrix product.
#[rustfmt::skip]
const CONTROLS: Parts = &[
    "altup", "laurel", "per_layer_model_proj", "engram_gate.weight",
    "indexer.k_proj.weight", "indexer.q_proj.weight",
    "time_mix_first.weight", "time_mix_lerp_fused.weight",
    "time_mix_w0.weight", "time_mix_w1.weight", "time_mix_w2.weight",
    "time_mix_v0.weight", "time_mix_v1.weight", "time_mix_v2.weight",
    "time_mix_a0.weight", "time_mix_a1.weight", "time_mix_a2.weight",
    "time_mix_g1.weight", "time_mix_g2.weight",
    "time_mix_decay_w1.weight", "time_mix_decay_w2.weight",
];

const INKLING2_CONTROLS: Parts =
    &["_conv.weight", "_clip.weight", "_res_query.weight", "attn_rel_bias.weight", ".loop_"];

/// More of them, by `general.architecture`.
#[rustfmt::skip]
const CONTROLS_OF: &[(&str, Parts)] = &[
    ("glm5-next", &[
        "hc_", "indexer.attn_q_b", "indexer.attn_k", "indexer.proj", "indexer_compressor_gate",
        "indexer_compressor_ape", "ssm_f_a.weight", "ssm_f_b.weight", "ssm_g_a.weight",
        "ssm_g_b.weight", "ssm_beta.weight", "attn_kv_a_mqa.weight", "attn_k_b.weight",
        "attn_v_b.weight",
    ]),
    // llama-quantize rounds these biases, which no imatrix describes.
    ("deepseek4", &["compressor_ape"]),
    ("inkling2", INKLING2_CONTROLS),
    ("inkling2_loop", INKLING2_CONTROLS),
    ("kimi-k31", &["indexer.attn_q_b", "indexer.attn_k", "indexer.proj"]),
    ("limite", &["attn_gate.weight", "attn_ve_gate.weight", "mudd_"]),
    ("metis16", &["^depth_mem_", "^cont_", "stream_embd", "attn_pass_lora", "ffn_exp_embd", "hc_"]),
    ("vllm-decision2", &["^decision."]),
    ("xing4_0", &["hc_"]),
    ("zaya1", &["ffn_router_", "cca_conv_grp"]),
];

/// What the tensor is, if its name or shape says that it is never quantized.
pub(crate) fn never_quantized(
    name: &str,
    shape: &Shape,
    architecture: &str,
) -> Option<&'static str> {
    let is_control = has_any(name, CONTROLS) || has_any_for(architecture, name, CONTROLS_OF);
    let kinds = [
        (name.contains("_norm.weight"), "a norm"),
        (shape.rows() == 1, "a vector"),
        (!name.ends_with("weight"), "a tensor whose name does not end in `weight`"),
        (has_any(name, ROUTERS), "an expert router"),
        (has_any(name, TABLES), "a position or type table"),
        (has_any(name, CONVOLUTIONS), "a convolution kernel"),
        (has_any(name, CODEBOOKS), "an audio codebook"),
        (is_control, "a small control tensor"),
        (
            architecture == "clip" && !is_projection(name, shape),
            "an mmproj tensor that is no projection",
        ),
    ];
    kinds.into_iter().find_map(|(holds, kind)| holds.then_some(kind))
}

/// Whether mtmd only ever multiplies by this tensor of an mmproj. It convolves with others,
/// transposes them or reads them on the host, which all need floats, and no rule names those.
fn is_projection(name: &str, shape: &Shape) -> bool {
    #[rustfmt::skip]
    const IN_BLOCKS: Parts = &[
        "attn_q.", "attn_k.", "attn_v.", "attn_qkv.", "attn_out.", "attn_output.",
        "ffn_up", "ffn_gate", "ffn_down",
    ];
    const NOT_MULTIPLIED: Parts = &["input_projection", "conv", "emb", "pos", "query", "newline"];
    let in_projector = name.starts_with("mm.") && !has_any(name, NOT_MULTIPLIED);
    let is_matrix = shape.extents().len() == 2 || is_experts(name);
    is_matrix && (in_projector || name.contains(".blk.") && has_any(name, IN_BLOCKS))
}
