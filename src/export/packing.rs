//! What the MNN formats share: packing a tensor's codes and scales into an IDST buffer.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::write::{listed, require_finite};
use crate::error::{Fault, Result, fault, some_of};
use crate::flow::{Destination, Fact, GROUP_ROWS, Job, Listed, Map, Node, Sink, Size, Tile};
use crate::format::mnn::{Buffer, Census, Piece, Tally, pack};
use crate::model::Tensor;
use crate::quant::{Encoding, GgmlType, Grid};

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

/// A tensor on its way into the file: on a grid, or else as it is.
pub(super) struct Item<'a> {
    pub tensor: &'a Tensor,
    node: Node,
    /// Its dense buffer, which is also the longest that it can get.
    pub dense: Option<Buffer>,
    census: Option<Fact<Census>>,
}

/// `holds` says which types the file holds as they are. Any other must go on a grid.
pub(super) fn items(
    tensors: &[Tensor],
    sparse: Sparse,
    holds: impl Fn(GgmlType) -> bool,
) -> Result<Vec<Item<'_>>> {
    let (mut items, mut refused) = (Vec::new(), Vec::new());
    for tensor in tensors {
        let node = match tensor.node.encoding() {
            Encoding::Ggml(kind) if !holds(kind) => Grid::holding(kind)
                .map(|grid| tensor.node.map(Encoding::Grid(grid), Adopt { kind, grid })),
            _ => Some(tensor.node.clone()),
        };
        let about_tensor = |fault: Fault| fault.about(format_args!("tensor `{}`", tensor.name));
        match node {
            Some(node) => items.push(Item::new(tensor, node, sparse).map_err(about_tensor)?),
            None => refused.push(format!("`{}` ({})", tensor.name, tensor.node.encoding())),
        }
    }
    if !refused.is_empty() {
        return Err(fault!("IDST cannot hold the types of {}", some_of(&refused))
            .hint("quantize to MNN's grid, as in `type = { bits = 4, block = 64 }`, or to Q8_0, Q4_0 or Q4_1"));
    }
    Ok(items)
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
    fn new(tensor: &'a Tensor, node: Node, sparse: Sparse) -> Result<Self> {
        let dense = match node.encoding() {
            Encoding::Grid(grid) => {
                check_groups(grid, tensor)?;
                Some(Buffer::dense(grid, node.shape())?)
            }
            Encoding::Ggml(_) => None,
        };
        let counted = dense.filter(|_| sparse == Sparse::Auto);
        let census = counted.map(|dense| census(&tensor.name, &node, dense));
        Ok(Self { tensor, node, dense, census })
    }

    pub fn listed(&self) -> Listed {
        let packed = self.dense.map(|buffer| buffer.bytes() + buffer.scale_bytes());
        Listed { bytes: packed.unwrap_or(self.node.bytes()) as u64, ..listed(self.tensor, None) }
    }

    /// `place` holds the offsets of the weights and of the scales.
    pub fn jobs(&self, destination: &Destination, place: &Fact<[usize; 2]>) -> Vec<Job> {
        let job = |part, index: usize, bytes| {
            let offset = place.map(move |place| place[index]);
            let sink = Write { part, destination: destination.clone(), offset, bytes };
            Job::new(&self.tensor.name, vec![self.node.clone()], Arc::new(sink))
        };
        let Some(dense) = self.dense else { return vec![job(Part::Plain, 0, self.node.bytes())] };
        let codes = Codes { dense, census: self.census.clone(), shared: Mutex::default() };
        vec![
            job(Part::Codes(codes), 0, dense.bytes()),
            job(Part::Scales(dense.grid), 1, dense.scale_bytes()),
        ]
    }
}

/// The runtime's normal mode reads any groups, which hides the mistake until the model is deployed.
fn check_groups(grid: Grid, tensor: &Tensor) -> Result<()> {
    let (width, area) = (tensor.shape().width(), tensor.kernel_area);
    let group = grid.group(width);
    if group == width || group.is_multiple_of(Grid::BLOCK_MULTIPLE * area) {
        return Ok(());
    }
    Err(fault!(
        "MNN's low-memory mode would misread its groups of {group} weights: with {area} to an input \
         channel, they are no multiple of {} channels",
        Grid::BLOCK_MULTIPLE
    )
    .hint("quantize it to MNN's grid, as in `type = { bits = 8, block = 32 }`"))
}

/// Rearranges a ggml type's codes, and changes none.
struct Adopt {
    kind: GgmlType,
    grid: Grid,
}

