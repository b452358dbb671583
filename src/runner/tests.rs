use super::*;
use crate::flow::Node;
use crate::format::gguf::Value;
use crate::numeric::matrix::{Matrix, add_multiple};
use crate::numeric::random::Random;
use crate::tensor::Shape;

const TOKENS: usize = 70;
const HIDDEN: usize = 24;

/// One layer, with four heads of 6 channels that share two key-value heads.
fn model(architecture: &str, parts: &[(&str, &[usize])]) -> Model {
    let (mut model, mut random) = (Model::default(), Random::new(3));
    model.metadata.insert("general.architecture".into(), architecture.into());
    let counts = [
        ("block_count", 1),
        ("attention.head_count", 4),
        ("attention.head_count_kv", 2),
        ("attention.sliding_window", 5),
        ("expert_used_count", 1),
    ];
    let numbers =
        [("attention.layer_norm_rms_epsilon", 1e-5), ("attention.layer_norm_epsilon", 1e-5)];
    let keys = counts
        .map(|(key, it)| (key, Value::U32(it)))
        .into_iter()
        .chain(numbers.map(|(key, it)| (key, Value::F32(it))));
    model.metadata.extend(keys.map(|(key, value)| (format!("{architecture}.{key}"), value)));
    let common: [(&str, &[usize]); 6] = [
        ("token_embd", &[9, HIDDEN]),
        ("output_norm", &[HIDDEN]),
        ("blk.0.attn_norm", &[HIDDEN]),
        ("blk.0.attn_qkv", &[48, HIDDEN]),
        ("blk.0.attn_output", &[HIDDEN, HIDDEN]),
        ("blk.0.ffn_norm", &[HIDDEN]),
    ];
    for (stem, extents) in common.iter().chain(parts) {
        let centre = if extents.len() == 1 { 1.0 } else { 0.0 };
        let values =
            random.normals(extents.iter().product()).iter().map(|it| centre + 0.2 * it).collect();
        let node = Node::constant(Shape::new(extents.to_vec()).unwrap(), values);
        model.tensors.push(Tensor::new(format!("{stem}.weight"), node));
    }
    model
}

#[test]
fn gradients_agree_with_finite_differences() {
    let (up, down) = (("blk.0.ffn_up", &[20, HIDDEN][..]), ("blk.0.ffn_down", &[HIDDEN, 20][..]));
    let norms = [
        ("blk.0.post_attention_norm", &[HIDDEN][..]),
        ("blk.0.post_ffw_norm", &[HIDDEN]),
        ("blk.0.attn_q_norm", &[6]),
    ];
    let experts = [
        ("blk.0.ffn_gate_inp", &[1, HIDDEN][..]),
        ("blk.0.ffn_gate_exps", &[1, 20, HIDDEN]),
        ("blk.0.ffn_up_exps", &[1, 20, HIDDEN]),
        ("blk.0.ffn_down_exps", &[1, HIDDEN, 20]),
    ];
    for model in [
        model("gpt2", &[up, down, ("position_embd", &[TOKENS, HIDDEN])]),
        model("gemma2", &[&[up, down, ("blk.0.ffn_gate", &[20, HIDDEN])], &norms[..]].concat()),
        model("phi3", &[("blk.0.ffn_up", &[40, HIDDEN]), down]),
        model("llama", &experts),
    ] {
        let network = Network::of(&model, TOKENS).unwrap();
        let (layer, head, mut random) =
            (network.layer(0, true).unwrap(), network.head(true).unwrap(), Random::new(4));
        let mut normals = |width| Matrix { width, values: random.normals(TOKENS * width) };
        let (input, weights) = (normals(HIDDEN), normals(9));
        let inner = |a: &Matrix, b: &Matrix| {
            a.values.iter().zip(&b.values).map(|(a, b)| f64::from(a * b)).sum::<f64>()
        };
        let measure = |input| {
            let (mut tape, input) = Tape::start(input, true);
            let states = layer.apply(&mut tape, &input);
            let logits = head.logits(&mut tape, &states);
            (inner(&logits, &weights), tape.back(&logits, weights.clone()))
        };
        let gradient = measure(input.clone()).1;
        let length = inner(&gradient, &gradient).sqrt();
        for direction in [gradient.clone(), normals(HIDDEN), normals(HIDDEN)] {
            let step = 0.2 / inner(&direction, &direction).sqrt();
            let [ahead, behind] = [step, -step].map(|step| {
                let mut moved = input.clone();
                add_multiple(&mut moved.values, &direction.values, step as f32);
                measure(moved).0
            });
            let (found, expected) = (step * inner(&gradient, &direction), (ahead - behind) / 2.0);
            assert!(
                (found - expected).abs() < 0.002 * length,
                "{:?}: {found} for {expected}",
                model.architecture_name()
            );
        }
    }
}

#[test]
fn a_model_that_departs_from_its_architecture_is_refused() {
    let dense = [("blk.0.ffn_up", &[40, HIDDEN][..]), ("blk.0.ffn_down", &[HIDDEN, 20])];
    let message = |architecture, more: &[_]| {
        Network::of(&model(architecture, &[&dense, more].concat()), TOKENS).err().unwrap().message
    };
    assert!(message("mamba", &[]).contains("no forward pass for the architecture `mamba`"));
    assert!(message("llama", &[]).contains("lacks `blk.0.ffn_gate.weight`"));
    assert!(
        message("phi3", &[("blk.0.attn_sinks", &[4])])
            .contains("no place for `blk.0.attn_sinks.weight`")
    );
    assert!(message("phi3", &[("output", &[8, HIDDEN])]).contains("has the shape [8, 24]"));
    assert!(message("gpt2", &[("position_embd", &[64, HIDDEN])]).contains("64 positions"));
}
