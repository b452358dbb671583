//! Gemma 3's SigLIP tower.

use super::{Projector, Towers};
use crate::error::Result;
use crate::format::gguf::Value;
use crate::nn::{Activation, Edit};

pub(in crate::arch) const GEMMA3: Projector = Projector {
    defaults: r#"{
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
        "num_attention_heads": 12, "image_size": 224, "patch_size": 16, "layer_norm_eps": 1e-6
    }"#,
    describe,
};

/// What mtmd pools by, without a key.
const USUAL_POOL: usize = 4;

fn describe(towers: &mut Towers<'_>) -> Result<()> {
    let (config, image) = (towers.keys.config, towers.keys.config.count("image_size")?);
    let (sizes, patch) = towers.vision(image, config.number("layer_norm_eps")?)?;
    let (n_embd, n_ff, side) = (sizes.n_embd, sizes.n_ff, image / patch);
    towers.keys.set("projector_type", "gemma3".into());
    towers.keys.set("use_gelu", Value::Bool(true));
    towers.keys.assume_activation("hidden_act", Activation::Gelu);
    let pool =
        side / towers.outer.config.count_if_stated("mm_tokens_per_image")?.unwrap_or(256).isqrt();
    if pool != USUAL_POOL {
        towers.keys.set_count("vision.projector.scale_factor", pool);
    }
    let source = |name: &str| format!("vision_tower.vision_model.{name}|vision_tower.{name}");
    towers.module(
        "v.patch_embd",
        &source("embeddings.patch_embedding"),
        &[n_embd, 3, patch, patch],
        true,
    );
    towers
        .module(
            "v.position_embd",
            &source("embeddings.position_embedding"),
            &[side * side, n_embd],
            false,
        )
        .widen();
    for layer in 0..sizes.layers {
        for (stem, name, shape) in [
            ("ln1", "layer_norm1", &[n_embd][..]),
            ("attn_q", "self_attn.q_proj", &[n_embd, n_embd]),
            ("attn_k", "self_attn.k_proj", &[n_embd, n_embd]),
            ("attn_v", "self_attn.v_proj", &[n_embd, n_embd]),
            ("attn_out", "self_attn.out_proj", &[n_embd, n_embd]),
            ("ln2", "layer_norm2", &[n_embd]),
            ("ffn_up", "mlp.fc1", &[n_ff, n_embd]),
            ("ffn_down", "mlp.fc2", &[n_embd, n_ff]),
        ] {
            towers.module(
                &format!("v.blk.{layer}.{stem}"),
                &source(&format!("encoder.layers.{layer}.{name}")),
                shape,
                true,
            );
        }
    }
    towers.module("v.post_ln", &source("post_layernorm"), &[n_embd], true);
    towers
        .module("mm.soft_emb_norm", "multi_modal_projector.mm_soft_emb_norm", &[n_embd], false)
        .edit = Edit::PlusOne;
    let source = "multi_modal_projector.mm_input_projection_weight";
    towers.add("mm.input_projection.weight", source, &[n_embd, sizes.n_out]).widen();
    Ok(())
}
