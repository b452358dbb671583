//! How a tensor is laid out in its checkpoint, and the conversion to GGUF's layout and back.

use std::ops::Range;

use crate::error::Result;
use crate::flow::{Extent, Map, Node, Read, Tile};
use crate::quant::Encoding;
use crate::tensor::Shape;

/// A checkpoint's tensor. Its node is a plain read, with no maps.
#[derive(Clone)]
pub(crate) struct Part {
    pub name: String,
    pub node: Node,
}

/// Where the rows of a tensor are among the rows of its parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    Same,
    /// Within each head, the part has the even rows and then the odd ones.
    Permuted {
        head_dim: usize,
    },
    /// Each part is one matrix of this many rows.
    Experts {
        height: usize,
    },
    Slice(Slice),
    /// Each matrix is the transpose of its slice.
    Transposed(Slice),
}

/// Matrix i of a stack comes from the part's rows that start at `offset + i·stride`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slice {
    /// The rows of each matrix in GGUF.
    pub height: usize,
    pub offset: usize,
    pub stride: usize,
}

impl Slice {
    fn start(self, matrix: usize) -> usize {
        self.offset + matrix * self.stride
    }
}

impl Layout {
    /// The part that holds a row, and the row in it. For a transposed layout: the matrix, and the
    /// column of its slice.
    fn place(self, row: usize) -> (usize, usize) {
        match self {
            Self::Same => (0, row),
            Self::Permuted { head_dim } => {
                (0, row - row % head_dim + row % 2 * (head_dim / 2) + row % head_dim / 2)
            }
            Self::Experts { height } | Self::Transposed(Slice { height, .. }) => {
                (row / height, row % height)
            }
            Self::Slice(slice) => (0, slice.start(row / slice.height) + row % slice.height),
        }
    }

    /// The places of `rows`, in order, with consecutive ones joined.
    fn runs(self, rows: Range<usize>) -> Vec<(usize, Range<usize>)> {
        let together = match self {
            Self::Same => rows.end.max(1),
            Self::Permuted { .. } => 1,
            Self::Experts { height } => height,
            Self::Slice(slice) | Self::Transposed(slice) => slice.height,
        };
        let run = |index: usize| {
            let start = rows.start.max(index * together);
            let (part, first) = self.place(start);
            (part, first..first + rows.end.min((index + 1) * together) - start)
        };
        (rows.start / together..rows.end.div_ceil(together)).map(run).collect()
    }
}

impl Layout {
    /// The inverse mapping: calls `write` with the row and column in the part at which each run of
    /// `bytes` belongs. `bytes` holds `rows` of the tensor, in values of `size` bytes.
    pub fn scatter(
        self,
        rows: Range<usize>,
        mut bytes: &[u8],
        size: usize,
        write: impl Fn(usize, usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let row_bytes = bytes.len() / rows.len().max(1);
        self.runs(rows).into_iter().try_for_each(|(matrix, run)| {
            let bytes = bytes.split_off(..run.len() * row_bytes).expect("the runs cover the rows");
            let Self::Transposed(slice) = self else { return write(run.start, 0, bytes) };
            (0..row_bytes / size).try_for_each(|column| {
                let values = bytes.chunks(row_bytes).flat_map(|row| &row[column * size..][..size]);
                write(slice.start(matrix) + column, run.start, &Vec::from_iter(values.copied()))
            })
        })
    }

    /// Whether a tensor of this width fills only some of its part.
    pub fn is_shared(self, width: usize) -> bool {
        match self {
            Self::Slice(_) => true,
            Self::Transposed(slice) => slice.stride != width,
            _ => false,
        }
    }
}

/// What `load` does to a tensor's values, beyond moving rows.
#[derive(Clone, Copy)]
pub(crate) enum Edit {
    Widen,
    PlusOne,
    /// Permutes a vector's values as the rows of its matrix are permuted.
    Reorder(Layout),
}

impl Edit {
    fn apply(self, node: &Node) -> Node {
        match self {
            Self::Widen => node.widened(),
            Self::PlusOne => each_value(node, |values, at| values[at] + 1.0),
            Self::Reorder(layout) => each_value(node, move |values, at| values[layout.place(at).1]),
        }
    }

