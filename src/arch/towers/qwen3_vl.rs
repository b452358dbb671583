//! The vision tower of Qwen3-VL and its successors.

use serde_json::json;

use super::{Projector, Sizes, Towers};
use crate::error::Result;
use crate::format::gguf::Value;
use crate::nn::Activation;

pub(in crate::arch) const QWEN3_VL: Projector = Projector {
    defaults: r#"{
        "num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304,
        "num_attention_heads": 16, "patch_size": 16, "spatial_merge_size": 2,
        "num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24]
    }"#,
    describe,
};

pub(in crate::arch) const QWEN35: Projector = Projector {
    defaults: r#"{
        "num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304,
        "num_attention_heads": 16, "patch_size": 16, "spatial_merge_size": 2,
        "num_position_embeddings": 2304
    }"#,
    describe,
};

fn describe(towers: &mut Towers<'_>) -> Result<()> {
    let (config, positions) =
        (towers.keys.config, towers.keys.config.count("num_position_embeddings")?);
    let (sizes, patch) = towers.vision(positions.isqrt() * config.count("patch_size")?, 1e-6)?;
    let Sizes { layers, n_embd, n_ff, n_out, .. } = sizes;
    let deepstack = config.indices("deepstack_visual_indexes")?;
    let keys = &mut towers.keys;
    keys.require("spatial_merge_size", config.count("spatial_merge_size")? == 2, "mtmd takes 2")?;
    let are_layers =
        deepstack.is_sorted_by(|a, b| a < b) && deepstack.iter().all(|&it| it < layers);
    keys.require(
        "deepstack_visual_indexes",
        are_layers,
        "they must be layers of the tower, in order",
    )?;
    keys.set("projector_type", "qwen3vl_merger".into());
    keys.set("use_gelu", Value::Bool(true));
    keys.set_count("vision.spatial_merge_size", 2);
    keys.set_flags(
        "vision.is_deepstack_layers",
        (0..layers).map(|layer| deepstack.contains(&layer)),
    );
    keys.assume_activation("hidden_act", Activation::Gelu);
    if config.rope().rope_theta()? != 1e4 {
        keys.assume("rope_parameters", json!({ "rope_theta": 1e4 }));
    }
    towers.add("v.patch_embd.bias", "visual.patch_embed.proj.bias", &[n_embd]);
    // The kernel spans two frames of a video, and GGUF has a tensor for each.
    for (frame, name) in ["v.patch_embd.weight", "v.patch_embd.weight.1"].into_iter().enumerate() {
        let kernel = towers.add(name, "visual.patch_embed.proj.weight", &[n_embd, 3, patch, patch]);
        kernel.lay_out(|layout| layout.part(frame, 2).stored_as(&[n_embd, 3, 2, patch, patch]));
    }
    towers.module("v.position_embd", "visual.pos_embed", &[positions, n_embd], false).widen();
    for layer in 0..layers {
        for (stem, name, shape) in [
            ("ln1", "norm1", &[n_embd][..]),
            ("attn_qkv", "attn.qkv", &[3 * n_embd, n_embd]),
            ("attn_out", "attn.proj", &[n_embd, n_embd]),
            ("ln2", "norm2", &[n_embd]),
            ("ffn_up", "mlp.linear_fc1", &[n_ff, n_embd]),
            ("ffn_down", "mlp.linear_fc2", &[n_embd, n_ff]),
        ] {
            towers.module(
                &format!("v.blk.{layer}.{stem}"),
                &format!("visual.blocks.{layer}.{name}"),
                shape,
                true,
            );
        }
    }
    let mut merger = |[norm, first, second]: [String; 3], source: &str, normed: usize| {
        towers.module(&norm, &format!("{source}.norm"), &[normed], true);
        towers.module(&first, &format!("{source}.linear_fc1"), &[4 * n_embd, 4 * n_embd], true);
        towers.module(&second, &format!("{source}.linear_fc2"), &[n_out, 4 * n_embd], true);
    };
    merger(["v.post_ln", "mm.0", "mm.2"].map(String::from), "visual.merger", n_embd);
    for (at, layer) in deepstack.into_iter().enumerate() {
        let names = ["norm", "fc1", "fc2"].map(|part| format!("v.deepstack.{layer}.{part}"));
        merger(names, &format!("visual.deepstack_merger_list.{at}"), 4 * n_embd);
    }
    Ok(())
}
