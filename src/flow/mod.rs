//! Deferred work on rows of tensors: what stages build, and the executor runs.
//!
//! A [`Node`] says how to compute any rows of a tensor. A [`Job`] consumes all rows of its nodes,
//! tile by tile. A [`Fact`] is a small result that a job leaves for the nodes of a later pass. An
//! [`Output`] is a file and the jobs that fill it. A [`Task`] is a job that takes a whole model.
//! Only what an output needs is ever computed.

mod cache;
mod destination;
mod fact;
mod finite;
mod job;
mod node;
mod open_files;
mod output;
mod provenance;
mod task;
mod tile;

pub(crate) use cache::Cache;
pub(crate) use destination::Destination;
pub(crate) use fact::{Fact, Fold};
pub(crate) use finite::{finite, position};
pub(crate) use job::{Job, Sink};
pub(crate) use node::{Map, Node, Read, Tiles};
pub(crate) use open_files::OpenFiles;
#[cfg(feature = "hf")]
pub(crate) use open_files::read_exact_at;
pub(crate) use output::{Content, Listed, Output, Size};
pub(crate) use provenance::{Given, Provenance, Step};
pub(crate) use task::{
    Carry, Division, FloatFile, MOST_AT_ONCE, Measurement, Memory, Task, TaskContext, TaskSpec,
    even_parts, gathered, in_groups,
};
pub(crate) use tile::Tile;

pub(crate) use crate::format::Extent;
pub(crate) use crate::numeric::least_common_multiple;

/// Every tile starts at a multiple of this many rows, and folds merge groups of this many.
pub(crate) const GROUP_ROWS: usize = crate::numeric::simd::LANES;
