//! Turns a TOML recipe into quantized models.
#![allow(dead_code, unused_imports)]

mod error;
mod flow;
mod format;
mod model;
mod numeric;
mod quant;
mod recipe;
mod stage;
mod tensor;
