//! Reads a tensor whose values lie in other tensors in another order.

use std::ops::Range;
use std::sync::Arc;

use crate::error::Result;
use crate::flow::{Extent, Node, Read, Tile};
use crate::quant::Encoding;
use crate::tensor::{Pieces, Run, Shape};

/// The parts are plain reads. Their bytes are moved as they are where that is possible, so that
/// nothing is decoded twice or rounded. Otherwise the result is F32.
pub(super) fn gathered(shape: Shape, parts: Vec<Node>, pieces: Arc<Pieces>) -> Node {
    let (stored, width) = (parts[0].encoding(), shape.width());
    let block = if let Encoding::Ggml(kind) = stored { kind.block() } else { 1 };
    let moves_bytes = parts.iter().all(|part| part.encoding() == stored)
        && width.is_multiple_of(block)
        && pieces.keeps_blocks(block);
    let encoding = if moves_bytes { stored } else { Encoding::F32 };
    Node::read(shape, encoding, Gather { parts, pieces, encoding, width })
}

struct Gather {
    parts: Vec<Node>,
    pieces: Arc<Pieces>,
    encoding: Encoding,
    width: usize,
}

impl Gather {
    fn runs(&self, rows: Range<usize>) -> Vec<Run> {
        self.pieces.runs(rows.start * self.width..rows.end * self.width)
    }

    fn rows_of(&self, run: &Run) -> Range<usize> {
        let width = self.parts[run.part].shape().width();
        run.start / width..(run.start + (run.len - 1) * run.step) / width + 1
    }

    /// The parts' rows that hold the runs, in order, with those that touch joined.
    fn windows(&self, runs: &[Run]) -> Vec<(usize, Range<usize>)> {
        let mut windows: Vec<_> = runs.iter().map(|run| (run.part, self.rows_of(run))).collect();
        windows.sort_by_key(|(part, rows)| (*part, rows.start));
        windows.dedup_by(|(part, rows), (kept_part, kept)| {
            let touches = part == kept_part && rows.start <= kept.end;
            if touches {
                kept.end = kept.end.max(rows.end);
            }
            touches
        });
        windows
    }
}

impl Read for Gather {
    fn tile(&self, rows: Range<usize>) -> Result<Tile<'_>> {
        let runs = self.runs(rows.clone());
        let read =
            |(part, rows): &(usize, Range<usize>)| self.parts[*part].root().1.tile(rows.clone());
        if let [run @ Run { step: 1, .. }] = runs[..]
            && self.parts[run.part].shape().width() == self.width
            && self.parts[run.part].encoding() == self.encoding
            && run.start.is_multiple_of(self.width)
        {
            return read(&(run.part, self.rows_of(&run)));
        }
        let windows = self.windows(&runs);
        let tiles = windows.iter().map(read).collect::<Result<Vec<_>>>()?;
        let size = |values| self.encoding.row_bytes(values);
        let mut bytes = Vec::with_capacity(rows.len() * size(self.width));
        for run in runs {
            let place = (run.part, self.rows_of(&run).start);
            let at = windows.partition_point(|(part, rows)| (*part, rows.start) <= place) - 1;
            let tile = &tiles[at];
            let stored = match tile.encoding() == self.encoding {
                true => tile.bytes(),
                false => bytemuck::cast_slice(tile.values()),
            };
            let stored = &stored[size(run.start - windows[at].1.start * tile.width())..];
            match run.step {
                1 => bytes.extend_from_slice(&stored[..size(run.len)]),
                _ if size(1) == 2 => pick::<2>(stored, run, &mut bytes),
                _ => pick::<4>(stored, run, &mut bytes),
            }
        }
        Ok(Tile::encoded(self.encoding, self.width, bytes))
    }

    fn extents(&self, rows: Range<usize>) -> Vec<Extent> {
        let windows = self.windows(&self.runs(rows)).into_iter();
        windows.flat_map(|(part, rows)| self.parts[part].root().1.extents(rows)).collect()
    }
}

/// Appends a run of floats of `SIZE` bytes.
fn pick<const SIZE: usize>(stored: &[u8], run: Run, bytes: &mut Vec<u8>) {
    let values = stored.as_chunks::<SIZE>().0.iter().step_by(run.step).take(run.len);
    values.for_each(|value| bytes.extend_from_slice(value));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::Strided;

    /// Checks that any range of rows reads as those rows of `expected`. The parts count upward.
    fn check(width: usize, parts: &[[usize; 2]], pieces: Pieces, expected: &[u8]) {
        let mut values = (0..).map(|value: u8| f32::from(value));
        let mut counting = |extents: &[usize; 2]| {
            let shape = Shape::new(extents.to_vec()).unwrap();
            Node::constant(shape.clone(), values.by_ref().take(shape.elements()).collect())
        };
        let (rows, parts) = (expected.len() / width, parts.iter().map(&mut counting).collect());
        let node = gathered(Shape::new(vec![rows, width]).unwrap(), parts, pieces.clone().into());
        for (start, end) in (0..rows).flat_map(|start| (start..=rows).map(move |end| (start, end)))
        {
            let expected = expected[start * width..end * width].iter().copied().map(f32::from);
            let tile = node.root().1.tile(start..end).unwrap();
            assert_eq!(tile.values(), Vec::from_iter(expected), "{pieces:?}");
        }
    }

    #[test]
    fn every_layout_gives_the_right_rows_for_any_tile() {
        let one = |offset, axes: &[_]| Pieces::new(vec![(0, Strided::new(offset, axes))], 1);
        let halves = [0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11];
        check(1, &[[12, 1]], one(0, &[(2, 6), (3, 1), (2, 3)]), &halves);
        check(3, &[[2, 3]], one(0, &[(6, 1)]), &[0, 1, 2, 3, 4, 5]);
        check(2, &[[2, 3]], one(0, &[(6, 1)]), &[0, 1, 2, 3, 4, 5]);
        check(2, &[[4, 2]], one(2, &[(2, 4), (2, 1)]), &[2, 3, 6, 7]);
        check(2, &[[2, 3]], one(0, &[(3, 1), (2, 3)]), &[0, 3, 1, 4, 2, 5]);
        check(2, &[[6, 2]], one(2, &[(2, 6), (2, 1), (2, 2)]), &[2, 4, 3, 5, 8, 10, 9, 11]);
        let two = |rounds| Pieces::new(vec![(1, (0..2).into()), (0, (0..4).into())], rounds);
        check(2, &[[2, 2], [1, 2]], two(1), &[4, 5, 0, 1, 2, 3]);
        check(3, &[[2, 2], [2, 1]], two(2), &[4, 0, 1, 5, 2, 3]);
    }
}
