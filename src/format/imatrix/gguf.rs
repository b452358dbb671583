//! The GGUF layout: two tensors for each weight.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Entry, Imatrix, Layout, floats};
use crate::error::{Result, fault};
use crate::format::gguf::{Array, Header, Value};
use crate::format::{Extent, InputFile};
use crate::quant::GgmlType;

pub(super) fn read(file: &Arc<InputFile>, header: &Header) -> Result<Imatrix> {
    let key = |key| header.metadata.get(key);
    if key("general.type").and_then(Value::as_str) != Some("imatrix") {
        return Err(fault!("not an importance matrix: its `general.type` is not `imatrix`")
            .hint("llama-imatrix makes one from a model and a text"));
    }
    let tensors: BTreeMap<_, _> =
        header.tensors.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
    let data = |name: String| match tensors.get(name.as_str()) {
        Some(tensor) if tensor.kind == GgmlType::F32 => {
            Ok(Extent { file: file.clone(), range: tensor.range() })
        }
        Some(tensor) => Err(fault!("tensor `{name}` is {}, not F32", tensor.kind)),
        None => Err(fault!("tensor `{name}` is missing")),
    };
    let weights = header.tensors.iter().filter_map(|tensor| {
        tensor.name.strip_suffix(".in_sum2").or_else(|| tensor.name.strip_suffix(".counts"))
    });
    let entries = weights.map(|weight| {
        let counts = floats(&data(format!("{weight}.counts"))?).map(f64::from).collect();
        let values = data(format!("{weight}.in_sum2"))?;
        Ok((weight.to_owned(), Entry { values, factor: 1.0, counts }))
    });
    let datasets = match key("imatrix.datasets").and_then(Value::as_array) {
        Some(Array::String(names)) => names.as_slice(),
        _ => &[],
    };
    Ok(Imatrix {
        layout: Layout::Gguf,
        datasets: datasets.iter().map(|name| String::from_utf8_lossy(name).into()).collect(),
        chunk_count: key("imatrix.chunk_count").and_then(Value::as_usize),
        chunk_size: key("imatrix.chunk_size").and_then(Value::as_usize),
        entries: entries.collect::<Result<_>>()?,
    })
}
