//! Arithmetic that gives the same bits on every machine.

pub(crate) mod hadamard;
pub(crate) mod random;
pub(crate) mod simd;
