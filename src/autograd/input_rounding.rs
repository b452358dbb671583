//! What a runtime does to the input of a quantized matrix.

use crate::numeric::functions::{ROUNDER, peak};
use crate::numeric::simd::dispatch;
use crate::quant::{Encoding, LARGEST_E4M3, Numbers, e4m3, nearest_e4m3};

/// Each has the length of the blocks that share a scale.
#[derive(Clone, Copy)]
pub(crate) enum InputRounding {
    /// llama.cpp's, on a CPU.
    Int8(usize),
    /// That of compressed-tensors' FP8 schemes.
    Fp8(usize),
}

impl InputRounding {
    /// The variance of E4M3's error, over the value's square.
    pub const FP8_NOISE: f64 = 7e-4;

    pub fn of(encoding: Encoding, width: usize) -> Option<Self> {
        match encoding {
            Encoding::Ggml(kind) if kind.block() == 256 => Some(Self::Int8(256)),
            Encoding::Ggml(kind) if kind.is_quantized() => Some(Self::Int8(32)),
            Encoding::Scheme(it) if matches!(it.numbers, Numbers::Fp8 | Numbers::Fp8Block) => {
                Some(Self::Fp8(it.group_in(width)))
            }
            _ => None,
        }
    }

    /// Rounds each block, with its largest magnitude at the top level.
    pub(super) fn apply(self, values: &[f32]) -> Vec<f32> {
        match self {
            Self::Int8(block) => rounded(values, block, 127.0, |it| it + ROUNDER - ROUNDER),
            Self::Fp8(block) => rounded(values, block, LARGEST_E4M3, |it| e4m3(nearest_e4m3(it))),
        }
    }
}

fn rounded(values: &[f32], block: usize, top: f32, nearest: impl Fn(f32) -> f32) -> Vec<f32> {
    let mut values = values.to_vec();
    dispatch!(simd => for block in values.chunks_mut(block) {
        let step = peak(simd, block) / top;
        if step.is_normal() {
            let inverse = 1.0 / step;
            for value in block {
                *value = nearest(*value * inverse) * step;
            }
        }
    });
    values
}
