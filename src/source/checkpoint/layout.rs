//! How a tensor lies in its checkpoint: the way from there to GGUF's layout, and the way back.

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
    /// Within each head of this many rows, the part has the even rows and then the odd ones.
    Halves {
        head: usize,
    },
    /// Each part is one matrix of this many rows.
    Experts {
        height: usize,
    },
    /// Each matrix of this many rows is the first or second half of one of the part's.
    Half {
        height: usize,
        second: bool,
    },
    /// Rows are the part's columns.
    Transposed,
}

impl Layout {
    /// The part that holds a row, and the row or column in it.
    fn place(self, row: usize) -> (usize, usize) {
        match self {
            Self::Same | Self::Transposed => (0, row),
            Self::Halves { head } => (0, row - row % head + row % 2 * (head / 2) + row % head / 2),
            Self::Experts { height } => (row / height, row % height),
            Self::Half { height, second } => {
                (0, row + (row / height + usize::from(second)) * height)
            }
        }
    }

    /// The places of `rows`, in order, as runs of a part's rows.
    pub fn runs(self, rows: Range<usize>) -> Vec<(usize, Range<usize>)> {
        let together = match self {
            Self::Same | Self::Transposed => rows.end.max(1),
            Self::Halves { .. } => 1,
            Self::Experts { height } | Self::Half { height, .. } => height,
        };
        let run = |index: usize| {
            let start = rows.start.max(index * together);
            let (part, first) = self.place(start);
            (part, first..first + rows.end.min((index + 1) * together) - start)
        };
        (rows.start / together..rows.end.div_ceil(together)).map(run).collect()
    }
}

/// What `load` does to a tensor's values, beyond moving rows.
#[derive(Clone, Copy)]
pub(super) enum Edit {
    Widen,
    PlusOne,
    /// A vector's values move as the rows of its matrix do.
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

/// A vector whose values are worked out from all of another's, and their index.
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
    pub(super) fn new(shape: Shape, parts: Vec<Part>, layout: Layout, edit: Option<Edit>) -> Self {
        let nodes: Vec<_> = parts.iter().map(|part| part.node.clone()).collect();
        let (first, encoding) = (nodes[0].clone(), nodes[0].encoding());
        let mut loaded = match layout {
            Layout::Same => first,
            Layout::Transposed => Node::read(shape, encoding, Columns(first)),
            _ => Node::read(shape, encoding, Rows { parts: nodes, layout }),
        };
        if let Some(edit) = edit {
            loaded = edit.apply(&loaded);
        }
        Self { parts, layout, edit, loaded }
    }

    /// A later state of the tensor with the values that the checkpoint would hold, still in
    /// GGUF's layout.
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

/// The transpose of a matrix of floats.
struct Columns(Node);

impl Read for Columns {
    fn tile(&self, columns: Range<usize>) -> Result<Tile<'_>> {
        let (encoding, height) = (self.0.encoding(), self.0.shape().rows());
        let matrix = self.0.root().1.tile(0..height)?;
        let size = encoding.row_bytes(1);
        let mut bytes = vec![0; columns.len() * height * size];
        for (row, stored) in matrix.bytes().chunks(self.0.row_bytes()).enumerate() {
            let wanted = stored[columns.start * size..columns.end * size].chunks_exact(size);
            for (value, column) in wanted.zip(bytes.chunks_exact_mut(height * size)) {
                column[row * size..][..size].copy_from_slice(value);
            }
        }
        Ok(Tile::encoded(encoding, height, bytes))
    }

    fn extents(&self, _: Range<usize>) -> Vec<Extent> {
        self.0.root().1.extents(0..self.0.shape().rows())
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

    /// Whichever rows a tile has, it holds those rows of `expected`.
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
        check(&[12, 1], vec![counting(&[12, 1], 0)], Layout::Halves { head: 6 }, &halves);
        let experts = vec![counting(&[2, 1], 7), counting(&[2, 1], 3)];
        check(&[2, 2, 1], experts, Layout::Experts { height: 2 }, &[7, 8, 3, 4]);
        for (second, rows) in [(false, [0, 1, 4, 5]), (true, [2, 3, 6, 7])] {
            let layout = Layout::Half { height: 2, second };
            check(&[2, 2, 1], vec![counting(&[2, 4, 1], 0)], layout, &rows);
        }
        check(&[3, 2], vec![counting(&[2, 3], 0)], Layout::Transposed, &[0, 3, 1, 4, 2, 5]);
    }
}
