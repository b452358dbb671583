//! How to compute any rows of a tensor: a read from an input, then a chain of maps.

use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use super::{Destination, Extent, GROUP_ROWS, Job, Tile, finite, least_common_multiple, position};
use crate::error::{Result, fault};
use crate::format::InputFile;
use crate::numeric::matrix::Matrix;
use crate::quant::{Effort, Encoding, Overflow, Request};
use crate::tensor::Shape;

/// Produces rows from input files.
pub(crate) trait Read: Send + Sync {
    fn tile(&self, rows: Range<usize>) -> Result<Tile<'_>>;

    /// The input ranges that `tile` reads. The executor orders, hashes and releases input by them.
    fn extents(&self, rows: Range<usize>) -> Vec<Extent>;
}

/// Turns rows into the same rows of another tensor of the same shape.
pub(crate) trait Map: Send + Sync {
    fn apply(&self, rows: Range<usize>, input: &Tile<'_>) -> Result<Tile<'static>>;

    /// Whether it only checks its input, and hands it on as it is.
    fn is_copy(&self) -> bool {
        false
    }

    /// Tiles start at a multiple of this, for a map that mixes rows.
    fn row_multiple(&self) -> usize {
        1
    }

    /// The jobs that compute the facts that `apply` uses. They finish in an earlier pass.
    fn needs(&self) -> Vec<Job> {
        Vec::new()
    }

    /// The estimated nanoseconds per value, for the time estimate and for dividing work among
    /// shards.
    fn cost(&self) -> f32 {
        0.2
    }

    /// The bytes that `apply` holds beside its tiles.
    fn memory(&self) -> usize {
        0
    }
}

#[derive(Clone)]
pub(crate) struct Node(Arc<Inner>);

struct Inner {
    shape: Shape,
    encoding: Encoding,
    origin: Origin,
    /// An output that holds all its bytes, and where they start.
    written: OnceLock<(Destination, u64)>,
}

enum Origin {
    Read(Box<dyn Read>),
    Map(Node, Box<dyn Map>),
}

impl Node {
    fn new(shape: Shape, encoding: Encoding, origin: Origin) -> Self {
        Self(Arc::new(Inner { shape, encoding, origin, written: OnceLock::new() }))
    }

    pub fn read(shape: Shape, encoding: Encoding, read: impl Read + 'static) -> Self {
        Self::new(shape, encoding, Origin::Read(Box::new(read)))
    }

    /// Rows that lie back to back from `offset`. The caller has checked that the file holds them.
    pub fn stored(shape: Shape, encoding: Encoding, file: Arc<InputFile>, offset: usize) -> Self {
        let width = shape.width();
        Self::read(shape, encoding, Stored { file, offset, encoding, width })
    }

    /// A small F32 tensor that no file holds.
    pub fn constant(shape: Shape, values: Vec<f32>) -> Self {
        let width = shape.width();
        Self::read(shape, Encoding::F32, Constant { values, width })
    }

    pub fn map(&self, encoding: Encoding, map: impl Map + 'static) -> Self {
        Self::new(self.shape().clone(), encoding, Origin::Map(self.clone(), Box::new(map)))
    }

    /// From now on its rows are read back from this output, instead of being computed again.
    pub fn read_back_from(&self, destination: &Destination, offset: u64) {
        let _ = self.0.written.set((destination.clone(), offset));
    }

    pub fn is_written(&self) -> bool {
        self.0.written.get().is_some()
    }

    /// The same values as F32.
    pub fn widened(&self) -> Self {
        if self.encoding() == Encoding::F32 { self.clone() } else { self.map(Encoding::F32, Widen) }
    }

    /// The nearest values in a float type.
    pub fn cast(&self, encoding: Encoding) -> Self {
        match encoding {
            _ if encoding == self.encoding() => self.clone(),
            Encoding::F32 => self.widened(),
            _ => self.map(encoding, Narrow(encoding, self.shape().clone())),
        }
    }

    pub fn shape(&self) -> &Shape {
        &self.0.shape
    }

    pub fn encoding(&self) -> Encoding {
        self.0.encoding
    }

    pub fn row_bytes(&self) -> usize {
        self.encoding().row_bytes(self.shape().width())
    }

    /// Its size in a file.
    pub fn bytes(&self) -> usize {
        self.encoding().bytes(self.shape())
    }

    /// An id that clones of one node share. It is an address, so no result may depend on its order.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// This node's map and those before it, last first, each with the node that it makes.
    pub fn maps(&self) -> impl Iterator<Item = (&Self, &dyn Map)> {
        let mut next = self;
        std::iter::from_fn(move || match &next.0.origin {
            Origin::Read(_) => None,
            Origin::Map(input, map) => Some((std::mem::replace(&mut next, input), &**map)),
        })
    }

    /// Whether it is `other`, or a copy of it.
    pub fn copies(&self, other: &Self) -> bool {
        match &self.0.origin {
            _ if self.id() == other.id() => true,
            Origin::Map(input, map) => map.is_copy() && input.copies(other),
            Origin::Read(_) => false,
        }
    }

