//! Strided views, which say where a tensor's values lie in other tensors.

use std::ops::Range;

/// The indices `offset + Σ i·stride`, over axes `(extent, stride)` of which the last runs fastest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Strided {
    pub offset: usize,
    pub axes: Vec<(usize, usize)>,
}

impl From<Range<usize>> for Strided {
    fn from(range: Range<usize>) -> Self {
        Self::new(range.start, &[(range.len(), 1)])
    }
}

impl Strided {
    /// Joins the axes that follow on from each other, so that runs are as long as they can be.
    pub fn new(offset: usize, axes: &[(usize, usize)]) -> Self {
        let mut joined: Vec<(usize, usize)> = Vec::new();
        for &(extent, stride) in axes.iter().filter(|axis| axis.0 != 1) {
            match joined.last_mut() {
                Some(last) if last.1 == extent * stride => *last = (last.0 * extent, stride),
                _ => joined.push((extent, stride)),
            }
        }
        Self { offset, axes: if joined.is_empty() { vec![(1, 1)] } else { joined } }
    }

    pub fn len(&self) -> usize {
        self.axes.iter().map(|axis| axis.0).product()
    }

    /// Each of its indices, times `factor`, plus each index of `inner`.
    pub fn around(&self, factor: usize, inner: &Self) -> Self {
        let outer = self.axes.iter().map(|&(extent, stride)| (extent, stride * factor));
        let axes: Vec<_> = outer.chain(inner.axes.iter().copied()).collect();
        Self::new(self.offset * factor + inner.offset, &axes)
    }

    /// Its `at`-th index.
    pub fn index(&self, mut at: usize) -> usize {
        self.axes.iter().rev().fold(self.offset, |index, &(extent, stride)| {
            let within = at % extent;
            at /= extent;
            index + within * stride
        })
    }

    fn last_axis(&self) -> (usize, usize) {
        self.axes[self.axes.len() - 1]
    }
}

/// A tensor as views of numbered parts. The views take turns, each giving an equal share of its
/// values in every round: one round stacks them, and a round for each row sets them side by side.
#[derive(Clone, Debug)]
pub(crate) struct Pieces {
    views: Vec<(usize, Strided)>,
    /// Where each view starts within a round, and then the round's length.
    starts: Vec<usize>,
}

/// Consecutive values of a tensor that lie `step` apart in one part.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    pub part: usize,
    pub start: usize,
    pub len: usize,
    pub step: usize,
}

impl Pieces {
    pub fn new(views: Vec<(usize, Strided)>, rounds: usize) -> Self {
        let mut starts = vec![0];
        for (_, view) in &views {
            starts.push(starts[starts.len() - 1] + view.len() / rounds);
        }
        Self { views, starts }
    }

    /// Where these values of the tensor are, in order.
    pub fn runs(&self, mut values: Range<usize>) -> Vec<Run> {
        let (round, mut runs) = (self.starts[self.views.len()], Vec::new());
        while !values.is_empty() {
            let within = values.start % round;
            let piece = self.starts.partition_point(|&start| start <= within) - 1;
            let (first, end) = (self.starts[piece], self.starts[piece + 1]);
            let (part, view) = &self.views[piece];
            let (at, (extent, step)) =
                (values.start / round * (end - first) + within - first, view.last_axis());
            let len = (extent - at % extent).min(end - within).min(values.len());
            runs.push(Run { part: *part, start: view.index(at), len, step });
            values.start += len;
        }
        runs
    }

    /// Whether no block of this many neighbours in a part is split or reordered.
    pub fn keeps_blocks(&self, block: usize) -> bool {
        let is_aligned = |(_, view): &(_, Strided)| {
            let (extent, step) = view.last_axis();
            let strides = view.axes.iter().rev().skip(1).map(|axis| axis.1);
            let is_whole = strides.chain([extent, view.offset]).all(|it| it.is_multiple_of(block));
            block == 1 || step == 1 && is_whole
        };
        self.views.iter().all(is_aligned) && self.starts.iter().all(|it| it.is_multiple_of(block))
    }

    /// Whether the tensor is these whole parts, one after another. `sizes` counts their values.
    pub fn are_in_order(&self, sizes: &[usize]) -> bool {
        let whole = sizes.iter().map(|&size| Strided::from(0..size)).enumerate();
        self.starts[self.views.len()] == sizes.iter().sum::<usize>()
            && whole.eq(self.views.iter().cloned())
    }
}
