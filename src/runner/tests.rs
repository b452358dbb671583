//! Each architecture against logits that transformers computed, and its gradients against finite
//! differences. tests/peers/stored_logits.py makes the samples.

use std::collections::BTreeMap;
use std::slice;

use rayon::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::*;
use crate::autograd::{Matmul, Record, WeightGradients};
use crate::flow::Node;
use crate::model::Tensor;
use crate::numeric::matrix::{Matrix, add_multiple};
use crate::numeric::random::Random;
use crate::tensor::Shape;

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/logits");

#[derive(serde::Deserialize)]
struct Sample {
    config: serde_json::Value,
    shapes: BTreeMap<String, Vec<usize>>,
    /// What the weights of norms lie around.
    gain: f32,
    /// The tensors of integers, whose values do not follow from their names.
    #[serde(default)]
    integers: BTreeMap<String, Vec<i64>>,
    tokens: Vec<u32>,
    /// For the largest error, in standard deviations of the logits.
    tolerance: f64,
    /// By position.
    logits: BTreeMap<usize, Vec<f32>>,
}

impl Sample {
    fn named(name: &str) -> Self {
        serde_json::from_slice(&std::fs::read(format!("{SAMPLES}/{name}.json")).unwrap()).unwrap()
    }

    fn all() -> Vec<(String, Self)> {
        let files = std::fs::read_dir(SAMPLES).unwrap().map(|file| file.unwrap().path());
        let names = files.map(|file| file.file_stem().unwrap().to_str().unwrap().to_owned());
        names.map(|name| (name.clone(), Self::named(&name))).collect()
    }

    /// Converts the checkpoint. Its weights follow from their names, as in stored_logits.py.
    fn model(&self) -> Model {
        let values = |(name, shape): (&String, &Vec<usize>)| -> Vec<f32> {
            let mut random = Random::new(crc32fast::hash(name.as_bytes()).into());
            let is_gain = shape.len() == 1
                && [".weight", "scale", "scalar"].iter().any(|it| name.ends_with(it));
            let gain = if name.ends_with("linear_attn.norm.weight") { 1.0 } else { self.gain };
            let centre = if is_gain { gain } else { 0.0 };
            let spread = if shape.len() == 1 { 0.5 } else { 0.25 };
            (0..shape.iter().product())
                .map(|_| centre + (random.uniform() - 0.5) * spread)
                .collect()
        };
        let values: Vec<_> = self.shapes.iter().map(values).collect();
        let views = self.shapes.iter().zip(&values).map(|((name, shape), values)| {
            let (dtype, bytes) = match self.integers.get(name) {
                Some(integers) => (Dtype::I64, bytemuck::cast_slice(integers)),
                None => (Dtype::F32, bytemuck::cast_slice(values)),
            };
            (name, TensorView::new(dtype, shape.clone(), bytes).unwrap())
        });
        let (folder, weights) = (tempfile::tempdir().unwrap(), safetensors::serialize(views, None));
        std::fs::write(folder.path().join("model.safetensors"), weights.unwrap()).unwrap();
        std::fs::write(folder.path().join("config.json"), self.config.to_string()).unwrap();
        crate::source::open(folder.path()).unwrap().model
    }
}

fn logits(network: &Network, sequences: &[&[u32]]) -> Vec<Matrix> {
    let batch = sequences.iter().map(|tokens| Sequence::chunk(tokens.to_vec())).collect();
    let states = network.run(&batch, &mut (), &|_| Ok(())).unwrap();
    states.into_iter().map(|states| logits_of(network, states)).collect()
}

/// With the head in two slices.
fn logits_of(network: &Network, states: Matrix) -> Matrix {
    let ended = network.ending(Record::Nothing).unwrap().forward(states).1;
    if network.is_pooled() {
        return Matrix::clone(&ended);
    }
    let [first, rest] = [0..20, 20..network.vocabulary()].map(|slice| {
        network.head(slice, Record::Nothing).unwrap().forward(Matrix::clone(&ended)).1
    });
    let rows = first.each_row().zip(rest.each_row()).flat_map(<[_; 2]>::from);
    Matrix { width: network.vocabulary(), values: Vec::from_iter(rows).concat() }
}

fn dot(left: &[f32], right: &[f32]) -> f64 {
    left.iter().zip(right).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum()
}

#[test]
fn every_architecture_computes_the_logits_of_transformers() {
    let (mut missing, mut wrong) = (arch::model_types(), Vec::new());
    for (name, sample) in Sample::all() {
        let config = sample.config.get("text_config").unwrap_or(&sample.config);
        missing.retain(|model_type| config["model_type"] != *model_type);
        let network = Network::of(&sample.model(), sample.tokens.len()).unwrap();
        let found = logits(&network, &[&sample.tokens]).remove(0);
        let found = found.gather(sample.logits.keys().copied()).values;
        let expected: Vec<_> = sample.logits.into_values().flatten().collect();
        let count = expected.len() as f64;
        let mean = f64::from(expected.iter().sum::<f32>()) / count;
        let deviation = (dot(&expected, &expected) / count - mean * mean).sqrt();
        let error = found.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        let error = f64::from(error) / deviation;
        println!("{name}: {error:.1e} standard deviations");
        if !(error < sample.tolerance && found.iter().all(|it| it.is_finite())) {
            wrong.push(name);
        }
    }
    assert_eq!(wrong, [""; 0], "these are too far from their stored logits");
    assert_eq!(missing, [""; 0], "these have no stored logits");
}

