//! Arithmetic that gives the same bits on every machine.

pub(crate) mod cholesky;
pub(crate) mod functions;
pub(crate) mod hadamard;
mod lanes;
pub(crate) mod matrix;
pub(crate) mod random;
pub(crate) mod simd;
pub(crate) mod vectors;

pub(crate) fn least_common_multiple(a: usize, b: usize) -> usize {
    let (mut divisor, mut rest) = (a, b);
    while rest != 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    a / divisor * b
}
