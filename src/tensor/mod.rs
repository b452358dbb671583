//! Shapes, and views of one tensor in others.

mod strided;

use std::fmt;
use std::ops::Range;

pub(crate) use strided::{Pieces, Run, Strided};

use crate::error::{Result, fault};

/// A tensor's extents, outermost axis first. Rows run along the last axis.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub(crate) struct Shape(Vec<usize>);

impl Shape {
    /// Far above any real tensor, and low enough that no size in bits overflows.
    const MAX_ELEMENTS: usize = 1 << 48;

    pub fn new(extents: Vec<usize>) -> Result<Self> {
        let elements =
            extents.iter().try_fold(1usize, |product, &extent| product.checked_mul(extent.max(1)));
        match elements {
            Some(..=Self::MAX_ELEMENTS) => Ok(Self(extents)),
            _ => Err(fault!("the shape {extents:?} has more than 2^48 elements")),
        }
    }

    pub fn extents(&self) -> &[usize] {
        &self.0
    }

    pub fn elements(&self) -> usize {
        self.0.iter().product()
    }

    pub fn is_vector(&self) -> bool {
        self.0.len() < 2
    }

    pub fn width(&self) -> usize {
        self.0.last().copied().unwrap_or(1)
    }

    /// All rows, those of every expert included.
    pub fn rows(&self) -> usize {
        self.0.iter().rev().skip(1).product()
    }

    /// The rows of one matrix, that is of one expert.
    pub fn matrix_rows(&self) -> usize {
        self.0.iter().rev().nth(1).copied().unwrap_or(1)
    }

    /// How many matrices are stacked: the number of experts, or 1.
    pub fn matrices(&self) -> usize {
        self.0.iter().rev().skip(2).product()
    }

    /// Whether it has these extents, apart from axes of length 1.
    pub fn is_like(&self, extents: &[usize]) -> bool {
        let is_long = |extent: &&usize| **extent != 1;
        self.0.iter().filter(is_long).eq(extents.iter().filter(is_long))
    }

    /// Up to four runs of 16 rows from all over the tensor, each cut short where its expert ends.
    pub fn sample_rows(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (groups, height) = (self.rows().div_ceil(16), self.matrix_rows());
        let count = groups.min(4);
        let firsts = (0..count).map(move |at| (2 * at + 1) * groups / (2 * count) * 16);
        firsts.map(move |first| first..(first + 16).min((first / height + 1) * height))
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}
