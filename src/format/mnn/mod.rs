//! MNN models: one FlatBuffer, perhaps a weight file beside it, and IDST buffers in either.

mod bits;
mod convolution;
mod idst;
mod net;
mod rewrite;
mod schema;
mod sparse;
mod stored;
#[cfg(test)]
mod tests;
mod tree;
mod writer;

pub(crate) use bits::{Piece, pack};
pub(crate) use convolution::{Convolution, Weights};
pub(crate) use idst::Buffer;
pub(crate) use net::{Constant, Net};
pub(crate) use rewrite::{Form, Layout};
pub(crate) use sparse::{Census, Tally};
pub(crate) use stored::StoredGrid;
pub(crate) use writer::{Data, Image};