#[test]
fn a_sequence_gives_the_same_logits_beside_others_of_any_length() {
    for name in ["gpt2", "deepseek-v3"] {
        let sample = Sample::named(name);
        let network = Network::of(&sample.model(), sample.tokens.len()).unwrap();
        let sequences = [&sample.tokens[3..8], &sample.tokens[..], &sample.tokens[9..10]];
        let alone: Vec<_> = sequences.iter().flat_map(|&it| logits(&network, &[it])).collect();
        assert!(logits(&network, &sequences) == alone, "{name}");
    }
    let batch =
        Batch::from_iter([Sequence::chunk(vec![0; 8]), Sequence::new(vec![0; 4], |at| at != 1)]);
    let scored: Vec<Vec<_>> = batch.sequences().iter().map(|it| it.scored().collect()).collect();
    assert_eq!(scored, [vec![4, 5, 6], vec![0, 2]]);
    assert_eq!((batch.n_tokens(), batch.n_scored(), batch.longest()), (12, 5, 8));
}

/// A fixed linear function of the output of a block, or of the head.
struct Objective {
    block: Option<usize>,
    coefficients: Matrix,
}

/// How many tokens each expert took.
#[derive(Default)]
struct Counts(Vec<[usize; 2]>);

impl Hook for Counts {
    fn on_matmuls(&mut self, _: usize, matmuls: &[Matmul]) {
        self.0.extend(matmuls.iter().map(|it| [it.matrix, it.input.rows()]));
    }
}

impl Objective {
    fn output(block: Option<usize>, network: &Network, input: &Matrix) -> (Matrix, Counts) {
        let (mut states, mut counts) = ([input.clone()], Counts::default());
        block.inspect(|&it| network.advance(it, &mut states, &mut counts, &|_| Ok(())).unwrap());
        let [states] = states;
        (if block.is_some() { states } else { logits_of(network, states) }, counts)
    }

    /// Its value, and how many tokens each expert took.
    fn at(&self, model: &Model, input: &Matrix) -> (f64, Vec<[usize; 2]>) {
        let network = Network::of(model, input.rows()).unwrap();
        let (output, counts) = Self::output(self.block, &network, input);
        (dot(&output.values, &self.coefficients.values), counts.0)
    }

    fn gradients(&self, network: &Network, input: &Matrix) -> (Matrix, WeightGradients) {
        let (mut gradient, record) = (self.coefficients.clone(), Record::Weights);
        if let Some(block) = self.block {
            let both = (slice::from_ref(input), slice::from_mut(&mut gradient));
            let weights = network.carry_back(block, record, both, &mut (), &|_| Ok(())).unwrap();
            return (gradient, weights);
        }
        let (ending, mut weights) = (network.ending(record).unwrap(), WeightGradients::default());
        let (mut tape, ended) = ending.forward(input.clone());
        if !network.is_pooled() {
            let head = network.head(0..network.vocabulary(), record).unwrap();
            let (mut tape, logits) = head.forward(Matrix::clone(&ended));
            let found = tape.backward(&logits, gradient);
            (gradient, weights) = (found.input, found.weights);
        }
        let found = tape.backward(&ended, gradient);
        weights.merge(found.weights);
        (found.input, weights)
    }
}

/// Compares a gradient with central differences, along itself and along a random direction.
/// `moved` is the objective after adding a step of about `longest` to what the gradient is of.
fn check_gradient(
    what: &str,
    gradient: &[f32],
    longest: f64,
    moved: impl Fn(&[f32]) -> (f64, Vec<[usize; 2]>),
) {
    let length = dot(gradient, gradient).sqrt();
    // Products in 16 bits add noise to the objective, so a small gradient needs a longer step.
    let longest = longest * (3.0 / length).clamp(1.0, 4.0);
    for direction in [gradient.to_vec(), Random::new(5).normals(gradient.len())] {
        let unit = 1.0 / dot(&direction, &direction).sqrt();
        let slope = |step: f64| {
            let [ahead, behind] = [step, -step].map(|step| {
                moved(&Vec::from_iter(direction.iter().map(|it| it * (step * unit) as f32)))
            });
            (ahead.1 == behind.1).then(|| (ahead.0 - behind.0) / (2.0 * step))
        };
        // Some gradients are 0, as that of the keys' bias is without rope.
        // The n-gram gate takes a square root, whose slope near 0 no difference resolves.
        let is_rooted = ["ple_key", "ple_norm_key", "ple_norm_query"].map(|it| what.contains(it));
        let share = if is_rooted.contains(&true) { 0.05 } else { 0.01 };
        let (found, bound) = (unit * dot(gradient, &direction), share * length.max(0.02));
        // Noise favours a long step, and curvature or a change of experts a short one.
        let steps = (0..10).map(|halvings| 4.0 * longest / f64::from(1 << halvings));
        let mut slopes: Vec<f64> = Vec::new();
        let agrees = steps.filter_map(slope).any(|slope| {
            // Richardson's extrapolation removes the error that comes from curvature.
            let extrapolated = slopes.last().map(|longer| (4.0 * slope - longer) / 3.0);
            slopes.push(slope);
            extrapolated.into_iter().chain([slope]).any(|it| (found - it).abs() < bound)
        });
        assert!(agrees, "{what}: {found} for {slopes:?} of {length}");
    }
}

