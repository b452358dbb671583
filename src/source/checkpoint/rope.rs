//! Rope scaling, as GGUF's keys and tensors.

use std::f64::consts::TAU;

use crate::arch::config::{Config, Size};
use crate::arch::{Checkpoint, Scaling};
use crate::error::{Result, fault};
use crate::flow::Node;
use crate::format::gguf::Value;
use crate::model::{Model, Tensor};
use crate::tensor::Shape;

const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";

/// Phi-3 has called LongRoPE both `su` and `yarn`.
const NAMES: [(&str, Scaling); 6] = [
    ("linear", Scaling::Linear),
    ("yarn", Scaling::Yarn),
    ("llama3", Scaling::Llama3),
    ("longrope", Scaling::LongRope),
    ("su", Scaling::LongRope),
    ("yarn", Scaling::LongRope),
];

pub(super) fn base(config: &Config) -> Result<f64> {
    Ok(config.rope().number_if_stated("rope_theta")?.unwrap_or(10000.0))
}

/// The base of the layers with a sliding window.
pub(super) fn local_base(config: &Config) -> Result<f64> {
    let nested = config.get("rope_parameters").map(|tables| &tables["sliding_attention"]);
    let nested = nested.and_then(|table| table["rope_theta"].as_f64());
    Ok(nested.or(config.number_if_stated("rope_local_base_freq")?).unwrap_or(10000.0))
}

pub(super) fn scaling(config: &Config, checkpoint: &Checkpoint) -> Result<Option<Scaling>> {
    let rope = config.rope();
    let Some(kind) = rope.get("rope_type") else {
        return match rope.get("factor") {
            Some(_) => {
                Err(fault!("config.json: the rope scaling has a `factor` but no `rope_type`"))
            }
            None => Ok(None),
        };
    };
    let name = kind.as_str().unwrap_or_default().to_lowercase();
    let known = NAMES.iter().filter(|(_, scaling)| checkpoint.scalings.contains(scaling));
    match known.clone().find(|(known, _)| *known == name) {
        Some(&(_, scaling)) => Ok(Some(scaling)),
        None if name == "default" => Ok(None),
        None => {
            let known: Vec<_> = ["default"].into_iter().chain(known.map(|pair| pair.0)).collect();
            let class = checkpoint.classes[0];
            Err(fault!("config.json: GGUF cannot state the rope scaling {kind} for {class}")
                .hint(format!("it can state these: {}", known.join(", "))))
        }
    }
}

pub(super) fn apply(
    scaling: Option<Scaling>,
    config: &Config,
    architecture: &str,
    model: &mut Model,
) -> Result<()> {
    let rope = config.rope();
    let (keys, tensors) = match scaling {
        None => return Ok(()),
        Some(Scaling::Linear) => (stretched("linear", &rope)?, vec![]),
        Some(Scaling::Yarn) => (yarn(&rope)?, vec![]),
        Some(Scaling::Llama3) => (vec![], vec![vector("rope_freqs", llama3_factors(&rope)?)?]),
        Some(Scaling::LongRope) => long_rope(&rope)?,
    };
    let named = |(key, value)| (format!("{architecture}.rope.scaling.{key}"), value);
    model.metadata.extend(keys.into_iter().map(named));
    model.tensors.splice(..0, tensors);
    Ok(())
}

/// Each after `rope.scaling.`.
type Keys = Vec<(&'static str, Value)>;

fn vector(name: &str, values: Vec<f32>) -> Result<Tensor> {
    let node = Node::constant(Shape::new(vec![values.len()])?, values);
    Ok(Tensor::new(format!("{name}.weight"), node))
}

fn stretched(kind: &str, rope: &Config) -> Result<Keys> {
    Ok(vec![("type", kind.into()), ("factor", Value::F32(rope.number("factor")? as f32))])
}

fn yarn(rope: &Config) -> Result<Keys> {
    let mut keys = stretched("yarn", rope)?;
    let length = rope.count_if_stated(ORIGINAL_LENGTH)?.unwrap_or(rope.size(Size::Positions)?);
    keys.push(("original_context_length", Value::U32(length as u32)));
    // Of two that give one key, the later wins.
    for (key, name) in [
        ("yarn_ext_factor", "extrapolation_factor"),
        ("yarn_attn_factor", "attn_factor"),
        ("yarn_attn_factor", "attention_factor"),
        ("yarn_beta_fast", "beta_fast"),
        ("yarn_beta_slow", "beta_slow"),
    ] {
        keys.extend(rope.number_if_stated(name)?.map(|number| (key, Value::F32(number as f32))));
    }
    Ok(keys)
}

/// What divides each frequency: 1 for short waves, `factor` for long ones, and a blend between.
/// The steps and their precision are torch's, so that the bits are the converter's.
fn llama3_factors(rope: &Config) -> Result<Vec<f32>> {
    let number = |key, default| rope.number_if_stated(key).map(|number| number.unwrap_or(default));
    let (factor, length) = (number("factor", 8.0)? as f32, number(ORIGINAL_LENGTH, 8192.0)?);
    let (low, high) = (number("low_freq_factor", 1.0)?, number("high_freq_factor", 4.0)?);
    let (base, head) = (base(rope)?, rope.size(Size::Head)?);
    let of_pair = |first: usize| {
        let power = libm::pow(base, f64::from(first as f32 / head as f32)) as f32;
        let wavelength = power.recip().recip() * TAU as f32;
        if wavelength < (length / high) as f32 {
            1.0
        } else if wavelength > (length / low) as f32 {
            factor
        } else {
            let blend = (wavelength.recip() * length as f32 - low as f32) / (high - low) as f32;
            ((1.0 - blend) / factor + blend).recip()
        }
    };
    Ok((0..head).step_by(2).map(of_pair).collect())
}

fn long_rope(rope: &Config) -> Result<(Keys, Vec<Tensor>)> {
    let (length, pairs) = (rope.count(ORIGINAL_LENGTH)? as f64, rope.size(Size::Rotated)? / 2);
    let stretch = rope.number_if_stated("factor")?;
    let stretch = stretch.unwrap_or(rope.size(Size::Positions)? as f64 / length).max(1.0);
    let implied = (1.0 + libm::log(stretch) / libm::log(length)).sqrt();
    let attention = rope.number_if_stated("attention_factor")?.unwrap_or(implied);
    let mut tensors = Vec::new();
    for range in ["long", "short"] {
        let factors = rope.numbers(&format!("{range}_factor"))?;
        if factors.len() != pairs {
            let found = factors.len();
            return Err(fault!(
                "config.json: `{range}_factor` has {found} numbers instead of {pairs}"
            ));
        }
        let factors = factors.into_iter().map(|factor| factor as f32).collect();
        tensors.push(vector(&format!("rope_factors_{range}"), factors)?);
    }
    Ok((vec![("attn_factor", Value::F32(attention as f32))], tensors))
}