    /// The node at the start of the chain, and how it is read.
    pub fn root(&self) -> (&Self, &dyn Read) {
        match &self.0.origin {
            Origin::Read(read) => (self, &**read),
            Origin::Map(input, _) => input.root(),
        }
    }

    /// The jobs that compute the facts that its maps use.
    pub fn needs(&self) -> Vec<Job> {
        self.maps().flat_map(|(_, map)| map.needs()).collect()
    }

    /// Computes rows immediately, for a task, and releases the input pages that they came from.
    pub fn rows(&self, rows: Range<usize>) -> Result<Matrix> {
        let (multiple, width) = (self.row_multiple(), self.shape().width());
        let end = rows.end.next_multiple_of(multiple).min(self.shape().rows());
        let whole = rows.start / multiple * multiple..end;
        let tile = Tiles::new(whole.clone()).get(self)?;
        let wanted = &tile.values()[(rows.start - whole.start) * width..][..rows.len() * width];
        let values = finite(self.shape(), &rows, wanted)?.to_vec();
        self.root().1.extents(whole).iter().for_each(|extent| extent.with_neighbours().release());
        Ok(Matrix { width, values })
    }

    /// The same in its own encoding, for rows that start and end as a tile does.
    pub fn encoded_rows(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        let bytes = Tiles::new(rows.clone()).get(self)?.bytes().into();
        self.root().1.extents(rows).iter().for_each(|extent| extent.with_neighbours().release());
        Ok(bytes)
    }

    pub fn row_multiple(&self) -> usize {
        self.maps().map(|(_, map)| map.row_multiple()).fold(GROUP_ROWS, least_common_multiple)
    }
}

/// One range of rows of any number of nodes. Each is computed once, however many branches use it.
pub(crate) struct Tiles<'a> {
    rows: Range<usize>,
    made: Vec<(usize, Rc<Tile<'a>>)>,
}

impl<'a> Tiles<'a> {
    pub fn new(rows: Range<usize>) -> Self {
        Self { rows, made: Vec::new() }
    }

    pub fn get(&mut self, node: &'a Node) -> Result<Rc<Tile<'a>>> {
        if let Some((_, tile)) = self.made.iter().find(|(id, _)| *id == node.id()) {
            return Ok(tile.clone());
        }
        let tile = Rc::new(match (&node.0.origin, node.0.written.get()) {
            (Origin::Read(read), _) => read.tile(self.rows.clone())?,
            (Origin::Map(input, map), None) => map.apply(self.rows.clone(), &*self.get(input)?)?,
            (Origin::Map(..), Some((output, offset))) => {
                let mut bytes = vec![0; self.rows.len() * node.row_bytes()];
                output.read_at(offset + (self.rows.start * node.row_bytes()) as u64, &mut bytes)?;
                Tile::encoded(node.encoding(), node.shape().width(), bytes)
            }
        });
        self.made.push((node.id(), tile.clone()));
        Ok(tile)
    }

    /// Frees the tiles of the nodes with these ids.
    pub fn forget(&mut self, nodes: &[usize]) {
        self.made.retain(|(id, _)| !nodes.contains(id));
    }
}

struct Widen;

impl Map for Widen {
    fn apply(&self, _: Range<usize>, input: &Tile<'_>) -> Result<Tile<'static>> {
        Ok(Tile::computed(input.width(), input.values().to_vec()))
    }
}

struct Narrow(Encoding, Shape);

impl Map for Narrow {
    fn apply(&self, rows: Range<usize>, input: &Tile<'_>) -> Result<Tile<'static>> {
        let (Self(encoding, shape), width) = (self, input.width());
        let values = finite(shape, &rows, input.values())?;
        let mut bytes = vec![0; rows.len() * encoding.row_bytes(width)];
        let request = Request { values, width, weights: None, effort: Effort::Default };
        encoding.encode(request, &mut bytes).map_err(|Overflow(at)| {
            fault!("{:e} at {} is too large for {encoding}", values[at], position(shape, &rows, at))
        })?;
        Ok(Tile::encoded(*encoding, width, bytes))
    }
}

struct Stored {
    file: Arc<InputFile>,
    offset: usize,
    encoding: Encoding,
    width: usize,
}

impl Stored {
    fn range(&self, rows: Range<usize>) -> Range<usize> {
        let row_bytes = self.encoding.row_bytes(self.width);
        self.offset + rows.start * row_bytes..self.offset + rows.end * row_bytes
    }
}

impl Read for Stored {
    fn tile(&self, rows: Range<usize>) -> Result<Tile<'_>> {
        Ok(Tile::encoded(self.encoding, self.width, self.file.data(self.range(rows))?))
    }

    fn extents(&self, rows: Range<usize>) -> Vec<Extent> {
        vec![Extent { file: self.file.clone(), range: self.range(rows) }]
    }
}

struct Constant {
    values: Vec<f32>,
    width: usize,
}

impl Read for Constant {
    fn tile(&self, rows: Range<usize>) -> Result<Tile<'_>> {
        Ok(Tile::computed(
            self.width,
            self.values[rows.start * self.width..rows.end * self.width].to_vec(),
        ))
    }

    fn extents(&self, _: Range<usize>) -> Vec<Extent> {
        Vec::new()
    }
}