#[test]
fn gradients_of_activations_and_weights_agree_with_finite_differences() {
    Sample::all().into_par_iter().for_each(|(name, sample)| {
        let model = sample.model();
        // Attention takes 64 queries at a time. With experts, few tokens keep clear of ties.
        let tokens = if model.hyperparameter("expert_count").is_some() { 9 } else { 70 };
        let (network, mut random) = (Network::of(&model, tokens).unwrap(), Random::new(6));
        // The slots hold what the blocks before left there, such as the ids of experts.
        let batch = Batch::from_iter([Sequence::chunk(sample.tokens[..tokens].to_vec())]);
        let mut states = network.embed(&batch).unwrap();
        for block in (0..network.layers()).map(Some).chain([None]) {
            let mut input = states[0].clone();
            for row in input.each_row_mut() {
                row[..network.stream()].copy_from_slice(&random.normals(network.stream()));
            }
            block.inspect(|&it| network.advance(it, &mut states, &mut (), &|_| Ok(())).unwrap());
            let (output, _) = Objective::output(block, &network, &input);
            let values = random.normals(output.values.len());
            let objective =
                Objective { block, coefficients: Matrix { width: output.width, values } };
            let (at_input, at_weights) = objective.gradients(&network, &input);
            check_gradient(&format!("{name}, input of {block:?}"), &at_input.values, 0.1, |step| {
                let mut input = input.clone();
                add_multiple(&mut input.values, step, 1.0);
                objective.at(&model, &input)
            });
            for (index, tensor) in model.tensors.iter().enumerate() {
                let in_block =
                    block.is_some_and(|it| tensor.name.starts_with(&format!("blk.{it}.")));
                let (shape, mut gradient) = (tensor.shape(), vec![0.0; tensor.shape().elements()]);
                let mut found = at_weights.0.range((index, 0)..(index + 1, 0)).peekable();
                if found.peek().is_none() {
                    // These only choose. Nine tokens make no group of 128, either.
                    let choosing = ["exp_probs_b", "tid2eid", "indexer", "blk.2.attn_compressor"];
                    let only_chooses = choosing.iter().any(|part| tensor.name.contains(part));
                    assert!(!in_block || only_chooses, "{name}: {}", tensor.name);
                    continue;
                }
                for (&(_, matrix), part) in found {
                    let size = part.values.len();
                    gradient[matrix * size..][..size].copy_from_slice(&part.values);
                }
                // A step in a matrix is multiplied by an input, whose norm is about 8.
                let longest = if shape.is_vector() { 0.1 } else { 0.025 };
                check_gradient(&format!("{name}, {}", tensor.name), &gradient, longest, |step| {
                    let (mut model, mut rows) =
                        (model.clone(), tensor.rows(0..shape.rows()).unwrap());
                    add_multiple(&mut rows.values, step, 1.0);
                    model.tensors[index].node = Node::constant(shape.clone(), rows.values);
                    objective.at(&model, &input)
                });
            }
        }
    });
}

#[test]
fn a_model_that_departs_from_its_architecture_is_refused() {
    let message = |sample, context, edit: &dyn Fn(&mut Model)| {
        let mut model = Sample::named(sample).model();
        edit(&mut model);
        Network::of(&model, context).err().unwrap().message
    };
    let with = |name: &'static str, extents: &'static [usize]| {
        move |model: &mut Model| {
            let values = vec![1.0; extents.iter().product()];
            model.tensors.retain(|tensor| tensor.name != name);
            let node = Node::constant(Shape::new(extents.into()).unwrap(), values);
            model.tensors.push(Tensor::new(name, node));
        }
    };
    let mamba = |model: &mut Model| model.metadata["general.architecture"] = "mamba".into();
    let gateless = |model: &mut Model| model.tensors.retain(|it| !it.name.contains("ffn_gate"));
    for (message, phrase) in [
        (message("llama", 8, &mamba), "no forward pass for the architecture `mamba`"),
        (message("llama", 8, &gateless), "lacks `blk.0.ffn_gate.weight`"),
        (
            message("phi3", 8, &with("blk.0.attn_sinks.weight", &[4])),
            "no place for `blk.0.attn_sinks",
        ),
        (
            message("qwen3", 8, &with("blk.0.ffn_up.bias", &[96])),
            "no place for `blk.0.ffn_up.bias`",
        ),
        (message("phi3", 8, &with("output.weight", &[8, 64])), "has the shape [8, 64]"),
        (message("gpt2", 300, &|_| ()), "256 positions"),
    ] {
        assert!(message.contains(phrase), "{message}");
    }
}
