//! Checkpoints in several files, and FP8 weights with their scales.

use safetensors::Dtype;
use serde_json::json;

use crate::support::{Checkpoint, Project, Stored, Weights, kind, to_safetensors};

const INDEX: &str = "hf/model.safetensors.index.json";
const SHARDS: [&str; 3] =
    ["model-00001-of-00003.safetensors", "model-00002-of-00003.safetensors", "extra weights.st"];

/// Deals the tensors out in turn, so that a weight and its scales are in different shards.
fn deal(checkpoint: &Checkpoint) -> [Weights; 3] {
    [0, 1, 2].map(|first| checkpoint.weights.clone().into_iter().skip(first).step_by(3).collect())
}

fn sharded(checkpoint: &Checkpoint) -> Project {
    let project = checkpoint.project();
    let mut index = json!({ "weight_map": {} });
    for (file, shard) in SHARDS.into_iter().zip(deal(checkpoint)) {
        project.write(&format!("hf/{file}"), to_safetensors(&shard));
        shard.keys().for_each(|name| index["weight_map"][name] = json!(file));
    }
    project.remove("hf/model.safetensors").write(INDEX, index.to_string());
    project
}

#[test]
fn exactly_the_indexed_files_are_read() {
    let checkpoint = Checkpoint::llama();
    let project = sharded(&checkpoint);
    project.write("hf/consolidated.safetensors", to_safetensors(&checkpoint.weights));
    assert_eq!(project.converted(), checkpoint.project().converted());
    let lock = String::from_utf8(project.read("dist/recipe.lock")).unwrap();
    assert!(SHARDS.iter().all(|file| lock.contains(file)) && !lock.contains("consolidated"));
}

#[test]
fn every_mismatch_with_the_index_is_listed() {
    let checkpoint = Checkpoint::llama();
    let project = sharded(&checkpoint);
    let [first, mut second, _] = deal(&checkpoint);
    let (lost, _) = second.pop_first().unwrap();
    let (repeated, tensor) = first.first_key_value().unwrap();
    second.insert(repeated.clone(), tensor.clone());
    second.insert("stray".into(), tensor.clone());
    project.write(&format!("hf/{}", SHARDS[1]), to_safetensors(&second));
    project.remove(&format!("hf/{}", SHARDS[2])).is_refused(&[
        &format!("{}, which is absent", SHARDS[2]),
        &format!("`{lost}` is not in {}", SHARDS[1]),
        &format!("`{repeated}` is in both {} and {}", SHARDS[0], SHARDS[1]),
        &format!("`stray` is in {} but not in", SHARDS[1]),
    ]);
}

#[test]
fn an_index_cannot_lead_out_of_its_folder() {
    let checkpoint = Checkpoint::llama();
    let project = checkpoint.project();
    project.write("other.safetensors", to_safetensors(&checkpoint.weights));
    project.remove("hf/model.safetensors");
    project.write(INDEX, json!({ "weight_map": { "a": "../other.safetensors" } }).to_string());
    project.is_refused(&["outside its folder"]);
}

const UP: &str = "model.layers.0.mlp.up_proj.weight";
const SCALES: &str = "model.layers.0.mlp.up_proj.weight_scale_inv";
const CODES: [(u8, f32); 7] = [
    (0x38, 1.0),
    (0xc4, -3.0),
    (0x7e, 448.0),
    (0x01, 1.0 / 512.0),
    (0, 0.0),
    (0x30, 0.5),
    (0xb9, -1.125),
];

/// A llama whose `up_proj` is FP8 and 130 by 200, in blocks of 128.
fn fp8() -> Checkpoint {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.config["quantization_config"] =
        json!({ "quant_method": "fp8", "weight_block_size": [128, 128] });
    for (key, size) in [("hidden_size", 200), ("intermediate_size", 130), ("head_dim", 16)] {
        checkpoint.config[key] = json!(size);
    }
    for (name, mut shape) in
        checkpoint.weights.clone().into_iter().map(|(name, one)| (name, one.shape))
    {
        let is_output = name.contains("o_proj") || name.contains("down_proj");
        let hidden_axis = if is_output { 0 } else { shape.len() - 1 };
        shape[hidden_axis] = 200;
        shape.iter_mut().filter(|extent| **extent == 96).for_each(|extent| *extent = 130);
        checkpoint.add(&name, &shape);
    }
    let data = CODES.iter().map(|code| code.0).cycle().take(130 * 200).collect();
    checkpoint
        .weights
        .insert(UP.into(), Stored { dtype: Dtype::F8_E4M3, shape: vec![130, 200], data });
    checkpoint
        .weights
        .insert(SCALES.into(), Stored::new(Dtype::F32, &[2, 2], &[0.1, 0.2, 0.3, 0.4]));
    checkpoint
}

