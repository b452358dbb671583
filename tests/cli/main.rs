//! End-to-end tests: each runs the binary in a temporary folder. One file per behaviour.

mod importance;
mod inspect;
mod mnn;
mod quantize;
mod stats;
#[allow(dead_code, unused_imports)]
mod support;

mod gguf_output;
mod locks;
mod publishing;
mod resuming;
mod running;
mod transforms;
