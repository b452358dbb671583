//! GGUF's `prism.hadamard.*` keys: one block size, one sign vector a width, and one permutation.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;

use super::{Application, Permutation, Rotation, Signs, Spec, add, names};
use crate::arch::hadamard::{ARCHITECTURES, GROUPED, groups_heads, transforms_input};
use crate::arch::role::EMBEDDING;
use crate::error::{Fault, Result, fault, some_of};
use crate::format::gguf::{Array, Metadata, Value};
use crate::model::Model;

pub(super) const PREFIX: &str = "prism.hadamard.";
const TRANSFORM: &str = "normalized-sylvester-walsh-hadamard";
const AXIS: &str = "input-last-dimension";

fn width(model: &Model, name: &str) -> usize {
    model.tensor(name).map_or(0, |tensor| tensor.shape().width())
}

/// What `gdn_v_grouped` means for a tensor: its value heads are grouped by key head.
fn grouping(model: &Model, name: &str) -> Option<Permutation> {
    groups_heads(name).then_some(())?;
    let (keys, values) =
        (model.hyperparameter("ssm.group_count")?, model.hyperparameter("ssm.time_step_rank")?);
    let extent = |number: Option<usize>| NonZeroU32::new(number?.try_into().ok()?);
    let permutation = Permutation {
        inner_extent: extent(width(model, name).checked_div(values))?,
        first_outer_extent: extent(Some(keys))?,
        second_outer_extent: extent(values.checked_div(keys))?,
    };
    (permutation.width() == Some(width(model, name))).then_some(permutation)
}

fn unstatable(what: String, hint: &str) -> Fault {
    fault!("GGUF's Hadamard keys cannot state {what}")
        .hint(format!("{hint}, or write `format = \"safetensors\"`"))
}

pub(super) fn keys(model: &Model, rotations: &[Rotation]) -> Result<Metadata> {
    let architecture = model.architecture_name().unwrap_or("none");
    if !ARCHITECTURES.contains(&architecture) {
        let what = format!(
            "a rotation of the architecture `{architecture}`: runtimes apply them only to {}",
            ARCHITECTURES.join(", ")
        );
        return Err(unstatable(what, "use a fused rotation"));
    }
    let (projections, embeddings) = (listed(rotations, true)?, listed(rotations, false)?);
    if projections.is_empty() {
        return Err(unstatable(
            "a rotation of the embedding alone".into(),
            "rotate some projections too",
        ));
    }
    let block_size = rotations[0].spec.block_size;
    if let Some(other) =
        rotations.iter().map(|rotation| rotation.spec.block_size).find(|size| *size != block_size)
    {
        return Err(unstatable(
            format!("two block sizes, {block_size} and {other}"),
            "give every online spec one `block_size`",
        ));
    }
    let tied = !embeddings.is_empty() && model.is_tied();
    let signs = sign_table(model, rotations)?;
    let explicit = signs.values().flatten().any(|sign| *sign != 1);
    let integers = |numbers: Vec<i32>| explicit.then(|| Array::I32(numbers).into());
    let keys = [
        ("version", Some(Value::U32(if tied { 2 } else { 1 }))),
        ("tied_output", tied.then_some(Value::Bool(true))),
        ("block_size", Some(Value::U32(block_size as u32))),
        ("transform", Some(TRANSFORM.into())),
        ("axis", Some(AXIS.into())),
        ("sign_mode", Some(if explicit { "explicit" } else { "identity" }.into())),
        ("sign_widths", integers(signs.keys().map(|width| *width as i32).collect())),
        ("sign_values", integers(signs.values().flatten().copied().collect())),
        ("weight_names", Some(Array::strings(projections).into())),
        (
            "inverse_weight_names",
            (!embeddings.is_empty()).then(|| Array::strings(embeddings).into()),
        ),
        ("gdn_v_grouped", is_grouped(model, rotations)?.then_some(Value::Bool(true))),
    ];
    Ok(keys
        .into_iter()
        .filter_map(|(key, value)| Some((format!("{PREFIX}{key}"), value?)))
        .collect())
}

/// The tensors that are rotated before a matmul, or else after a lookup.
fn listed(rotations: &[Rotation], matmul: bool) -> Result<Vec<&str>> {
    let chosen = rotations.iter().filter(|rotation| {
        matmul != (rotation.spec.application == Application::AfterEmbeddingLookup)
    });
    let names: Vec<_> = chosen.flat_map(|rotation| &rotation.tensors).map(String::as_str).collect();
    let applied = |name: &str| {
        if matmul { transforms_input(name) } else { name == EMBEDDING }
    };
    let strangers: Vec<_> =
        names.iter().filter(|name| !applied(name)).map(|name| format!("`{name}`")).collect();
    if strangers.is_empty() {
        return Ok(names);
    }
    Err(unstatable(
        format!("a rotation of {}", some_of(&strangers)),
        "match only the attention and feed-forward projections and the head",
    ))
}

