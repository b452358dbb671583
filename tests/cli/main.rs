//! End-to-end tests: each runs the binary in a temporary folder. One file per behaviour.

mod quantize;
#[allow(dead_code, unused_imports)]
mod support;
