//! The weights that each kind of LoRA adapter gives.

use serde_json::json;

use crate::support::adapter::{Adapter, product, transposed};
use crate::support::{Checkpoint, Stored, relative_error};

const LAYER: &str = Checkpoint::LAYER;
const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

#[test]
fn the_scaling_follows_rslora_and_the_first_matching_patterns() {
    for (rslora, [usual, wide, strong]) in [(false, [2.0, 0.5, 8.0]), (true, [4.0, 2.0, 16.0])] {
        Adapter::new(Checkpoint::llama())
            .set("use_rslora", json!(rslora))
            .set("rank_pattern", json!({ "proj": 2, "self_attn.[kv]_proj": 16, "k_proj": 1 }))
            .set("alpha_pattern", json!({ "^up_proj": 1, "^model.layers.0.mlp.up_proj": 32 }))
            .linear(&format!("{LAYER}.self_attn.q_proj"), 4, usual)
            .linear(&format!("{LAYER}.self_attn.k_proj"), 16, wide)
            .linear(&format!("{LAYER}.mlp.up_proj"), 4, strong)
            .merges_exactly();
    }
}

/// GPT-2's published checkpoint lacks the `transformer.` that its modules have.
#[test]
fn conv1d_is_transposed_whatever_the_config_says_and_biases_are_merged() {
    for fan_in_fan_out in [true, false] {
        let mut adapter = Adapter::new(Checkpoint::gpt2());
        adapter.set("fan_in_fan_out", json!(fan_in_fan_out)).set("lora_bias", json!(true));
        adapter.save("transformer.h.0.attn.c_proj.base_layer.bias", "h.0.attn.c_proj.bias", &[64]);
        for (module, outputs) in [("h.0.attn.c_attn", 192), ("h.0.attn.c_proj", 64)] {
            let delta = adapter.lora(&format!("transformer.{module}"), [outputs, 4, 64]);
            adapter.expect_added(&format!("{module}.weight"), &transposed(&delta, 64), 2.0);
            let bias = adapter.draw(&format!("transformer.{module}.lora_B.bias"), &[outputs]);
            adapter.expect_added(&format!("{module}.bias"), &bias, 2.0);
        }
        adapter.merges_exactly();
    }
}

fn adapt_embedding(adapter: &mut Adapter, tokens: usize) {
    let names = ["A", "B"].map(|factor| format!("model.embed_tokens.lora_embedding_{factor}"));
    let delta = adapter.factors(names, [64, 4, tokens]);
    adapter.expect_added(EMBEDDING, &transposed(&delta, tokens), 2.0);
}

fn with_lengths(values: &[f32], lengths: &[f32]) -> Vec<f32> {
    let rows = values.chunks(values.len() / lengths.len()).zip(lengths);
    let scaled = rows.flat_map(|(row, length)| {
        let norm = row.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt() as f32;
        row.iter().map(move |value| value / norm * length)
    });
    scaled.collect()
}

/// The matrices are several tiles long.
#[test]
fn dora_gives_each_output_its_magnitude_on_any_number_of_threads() {
    const TOKENS: usize = 9000;
    let mut base = Checkpoint::llama();
    base.add(EMBEDDING, &[TOKENS, 64]).add(HEAD, &[TOKENS, 64]).config["vocab_size"] =
        json!(TOKENS);
    let mut adapter = Adapter::new(base);
    adapt_embedding(adapter.set("use_dora", json!(true)).linear("lm_head", 4, 2.0), TOKENS);
    let lengths = adapter.draw("lm_head.lora_magnitude_vector", &[TOKENS]);
    let head = with_lengths(&adapter.merged.weights[HEAD].values(), &lengths);
    let lengths = adapter.draw("model.embed_tokens.lora_magnitude_vector", &[64]);
    let columns = transposed(&adapter.merged.weights[EMBEDDING].values(), 64);
    let embedding = transposed(&with_lengths(&columns, &lengths), TOKENS);

    let [one, many] = ["1", "3"].map(|threads| {
        let project = adapter.project();
        project.run(&["--threads", threads]).succeeds();
        project.gguf("dist/out.gguf")
    });
    assert!(one == many);
    for (name, expected) in [("output.weight", head), ("token_embd.weight", embedding)] {
        assert!(relative_error(&expected, &one.tensor(name).values()) < 2e-7, "{name}");
    }
}

