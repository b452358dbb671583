//! Writes IDST buffers and their scales with no graph, in a safetensors file.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::packing::{self, Item, Sparse};
use super::{Export, Exporter};
use crate::error::{Result, fault};
use crate::flow::{Content, Destination, Output, Provenance};
use crate::format::mnn::Buffer;
use crate::format::safetensors::{Dtype, Header, dtype};
use crate::model::Model;
use crate::quant::{Encoding, Scales};
use crate::tensor::Shape;

/// The metadata key that describes the buffers.
const KEY: &str = "idst";

/// MNN's weight buffers with no graph, in a safetensors file.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
pub(super) struct Idst {
    #[serde(default)]
    sparse: Sparse,
}

impl Exporter for Idst {
    fn check_online_rotation(&self) -> Result<()> {
        Err(packing::no_online_rotation())
    }

    fn export(&self, model: &Model, export: &mut Export<'_>) -> Result<()> {
        let items = packing::items(&model.tensors, self.sparse, |kind| dtype(kind).is_some())?;
        let entries: Vec<_> = items.iter().map(Entry::of).collect();
        let provenance = export.provenance.clone();
        let dense =
            lay_out(&entries, &Vec::from_iter(items.iter().map(|item| item.dense)), &provenance);
        let mut names = BTreeSet::new();
        if let Some(repeated) = dense.tensors.iter().find(|tensor| !names.insert(&tensor.name)) {
            return Err(fault!("two entries of the file would be named `{}`", repeated.name));
        }
        let planned = provenance.clone();
        let header =
            packing::buffers(&items).map(move |buffers| lay_out(&entries, buffers, &planned));

        let (destination, mut jobs, mut next) = (Destination::default(), Vec::new(), 0);
        for item in &items {
            let (first, last) = (next, next + usize::from(item.dense.is_some()));
            let place = header.map(move |header| [first, last].map(|at| header.tensors[at].offset));
            jobs.extend(item.jobs(&destination, &place));
            next = last + 1;
        }
        let size = packing::size(&items, dense.file_bytes());
        let content = Content::Model { size, tensors: items.iter().map(Item::listed).collect() };
        let finish = Box::new(move |destination: &Destination| {
            let (mut metadata, tensors) =
                (header.get().metadata.clone(), header.get().tensors.clone());
            metadata.insert(Provenance::KEY.into(), provenance.text());
            destination.write_at(0, &Header { metadata, tensors }.to_bytes())
        });
        export.outputs.push(Output {
            path: Some(export.path.into()),
            content,
            destination,
            jobs,
            finish,
        });
        Ok(())
    }
}

/// A tensor's name and shape, and the type that it is written in if it is not quantized.
struct Entry {
    name: String,
    shape: Shape,
    dtype: Dtype,
}

impl Entry {
    fn of(Item { tensor, .. }: &Item<'_>) -> Self {
        let plain =
            if let Encoding::Ggml(kind) = tensor.node.encoding() { dtype(kind) } else { None };
        Self {
            name: tensor.name.clone(),
            shape: tensor.shape().clone(),
            dtype: plain.unwrap_or(Dtype::U8),
        }
    }
}

/// The header lists each plain tensor, or its buffer and then its scales.
fn lay_out(entries: &[Entry], buffers: &[Option<Buffer>], provenance: &Provenance) -> Header {
    let (mut tensors, mut described) = (Vec::new(), BTreeMap::new());
    let flat = |length| Shape::new(vec![length]).expect("a buffer holds under 2^31 weights");
    for (Entry { name, shape, dtype }, buffer) in entries.iter().zip(buffers) {
        let Some(buffer) = buffer else {
            tensors.push((name.clone(), shape.clone(), *dtype));
            continue;
        };
        let scales = if buffer.grid.scales == Scales::F16 { Dtype::F16 } else { Dtype::F32 };
        tensors.extend([
            (format!("{name}.buffer"), flat(buffer.bytes()), Dtype::U8),
            (
                format!("{name}.alpha"),
                flat(buffer.scale_bytes() / buffer.grid.scales.bytes()),
                scales,
            ),
        ]);
        described.insert(name, json!({ "shape": shape, "quan": buffer.description() }));
    }
    let metadata = [
        (KEY.to_owned(), json!({ "version": 1, "tensors": described }).to_string()),
        (Provenance::KEY.into(), provenance.text()),
    ];
    Header::lay_out(metadata.into(), [Vec::from_iter(tensors)])
}