impl Map for Adopt {
    fn apply(&self, _: Range<usize>, input: &Tile<'_>) -> Result<Tile<'static>> {
        let bytes = self.grid.adopt(self.kind, input.bytes(), input.width());
        Ok(Tile::encoded(Encoding::Grid(self.grid), input.width(), bytes))
    }
}

fn census(tensor: &str, node: &Node, dense: Buffer) -> Fact<Census> {
    let tallies = Mutex::new(vec![Tally::default(); dense.rows.div_ceil(GROUP_ROWS)]);
    let count = Arc::new(Count { dense, tallies });
    let job = Job::new(tensor, vec![node.clone()], count.clone());
    Fact::after(vec![job], move || {
        Census::new(dense, &count.tallies.lock().expect("storing does not panic"))
    })
}

/// Tallies each group of rows.
struct Count {
    dense: Buffer,
    tallies: Mutex<Vec<Tally>>,
}

impl Sink for Count {
    fn take(&self, rows: Range<usize>, tiles: &[&Tile<'_>]) -> Result<()> {
        let groups =
            tiles[0].bytes().chunks(GROUP_ROWS * self.dense.grid.row_bytes(self.dense.width));
        for (first, group) in rows.step_by(GROUP_ROWS).zip(groups) {
            let tally = Tally::of(&self.dense, first, group);
            self.tallies.lock().expect("storing does not panic")[first / GROUP_ROWS] = tally;
        }
        Ok(())
    }
}

struct Write {
    part: Part,
    destination: Destination,
    offset: Fact<usize>,
    bytes: usize,
}

enum Part {
    Plain,
    Scales(Grid),
    Codes(Codes),
}

struct Codes {
    dense: Buffer,
    census: Option<Fact<Census>>,
    /// The bytes at the ends of sparse pieces, which two tiles may share, as far as they are known.
    shared: Mutex<BTreeMap<usize, u8>>,
}

impl Sink for Write {
    fn take(&self, rows: Range<usize>, tiles: &[&Tile<'_>]) -> Result<()> {
        let tile = tiles[0];
        match &self.part {
            Part::Plain => {
                require_finite(rows.start, tile)?;
                self.put(rows.start * tile.encoding().row_bytes(tile.width()), tile.bytes())
            }
            Part::Scales(grid) => self.scales(*grid, rows.start, tile),
            Part::Codes(codes) => self.codes(codes, rows.start, tile),
        }
    }

    fn needs(&self) -> Vec<Job> {
        self.offset.needs()
    }

    fn region(&self) -> Option<Range<u64>> {
        let start = self.needs().is_empty().then(|| *self.offset.get() as u64)?;
        Some(start..start + self.bytes as u64)
    }
}

impl Write {
    fn put(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.destination.write_at((self.offset.get() + offset) as u64, bytes)
    }

    fn scales(&self, grid: Grid, first_row: usize, tile: &Tile<'_>) -> Result<()> {
        let row_bytes = grid.scale_bytes(tile.width());
        let rows: Vec<_> =
            grid.rows(tile.bytes(), tile.width()).map(|(scales, _)| scales).collect();
        let (scales, each) = (rows.concat(), grid.scales.bytes());
        match (0..scales.len() / each).find(|&index| !grid.scales.get(&scales, index).is_finite()) {
            Some(index) => {
                Err(fault!("a scale of row {} is not finite", first_row + index * each / row_bytes)
                    .hint("the source is damaged"))
            }
            None => self.put(first_row * row_bytes, &scales),
        }
    }

    fn codes(&self, codes: &Codes, first_row: usize, tile: &Tile<'_>) -> Result<()> {
        let census = codes.census.as_ref().map(Fact::get);
        let buffer = census.map_or(codes.dense, Census::best);
        if first_row == 0 {
            buffer.frame().iter().try_for_each(|piece| self.put(piece.offset, &piece.bytes))?;
        }
        if let Some((census, layout)) = census.zip(buffer.sparse) {
            let pieces = census.pieces(layout, first_row / GROUP_ROWS, first_row, tile.bytes());
            return pieces
                .into_iter()
                .try_for_each(|piece| self.put_sharing_ends(piece, &codes.shared));
        }
        // A tile starts at a multiple of 16 rows, and so on a whole byte.
        let rows: Vec<_> =
            buffer.grid.rows(tile.bytes(), buffer.width).map(|(_, codes)| codes).collect();
        let piece = pack(&rows.concat(), buffer.grid.bits, first_row * buffer.width);
        self.put(buffer.codes_offset() + piece.offset, &piece.bytes)
    }

    fn put_sharing_ends(
        &self,
        mut piece: Piece,
        shared: &Mutex<BTreeMap<usize, u8>>,
    ) -> Result<()> {
        let Some(last) = piece.bytes.len().checked_sub(1) else { return Ok(()) };
        // Held until the bytes are written, so that the fuller version of a byte is the later one.
        let mut shared = shared.lock().expect("writing does not panic");
        for end in [0, last] {
            let byte = shared.entry(piece.offset + end).or_default();
            *byte |= piece.bytes[end];
            piece.bytes[end] = *byte;
        }
        self.put(piece.offset, &piece.bytes)
    }
}