fn check_scaled(checkpoint: &Checkpoint, scale: impl Fn(usize, usize) -> f32) {
    let model = sharded(checkpoint).converted();
    let up = model.tensor("blk.0.ffn_up.weight");
    let expected = (0..130 * 200).map(|at| CODES[at % 7].1 * scale(at / 200, at % 200));
    assert!(up.kind == kind::F32 && up.values() == Vec::from_iter(expected));
    assert_eq!(model.tensors.len(), Checkpoint::llama().weights.len());
}

#[test]
fn each_fp8_value_is_multiplied_by_its_blocks_scale() {
    check_scaled(&fp8(), |row, column| [[0.1, 0.2], [0.3, 0.4]][row / 128][column / 128]);
}

#[test]
fn fp8_may_have_a_scale_for_each_row_or_one_for_all() {
    let mut checkpoint = fp8();
    checkpoint.config["quantization_config"] =
        json!({ "quant_method": "compressed-tensors", "format": "float-quantized" });
    checkpoint.weights.remove(SCALES);
    let scales: Vec<_> = (1..=130).map(|row| row as f32).collect();
    checkpoint.weights.insert(format!("{UP}_scale"), Stored::new(Dtype::BF16, &[130, 1], &scales));
    check_scaled(&checkpoint, |row, _| scales[row]);
    checkpoint.weights.insert(format!("{UP}_scale"), Stored::new(Dtype::F32, &[], &[0.7]));
    check_scaled(&checkpoint, |_, _| 0.7);
}

#[test]
fn a_scale_of_one_byte_is_an_exponent() {
    let mut checkpoint = fp8();
    for dtype in [Dtype::U8, Dtype::F8_E8M0] {
        let scales = Stored { dtype, shape: vec![2, 2], data: vec![127, 128, 124, 130] };
        checkpoint.weights.insert(SCALES.into(), scales);
        check_scaled(&checkpoint, |row, column| {
            [[1.0, 2.0], [0.125, 8.0]][row / 128][column / 128]
        });
    }
    // MXFP8 has one for each 32 values of a row.
    checkpoint.config["quantization_config"] = json!({ "quant_method": "mxfp8" });
    let data = (0..130 * 7).map(|at| 126 + (at % 3) as u8).collect();
    checkpoint
        .weights
        .insert(SCALES.into(), Stored { dtype: Dtype::U8, shape: vec![130, 7], data });
    check_scaled(&checkpoint, |row, column| [0.5, 1.0, 2.0][(row * 7 + column / 32) % 3]);
    checkpoint.weights.get_mut(SCALES).unwrap().dtype = Dtype::I8;
    checkpoint.project().is_refused(&["scales of the type I8"]);
}

#[test]
fn absent_or_misshapen_scales_are_refused() {
    let mut checkpoint = fp8();
    checkpoint.add(SCALES, &[1, 2]).project().is_refused(&[SCALES, "must be [2, 2], not [1, 2]"]);
    checkpoint.weights.remove(SCALES);
    checkpoint.project().is_refused(&[&format!("`{SCALES}` is absent")]);
}

#[cfg(unix)]
#[test]
fn a_checkpoint_far_larger_than_memory_is_planned_from_its_headers() {
    const ROWS: usize = 1 << 20;
    const EXPERTS: usize = 1024;
    const BYTES: usize = EXPERTS * ROWS * 64 * 2;
    let mut checkpoint = Checkpoint::mixtral(true);
    checkpoint.config["intermediate_size"] = json!(ROWS);
    checkpoint.config["num_local_experts"] = json!(EXPERTS);
    checkpoint.add("model.layers.0.block_sparse_moe.gate.weight", &[EXPERTS, 64]);
    checkpoint.weights.retain(|name, _| !name.contains(".mlp."));
    let project = checkpoint.project();
    std::fs::rename(project.path("hf/model.safetensors"), project.path("hf/model-0.safetensors"))
        .unwrap();
    for (name, shape) in [("gate_up", [EXPERTS, 2 * ROWS, 64]), ("down", [EXPERTS, 64, ROWS])] {
        let bytes = 2 * shape.iter().product::<usize>();
        let entry = json!({ "dtype": "BF16", "shape": shape, "data_offsets": [0, bytes] });
        let header =
            json!({ format!("model.layers.0.mlp.experts.{name}_proj"): entry }).to_string();
        let path = format!("hf/model-{name}.safetensors");
        project.write(&path, [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat());
        let sparse = std::fs::File::options().write(true).open(project.path(&path)).unwrap();
        sparse.set_len((8 + header.len() + bytes) as u64).unwrap();
    }
    let plan = project.plan(&["--json"]).succeeds().json();
    let bytes = plan["outputs"][0]["bytes"].as_u64().unwrap() as usize;
    assert!((3 * BYTES..3 * BYTES + (1 << 20)).contains(&bytes), "{bytes}");
}
