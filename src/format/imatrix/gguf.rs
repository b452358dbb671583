//! The GGUF layout: two tensors for each weight.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Entry, Imatrix, Layout, floats};
use crate::error::{Result, fault};
use crate::format::gguf::{Array, Header, Value};
use crate::format::{Extent, InputFile};
use crate::quant::GgmlType;
use crate::tensor::Shape;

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

/// One weight's statistics, to be written.
pub(crate) struct Measurements<'a> {
    pub name: &'a str,
    /// Σx² for each channel of each expert.
    pub squares: &'a [f32],
    pub counts: Vec<f32>,
}

/// A whole file, measured on `count` chunks of `size` tokens.
pub(crate) fn to_gguf(
    datasets: &[String],
    [count, size]: [usize; 2],
    entries: &[Measurements<'_>],
) -> Result<Vec<u8>> {
    let keys = [
        ("general.type", "imatrix".into()),
        ("imatrix.datasets", Array::strings(datasets).into()),
        ("imatrix.chunk_count", Value::U32(count as u32)),
        ("imatrix.chunk_size", Value::U32(size as u32)),
    ];
    let (mut tensors, mut data) = (Vec::new(), Vec::new());
    for Measurements { name, squares, counts } in entries {
        for (suffix, values) in [("in_sum2", *squares), ("counts", counts)] {
            let shape = Shape::new(vec![counts.len(), values.len() / counts.len()])?;
            tensors.push((format!("{name}.{suffix}"), shape, GgmlType::F32));
            data.push(values);
        }
    }
    let header = Header::lay_out(keys.map(|(key, value)| (key.to_owned(), value)).into(), tensors)?;
    let mut bytes = header.to_bytes();
    bytes.resize(header.file_bytes(), 0);
    for (tensor, values) in header.tensors.iter().zip(data) {
        bytes[tensor.range()].copy_from_slice(bytemuck::cast_slice(values));
    }
    Ok(bytes)
}
