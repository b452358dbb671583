//! Keeps a model's rounded tensors in the cache, since each step of tuning reads them all.

use std::ops::Range;
use std::sync::Arc;

use crate::calibrate::Measured;
use crate::error::{Fault, Result};
use crate::flow::{Fact, Job, Measurement, Memory, Node, TaskContext, TaskSpec};
use crate::model::{Model, Tensor};
use crate::numeric::matrix::stretches;
use crate::quant::Encoding;
use crate::runner::in_order;

/// About so many values are rounded by one thread at a time.
const TILE_VALUES: usize = 1 << 20;

/// The blocks of one tensor.
#[derive(Clone)]
pub(super) struct Stored {
    task: Measurement<()>,
    index: usize,
    bytes: usize,
}

impl Stored {
    pub fn needs(&self) -> Vec<Job> {
        Fact::needs(&self.task)
    }

    pub fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let floats = self.task.get().floats(&self.index.to_string(), self.bytes.div_ceil(4))?;
        Ok(bytemuck::cast_slice(floats.get())[range].into())
    }
}

fn is_rounded(tensor: &Tensor) -> bool {
    matches!(tensor.node.encoding(), Encoding::Ggml(kind) if kind.is_quantized())
        && tensor.rounding.as_ref().is_some_and(|it| !tensor.node.copies(&it.exact))
}

/// For each tensor, its blocks if it is rounded. Each window of the calibration has its own task.
pub(super) fn store(model: &Model, name: &str) -> Vec<Option<Stored>> {
    let mut windows = indexmap::IndexMap::<usize, Vec<(usize, Tensor)>>::new();
    for (index, tensor) in model.tensors.iter().enumerate().filter(|it| is_rounded(it.1)) {
        windows.entry(Measured::window_of(tensor)).or_default().push((index, tensor.clone()));
    }
    let mut all = vec![None; model.tensors.len()];
    for tensors in windows.into_values().map(Arc::new) {
        let (nodes, own) = (|| tensors.iter().map(|it| &it.1.node), tensors.clone());
        let cost = |node: &Node| {
            let each: f32 = node.maps().map(|(_, map)| map.cost()).sum();
            f64::from(each) * node.shape().elements() as f64
        };
        let memory = |node: &Node| {
            let maps = node.maps().map(|(_, map)| map.memory()).max().unwrap_or(0);
            maps + 16 * tile_rows(node) * node.shape().width()
        };
        let spec = TaskSpec {
            name: format!("rounded-{name}-{}-{}", tensors[0].0, tensors.len()),
            phase: "rounding",
            needs: nodes().flat_map(Node::needs).collect(),
            cost: nodes().map(cost).sum(),
            memory: Memory { fixed: 0, each: nodes().map(memory).max().unwrap_or(0) },
            disk: nodes().map(Node::bytes).sum(),
            ..TaskSpec::default()
        };
        let task = spec.task(move |context| round(&own, context));
        for (index, tensor) in tensors.iter() {
            let (task, index, bytes) = (task.clone(), *index, tensor.node.bytes());
            all[index] = Some(Stored { task, index, bytes });
        }
    }
    all
}

fn tile_rows(node: &Node) -> usize {
    let (width, multiple) = (node.shape().width(), node.row_multiple());
    (TILE_VALUES / width).clamp(1, node.shape().rows() / 8 + 1).next_multiple_of(multiple)
}

/// The threads share the tiles of all tensors, since one with feedback between rows has only a few.
fn round(tensors: &[(usize, Tensor)], context: &TaskContext<'_>) -> Result<()> {
    let mut tiles = Vec::new();
    for (index, tensor) in tensors {
        let all = stretches(0..tensor.shape().rows(), tile_rows(&tensor.node));
        tiles.extend(all.map(|rows| (*index, tensor, rows)));
    }
    let mut open = None;
    let append = |_, (index, is_last, bytes): (usize, bool, Result<Vec<u8>>)| {
        let mut file = open.take().map_or_else(|| context.create(&index.to_string()), Ok)?;
        // A tile has a multiple of 16 rows, so only the last is padded to whole floats.
        file.append(&bytemuck::pod_collect_to_vec(&bytes?))?;
        if is_last {
            return file.finish();
        }
        open = Some(file);
        Ok(())
    };
    let work = |_, (index, tensor, rows): &mut (usize, &Tensor, Range<usize>)| {
        let about = |fault: Fault| fault.about(format_args!("tensor `{}`", tensor.name));
        let bytes = tensor.node.encoded_rows(rows.clone()).map_err(about);
        (*index, rows.end == tensor.shape().rows(), bytes)
    };
    in_order(&mut tiles, context.progress, work, append)
}