    fn undo(self, node: &Node) -> Node {
        match self {
            Self::Widen => node.clone(),
            Self::PlusOne => each_value(node, |values, at| values[at] - 1.0),
            Self::Reorder(layout) => {
                let mut order = Vec::from_iter(0..node.shape().width());
                order.sort_by_key(|&at| layout.place(at).1);
                each_value(node, move |values, at| values[order[at]])
            }
        }
    }
}

/// Maps a vector: element i of the result is `value(all elements, i)`.
fn each_value(vector: &Node, value: impl Fn(&[f32], usize) -> f32 + Send + Sync + 'static) -> Node {
    struct EachValue<F>(F);

    impl<F: Fn(&[f32], usize) -> f32 + Send + Sync> Map for EachValue<F> {
        fn apply(&self, _: Range<usize>, input: &Tile<'_>) -> Result<Tile<'static>> {
            let values = (0..input.values().len()).map(|at| self.0(input.values(), at));
            Ok(Tile::computed(input.width(), values.collect()))
        }
    }
    vector.map(Encoding::F32, EachValue(value))
}

/// How a tensor was made from its checkpoint.
#[derive(Clone)]
pub(crate) struct Origin {
    pub parts: Vec<Part>,
    pub layout: Layout,
    edit: Option<Edit>,
    /// The tensor as `load` gave it.
    pub loaded: Node,
}

impl Origin {
    /// The parts have one encoding, and the shapes that `layout` needs to make `shape`.
    pub(crate) fn new(shape: Shape, parts: Vec<Part>, layout: Layout, edit: Option<Edit>) -> Self {
        let nodes: Vec<_> = parts.iter().map(|part| part.node.clone()).collect();
        let (first, encoding) = (nodes[0].clone(), nodes[0].encoding());
        let mut loaded = match layout {
            Layout::Same => first,
            Layout::Transposed(slice) => {
                let columns = Columns { part: first, slice, width: shape.width() };
                Node::read(shape, encoding, columns)
            }
            _ => Node::read(shape, encoding, Rows { parts: nodes, layout }),
        };
        if let Some(edit) = edit {
            loaded = edit.apply(&loaded);
        }
        Self { parts, layout, edit, loaded }
    }

    /// Undoes `load`'s edit on a later state of the tensor. The rows stay in GGUF's layout.
    pub fn unedited(&self, node: &Node) -> Node {
        self.edit.map_or_else(|| node.clone(), |edit| edit.undo(node))
    }
}

/// Picks rows as bytes, so that nothing is decoded twice or rounded.
struct Rows {
    parts: Vec<Node>,
    layout: Layout,
}

impl Read for Rows {
    fn tile(&self, rows: Range<usize>) -> Result<Tile<'_>> {
        let first = &self.parts[0];
        let runs = self.layout.runs(rows.clone());
        if let [(part, run)] = &runs[..] {
            return self.parts[*part].root().1.tile(run.clone());
        }
        let mut bytes = Vec::with_capacity(rows.len() * first.row_bytes());
        for (part, run) in runs {
            bytes.extend_from_slice(self.parts[part].root().1.tile(run)?.bytes());
        }
        Ok(Tile::encoded(first.encoding(), first.shape().width(), bytes))
    }

    fn extents(&self, rows: Range<usize>) -> Vec<Extent> {
        let mut runs = self.layout.runs(rows);
        runs.sort_by_key(|(part, run)| (*part, run.start));
        let joined = runs.chunk_by(|a, b| a.0 == b.0 && a.1.end == b.1.start);
        let extents = |runs: &[(usize, Range<usize>)]| {
            self.parts[runs[0].0].root().1.extents(runs[0].1.start..runs[runs.len() - 1].1.end)
        };
        joined.flat_map(extents).collect()
    }
}

/// Transposes slices of a matrix of floats.
struct Columns {
    part: Node,
    slice: Slice,
    /// The rows of a slice, which become a row's values.
    width: usize,
}

impl Columns {
    /// For each matrix that `rows` touch: the part's rows and columns.
    fn windows(&self, rows: Range<usize>) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        Layout::Transposed(self.slice).runs(rows).into_iter().map(|(matrix, columns)| {
            (self.slice.start(matrix)..self.slice.start(matrix) + self.width, columns)
        })
    }
}

