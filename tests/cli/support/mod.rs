//! What every end-to-end test needs. It shares no code with the product, so it can check it.

pub mod adapter;
mod checkpoint;
mod gguf;
#[cfg(feature = "hf")]
pub mod hub;
mod llama;
mod mnn;
pub mod pieces;
mod project;
mod random;
pub mod simd;

pub use checkpoint::{Checkpoint, Stored, Weights, conversion, from_safetensors, to_safetensors};
pub use gguf::{Gguf, Tensor, Value, kind};
pub use llama::{Llama, imatrix_for};
pub use mnn::Mnn;
pub use project::{Outcome, Project, chain};
pub use random::Random;

/// √(Σ(found − exact)² / Σexact²).
pub fn relative_error(exact: &[f32], found: &[f32]) -> f64 {
    assert_eq!(exact.len(), found.len());
    let error: f64 = exact.iter().zip(found).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    (error / exact.iter().map(|&a| f64::from(a).powi(2)).sum::<f64>()).sqrt()
}
