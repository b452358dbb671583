//! How a tensor's rows are stored, and what an encoder is asked to do.

use std::fmt;

use super::{GgmlType, Grid, Scheme, Weights};
use crate::tensor::Shape;

/// Every row of a tensor takes the same number of bytes, so any range of rows stands alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Encoding {
    Ggml(GgmlType),
    Grid(Grid),
    Scheme(Scheme),
}

/// How long the search for scales goes on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Effort {
    /// Quicker, with a little more error.
    Fast,
    /// No more error than llama.cpp.
    #[default]
    Default,
    /// Slower, with the least error.
    Max,
}

/// Whole rows of one matrix, to be encoded.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub values: &'a [f32],
    pub width: usize,
    pub weights: Option<Weights<'a>>,
    pub effort: Effort,
}

/// The value at this index of the request is NaN, or too large for the type.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Overflow(pub usize);

impl Encoding {
    pub const F32: Self = Self::Ggml(GgmlType::F32);

    pub fn is_quantized(self) -> bool {
        !matches!(self, Self::Ggml(kind) if !kind.is_quantized())
    }

    pub fn scheme(self) -> Option<Scheme> {
        if let Self::Scheme(scheme) = self { Some(scheme) } else { None }
    }

    /// The estimated nanoseconds to encode a value.
    pub fn cost(self) -> f32 {
        match self {
            Self::Ggml(kind) => kind.cost(),
            Self::Grid(_) => 3.0,
            Self::Scheme(_) => 6.0,
        }
    }

    /// The bytes that a row takes in a tile. The block must divide its width.
    pub fn row_bytes(self, width: usize) -> usize {
        match self {
            Self::Ggml(kind) => kind.bytes(width),
            Self::Grid(grid) => grid.row_bytes(width),
            Self::Scheme(scheme) => scheme.row_bytes(width),
        }
    }

    /// The bytes of a tensor in a file.
    pub fn bytes(self, shape: &Shape) -> usize {
        match self {
            Self::Ggml(_) => shape.rows() * self.row_bytes(shape.width()),
            Self::Grid(grid) => grid.packed_bytes(shape.rows(), shape.width()),
            Self::Scheme(scheme) => scheme.packed_bytes(shape),
        }
    }

    pub fn decode(self, bytes: &[u8], width: usize, values: &mut [f32]) {
        match self {
            Self::Ggml(kind) => kind.decode(bytes, values),
            Self::Grid(grid) => grid.decode(bytes, width, values),
            Self::Scheme(scheme) => scheme.decode(bytes, width, values),
        }
    }

    pub fn encode(self, request: Request<'_>, bytes: &mut [u8]) -> Result<(), Overflow> {
        match self {
            Self::Ggml(kind) => kind.encode(request, bytes),
            Self::Grid(grid) => grid.encode(request, bytes),
            Self::Scheme(scheme) => scheme.encode(request, None, bytes),
        }
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ggml(kind) => kind.fmt(f),
            Self::Grid(grid) => grid.fmt(f),
            Self::Scheme(scheme) => scheme.fmt(f),
        }
    }
}