impl Read for Columns {
    fn tile(&self, rows: Range<usize>) -> Result<Tile<'_>> {
        let size = self.part.encoding().row_bytes(1);
        let mut bytes = vec![0; rows.len() * self.width * size];
        let mut rest = &mut bytes[..];
        for (rows, columns) in self.windows(rows) {
            let out;
            (out, rest) = rest.split_at_mut(columns.len() * self.width * size);
            let matrix = self.part.root().1.tile(rows)?;
            for (row, stored) in matrix.bytes().chunks(self.part.row_bytes()).enumerate() {
                let wanted = stored[columns.start * size..columns.end * size].chunks_exact(size);
                for (value, column) in wanted.zip(out.chunks_exact_mut(self.width * size)) {
                    column[row * size..][..size].copy_from_slice(value);
                }
            }
        }
        Ok(Tile::encoded(self.part.encoding(), self.width, bytes))
    }

    fn extents(&self, rows: Range<usize>) -> Vec<Extent> {
        self.windows(rows).flat_map(|(rows, _)| self.part.root().1.extents(rows)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counting(extents: &[usize], from: usize) -> Part {
        let shape = Shape::new(extents.to_vec()).unwrap();
        let values = (from..).take(shape.elements()).map(|value| value as f32).collect();
        Part { name: String::new(), node: Node::constant(shape, values) }
    }

    /// Checks that any range of rows reads as those rows of `expected`.
    fn check(extents: &[usize], parts: Vec<Part>, layout: Layout, expected: &[u8]) {
        let shape = Shape::new(extents.to_vec()).unwrap();
        let (rows, width) = (shape.rows(), shape.width());
        let node = Origin::new(shape, parts, layout, None).loaded;
        for (start, end) in
            (0..rows).flat_map(|start| (start + 1..=rows).map(move |end| (start, end)))
        {
            let expected = expected[start * width..end * width].iter().copied().map(f32::from);
            let tile = node.root().1.tile(start..end).unwrap();
            assert_eq!(tile.values(), Vec::from_iter(expected), "{layout:?}");
        }
    }

    #[test]
    fn every_layout_gives_the_right_rows_for_any_tile() {
        let halves = [0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11];
        check(&[12, 1], vec![counting(&[12, 1], 0)], Layout::Permuted { head_dim: 6 }, &halves);
        let experts = vec![counting(&[2, 1], 7), counting(&[2, 1], 3)];
        check(&[2, 2, 1], experts, Layout::Experts { height: 2 }, &[7, 8, 3, 4]);
        for (offset, rows) in [(0, [0, 1, 4, 5]), (2, [2, 3, 6, 7])] {
            let layout = Layout::Slice(Slice { height: 2, offset, stride: 4 });
            check(&[2, 2, 1], vec![counting(&[2, 4, 1], 0)], layout, &rows);
        }
        let whole = Layout::Transposed(Slice { height: 3, offset: 0, stride: 2 });
        check(&[3, 2], vec![counting(&[2, 3], 0)], whole, &[0, 3, 1, 4, 2, 5]);
        let slices = Layout::Transposed(Slice { height: 2, offset: 1, stride: 3 });
        check(&[2, 2, 2], vec![counting(&[6, 2], 0)], slices, &[2, 4, 3, 5, 8, 10, 9, 11]);
    }
}
