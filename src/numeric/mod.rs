//! Arithmetic that gives the same bits on every machine.

pub(crate) mod simd;