fn sign_table(model: &Model, rotations: &[Rotation]) -> Result<BTreeMap<usize, Vec<i32>>> {
    let mut table = BTreeMap::new();
    for Rotation { spec, tensors } in rotations {
        let width = width(model, &tensors[0]);
        let signs = match &spec.signs {
            Signs::Identity => vec![1; width],
            Signs::Explicit(signs) => signs.iter().copied().map(i32::from).collect(),
        };
        if *table.entry(width).or_insert_with(|| signs.clone()) != signs {
            return Err(unstatable(
                format!("two sign vectors for the width {width}"),
                "give every online spec the same `signs`",
            ));
        }
    }
    Ok(table)
}

fn is_grouped(model: &Model, rotations: &[Rotation]) -> Result<bool> {
    let grouped = rotations.iter().any(|rotation| rotation.spec.permutation().is_some());
    for Rotation { spec, tensors } in rotations {
        let stated = |name: &str| grouping(model, name).filter(|_| grouped);
        if let Some(name) = tensors.iter().find(|name| spec.permutation() != stated(name)) {
            let what = format!(
                "the column order of `{name}`: their one permutation groups the value heads of every `{GROUPED}`"
            );
            return Err(unstatable(what, "leave `input_permutation` out"));
        }
    }
    Ok(grouped)
}

pub(super) fn read(model: &Model) -> Result<Vec<Rotation>> {
    let mut rotations = Vec::new();
    if !model.metadata.keys().any(|key| key.starts_with(PREFIX)) {
        return Ok(rotations);
    }
    let get = |key: &str| model.metadata.get(&format!("{PREFIX}{key}"));
    let number = |key: &str| get(key).and_then(Value::as_usize);
    let text = |key: &str| get(key).and_then(Value::as_str);
    let invalid =
        |key: &str| fault!("`{PREFIX}{key}` is missing, or has a value that pipe does not know");
    let known = [
        ("version", matches!(number("version"), Some(1 | 2))),
        ("transform", text("transform") == Some(TRANSFORM)),
        ("axis", text("axis") == Some(AXIS)),
        ("weight_names", get("weight_names").is_some()),
    ];
    if let Some((key, _)) = known.iter().find(|(_, known)| !known) {
        return Err(invalid(key));
    }
    let block_size = number("block_size")
        .filter(|size| size.is_power_of_two())
        .ok_or_else(|| invalid("block_size"))?;
    let table = match text("sign_mode") {
        Some("identity") => None,
        Some("explicit") => Some(
            read_signs(get("sign_widths"), get("sign_values"))
                .ok_or_else(|| invalid("sign_values"))?,
        ),
        _ => return Err(invalid("sign_mode")),
    };
    let grouped = get("gdn_v_grouped") == Some(&Value::Bool(true));
    for (key, matmul) in [("weight_names", true), ("inverse_weight_names", false)] {
        for name in names(model, &format!("{PREFIX}{key}"))? {
            let signs = match &table {
                None => Signs::Identity,
                Some(table) => Signs::Explicit(
                    table.get(&width(model, &name)).ok_or_else(|| invalid("sign_widths"))?.clone(),
                ),
            };
            let input_permutation = grouping(model, &name).filter(|_| grouped);
            let application = if matmul {
                Application::BeforeMatmul { input_permutation }
            } else {
                Application::AfterEmbeddingLookup
            };
            add(&mut rotations, model, &name, Spec { block_size, signs, application });
        }
    }
    Ok(rotations)
}

fn read_signs(
    widths: Option<&Value>,
    values: Option<&Value>,
) -> Option<BTreeMap<usize, Arc<[i8]>>> {
    let (Array::I32(widths), Array::I32(values)) = (widths?.as_array()?, values?.as_array()?)
    else {
        return None;
    };
    let (mut rest, mut table) = (&values[..], BTreeMap::new());
    for width in widths {
        let signs = rest.split_off(..usize::try_from(*width).ok()?)?;
        let checked = signs.iter().map(|sign| matches!(sign, 1 | -1).then_some(*sign as i8));
        table.insert(signs.len(), checked.collect::<Option<_>>()?);
    }
    rest.is_empty().then_some(table)
}