/// An adapter of a tied model, which stores the shared matrix under one name.
fn of_tied_model(stored: &str, stays_tied: bool) -> Adapter {
    let mut base = Checkpoint::llama();
    base.config["tie_word_embeddings"] = json!(true);
    base.weights.insert(HEAD.into(), base.weights[EMBEDDING].clone());
    let mut adapter = Adapter::new(base);
    adapter.base.weights.retain(|name, _| name == stored || ![HEAD, EMBEDDING].contains(&&**name));
    adapter.merged.config["tie_word_embeddings"] = json!(stays_tied);
    adapter.merged.weights.retain(|name, _| !stays_tied || name != HEAD);
    adapter
}

#[test]
fn a_change_to_one_of_two_tied_matrices_unties_them() {
    for stored in [EMBEDDING, HEAD] {
        of_tied_model(stored, false).linear("lm_head", 4, 2.0).merges_exactly();
        let mut adapter = of_tied_model(stored, false);
        adapt_embedding(&mut adapter, 64);
        adapter.merges_exactly();
    }
    for (module, name) in [("lm_head", HEAD), ("embed_tokens", EMBEDDING)] {
        let mut adapter = of_tied_model(EMBEDDING, false);
        adapter
            .set("modules_to_save", json!([module]))
            .save(name, name, &[64, 64])
            .merges_exactly();
    }
}

#[test]
fn tied_matrices_stay_tied_where_peft_shares_them() {
    let up = format!("{LAYER}.mlp.up_proj");
    of_tied_model(EMBEDDING, true).linear(&up, 4, 2.0).merges_exactly();
    of_tied_model(EMBEDDING, true).save(HEAD, EMBEDDING, &[64, 64]).merges_exactly();
    let mut adapter = of_tied_model(EMBEDDING, true);
    adapter.set("ensure_weight_tying", json!(true)).set("modules_to_save", json!(["embed_tokens"]));
    adapter.save(EMBEDDING, EMBEDDING, &[64, 64]).merges_exactly();
    let mut adapter = of_tied_model(EMBEDDING, true);
    adapt_embedding(adapter.set("ensure_weight_tying", json!(true)), 64);
    adapter.merges_exactly();
}

fn expert(index: usize, projection: &str) -> String {
    format!("{LAYER}.block_sparse_moe.experts.{index}.{projection}")
}

fn merges_exactly_into_both_layouts(adapter: &mut Adapter) {
    let expected = adapter.merged.project().converted();
    for stacked in [false, true] {
        adapter.base = Checkpoint::mixtral(stacked);
        let found = adapter.project().converted();
        for tensor in &expected.tensors {
            assert!(found.tensor(&tensor.name).values() == tensor.values(), "{}", tensor.name);
        }
    }
}

#[test]
fn single_experts_are_adapted_whether_the_checkpoint_stacks_them_or_not() {
    let mut adapter = Adapter::new(Checkpoint::mixtral(false));
    adapter.linear(&expert(1, "w3"), 4, 2.0).linear(&expert(2, "w2"), 4, 2.0);
    let widen =
        |one: &mut Stored| *one = Stored::new(safetensors::Dtype::F32, &one.shape, &one.values());
    adapter.merged.weights.values_mut().for_each(widen);
    merges_exactly_into_both_layouts(&mut adapter);
}

#[test]
fn target_parameters_adapt_all_experts_with_one_pair_of_factors() {
    let mut adapter = Adapter::new(Checkpoint::mixtral(false));
    adapter.set("target_parameters", json!(["down_proj", "experts.gate_up_proj", "gate.weight"]));
    adapter
        .set("target_modules", json!([]))
        .set("alpha_pattern", json!({ r".*\.gate_up_proj": 16 }));
    let router = adapter.lora(&format!("{LAYER}.mlp.gate"), [3, 4, 64]);
    adapter.expect_added(&format!("{LAYER}.block_sparse_moe.gate.weight"), &router, 2.0);
    for (wrapper, projections, outputs, inputs, scaling) in
        [(".base_layer", &["w1", "w3"][..], 192, 64, 4.0), ("", &["w2"], 64, 96, 2.0)]
    {
        let module = format!("{LAYER}.mlp.experts{wrapper}");
        let a = adapter.draw(&format!("{module}.lora_A.weight"), &[3 * 4, inputs]);
        let b = adapter.draw(&format!("{module}.lora_B.weight"), &[outputs, 4 * 3]);
        for (index, a) in a.chunks(4 * inputs).enumerate() {
            let delta = product(&Vec::from_iter(b.iter().copied().skip(index).step_by(3)), a, 4);
            for (projection, delta) in projections.iter().zip(delta.chunks(96 * 64)) {
                adapter.expect_added(&(expert(index, projection) + ".weight"), delta, scaling);
            }
        }
    }
    merges_exactly_into_both_layouts(&mut adapter);
}
