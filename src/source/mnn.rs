//! An MNN model as a source. Its tensors are its convolutions' weights, then its constant matrices.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use super::Folder;
use crate::error::{Fault, Result, fault, some_of};
use crate::flow::{Node, Read, Tile};
use crate::format::mnn::{Constant, Convolution, Net, StoredGrid, Weights};
use crate::format::{Extent, InputFile};
use crate::model::{Model, Tensor};
use crate::quant::Encoding;
use crate::tensor::Shape;

pub(super) fn open(folder: &mut Folder, name: &str, file: Arc<InputFile>) -> Result<Model> {
    let mut net = Net::read(&file, || {
        let weights = format!("{name}.weight");
        if !folder.has(&weights) {
            let fault = fault!(
                "{} keeps its weights in {weights}, which is missing",
                file.path().display()
            );
            return Err(fault.hint("copy and rename the two files together"));
        }
        folder.open(&weights)
    })?;
    folder.warnings.extend(passed_over(&net));
    let weights = net.convolutions.iter().map(weights);
    let mut tensors: Vec<_> = weights.chain(net.constants.iter().map(constant)).collect();
    make_names_unique(&mut tensors);
    net.has_tied_embedding = net.has_weight_file() && has_tied_embedding(folder, name, &tensors)?;
    Ok(Model { tensors, graph: Some(net.into()), ..Model::default() })
}

/// The engine's other graphs, such as visual.mnn, share the folder and its llm_config.json.
fn has_tied_embedding(folder: &mut Folder, name: &str, tensors: &[Tensor]) -> Result<bool> {
    let config: serde_json::Value = folder.json_if_present("llm_config.json")?.unwrap_or_default();
    // Older exporters write a list. An offset of 0 means a file of the embedding's own.
    let tied = &config["tie_embeddings"];
    let offset = tied[0].as_u64().or(tied["weight_offset"].as_u64()).unwrap_or(0);
    let starts_there = |tensor: &Tensor| {
        let first_row = tensor.node.root().1.extents(0..1);
        first_row.iter().any(|extent| extent.range.start as u64 == offset)
    };
    Ok(offset > 0 && (name == "llm.mnn" || tensors.iter().any(starts_there)))
}

fn weights(convolution: &Convolution) -> Tensor {
    let shape = &convolution.shape;
    let node = match &convolution.weights {
        Weights::Floats(kind, data) => stored(shape, Encoding::Ggml(*kind), data),
        Weights::Grid(buffer) => {
            let read = Unpack { buffer: buffer.clone(), width: shape.width() };
            Node::read(shape.clone(), Encoding::Grid(buffer.grid), read)
        }
    };
    Tensor {
        kernel_area: convolution.area,
        ..Tensor::new(format!("{}.weight", convolution.op), node)
    }
}

fn constant(Constant { op, shape, data, .. }: &Constant) -> Tensor {
    let exemption = Some("a constant of the graph, which IDST cannot hold");
    Tensor { exemption, ..Tensor::new(op, stored(shape, Encoding::F32, data)) }
}

fn stored(shape: &Shape, encoding: Encoding, data: &Extent) -> Node {
    Node::stored(shape.clone(), encoding, data.file.clone(), data.range.start)
}

/// Ops may share a name, or have none. The second `x.weight` becomes `2#x.weight`.
fn make_names_unique(tensors: &mut [Tensor]) {
    let (mut taken, mut repeats) = (BTreeSet::new(), BTreeMap::new());
    for tensor in tensors {
        let name = tensor.name.clone();
        while !taken.insert(tensor.name.clone()) {
            let repeat = repeats.entry(name.clone()).or_insert(1);
            *repeat += 1;
            tensor.name = format!("{repeat}#{name}");
        }
    }
}

fn passed_over(net: &Net) -> Option<Fault> {
    let ops: Vec<_> = net.passed_over.iter().map(|(op, why)| format!("`{op}` ({why})")).collect();
    (!ops.is_empty()).then(|| fault!("these convolutions stay as they are: {}", some_of(&ops)))
}

struct Unpack {
    buffer: Box<StoredGrid>,
    width: usize,
}

impl Read for Unpack {
    fn tile(&self, rows: Range<usize>) -> Result<Tile<'_>> {
        Ok(Tile::encoded(Encoding::Grid(self.buffer.grid), self.width, self.buffer.rows(rows)?))
    }

    fn extents(&self, rows: Range<usize>) -> Vec<Extent> {
        self.buffer.extents(rows)
    }
}
