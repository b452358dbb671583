//! What the MNN formats share: packing a tensor's codes and scales into an IDST buffer.

mod sinks;

use std::sync::{Arc, Mutex};

use sinks::{Indexes, Part, Write};

use super::write::listed;
use crate::error::{Fault, Result, fault, some_of};
use crate::flow::{Destination, Fact, Job, Listed, Size};
use crate::format::mnn::{Buffer, Census};
use crate::model::Tensor;
use crate::quant::{Affine, Encoding, GgmlType, Grid, Scales};

/// When `mnn` and `idst` store only the weights that are not zero. The default is `"never"`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Sparse {
    /// Every buffer is dense.
    #[default]
    Never,
    /// Wherever it is smaller. Finding out takes one more pass.
    Auto,
}

pub(super) fn no_online_rotation() -> Fault {
    fault!("the model has an online Hadamard rotation, which MNN cannot record")
        .hint("use a fused rotation, which runs anywhere")
}

/// A tensor as the file will hold it: in an IDST buffer, or else as it is.
pub(super) struct Item<'a> {
    pub tensor: &'a Tensor,
    /// Its buffer in the dense layout, which is an upper bound on its size.
    pub dense: Option<Buffer>,
    census: Option<Fact<Census>>,
}

/// `holds` says which types the file stores unchanged. Any other type must be affine.
pub(super) fn items(
    tensors: &[Tensor],
    sparse: Sparse,
    holds: impl Fn(GgmlType) -> bool,
) -> Result<Vec<Item<'_>>> {
    let (mut items, mut refused) = (Vec::new(), Vec::new());
    for tensor in tensors {
        let about_tensor = |fault: Fault| fault.about(format_args!("tensor `{}`", tensor.name));
        match (grid_of(tensor), tensor.node.encoding()) {
            (Some(grid), _) => {
                items.push(Item::on_grid(tensor, grid, sparse).map_err(about_tensor)?)
            }
            (None, Encoding::Ggml(kind)) if holds(kind) => {
                items.push(Item { tensor, dense: None, census: None });
            }
            (None, encoding) => refused.push(format!("`{}` ({encoding})", tensor.name)),
        }
    }
    if !refused.is_empty() {
        return Err(fault!("IDST cannot hold the types of {}", some_of(&refused))
            .hint("quantize to MNN's grid, as in `type = { bits = 4, block = 64 }`, or to Q8_0, Q5_0, Q5_1, Q4_0 or Q4_1"));
    }
    Ok(items)
}

/// The grid that holds the tensor's codes and scales unchanged.
fn grid_of(tensor: &Tensor) -> Option<Grid> {
    let encoding = tensor.node.encoding();
    if let Encoding::Grid(grid) = encoding {
        return Some(grid);
    }
    let Affine { bits, group, symmetric } = encoding.affine(tensor.shape().width())?;
    Some(Grid { bits, block: Some(group), area: 1, symmetric, scales: Scales::F32 })
}

/// Each item's buffer as it will be written.
pub(super) fn buffers(items: &[Item<'_>]) -> Fact<Vec<Option<Buffer>>> {
    let known: Vec<_> = items.iter().map(|item| (item.dense, item.census.clone())).collect();
    let needs = items.iter().flat_map(|item| &item.census).flat_map(Fact::needs).collect();
    Fact::after(needs, move || {
        let buffer = |(dense, census): (_, Option<Fact<Census>>)| {
            census.map_or(dense, |census| Some(census.get().best()))
        };
        known.into_iter().map(buffer).collect()
    })
}

/// The size of a file that has `dense_bytes` if all these items are dense.
pub(super) fn size<'a>(items: impl IntoIterator<Item = &'a Item<'a>>, dense_bytes: usize) -> Size {
    let exact = items.into_iter().all(|item| item.census.is_none());
    if exact { Size::Exact(dense_bytes as u64) } else { Size::AtMost(dense_bytes as u64) }
}

impl<'a> Item<'a> {
    fn on_grid(tensor: &'a Tensor, grid: Grid, sparse: Sparse) -> Result<Self> {
        check_groups(grid, tensor)?;
        let dense = Buffer::dense(grid, tensor.shape())?;
        let census = (sparse == Sparse::Auto).then(|| sinks::census(tensor, dense));
        Ok(Self { tensor, dense: Some(dense), census })
    }

    pub fn listed(&self) -> Listed {
        let packed = self.dense.map(|buffer| buffer.bytes() + buffer.scale_bytes());
        Listed {
            bytes: packed.unwrap_or(self.tensor.node.bytes()) as u64,
            ..listed(self.tensor, None)
        }
    }

    /// `place` holds the offsets of the weights and of the scales.
    pub fn jobs(&self, destination: &Destination, place: &Fact<[usize; 2]>) -> Vec<Job> {
        let job = |part, index: usize, bytes| {
            let offset = place.map(move |place| place[index]);
            let sink = Write { part, destination: destination.clone(), offset, bytes };
            Job::new(&self.tensor.name, vec![self.tensor.node.clone()], Arc::new(sink))
        };
        let Some(dense) = self.dense else {
            return vec![job(Part::Plain, 0, self.tensor.node.bytes())];
        };
        let indexes = Indexes { dense, census: self.census.clone(), shared: Mutex::default() };
        vec![
            job(Part::Indexes(indexes), 0, dense.bytes()),
            job(Part::Scales(dense.grid), 1, dense.scale_bytes()),
        ]
    }
}

/// Refuses groups that MNN's low-memory mode misreads. Its normal mode reads any, which would hide
/// the mistake until the model is deployed.
fn check_groups(grid: Grid, tensor: &Tensor) -> Result<()> {
    let (width, area) = (tensor.shape().width(), tensor.kernel_area);
    let group = grid.group(width);
    if group == width || group.is_multiple_of(Grid::BLOCK_MULTIPLE * area) {
        return Ok(());
    }
    Err(fault!(
        "MNN's low-memory mode would misread its groups of {group} weights: with {area} to an input \
         channel, they are not a multiple of {} channels",
        Grid::BLOCK_MULTIPLE
    )
    .hint("quantize it to MNN's grid, as in `type = { bits = 8, block = 32 }`"))
}
