//! Turns a TOML recipe into quantized GGUF and MNN models: the library behind the `pipe` command.
//!
//! A [`Recipe`] is checked without opening a model. Its [`Plan`] has read the headers, and knows
//! each output's size. Running that gives a [`Summary`], and a lock that a [`Verification`] checks.
//!
//! ```no_run
//! use quantpipe::{Options, Recipe, Verification};
//!
//! let plan = Recipe::read("release.toml")?.plan(&Options::new("dist"))?;
//! for file in plan.run(&())?.files() {
//!     println!("{}", file.display());
//! }
//! Verification::new("dist/release.lock").run(&())?;
//! # Ok::<(), quantpipe::Error>(())
//! ```

mod allocate;
mod api;
mod arch;
mod autograd;
mod calibrate;
mod error;
mod exec;
mod export;
mod flow;
mod format;
mod measure;
mod model;
mod nn;
mod numeric;
mod plan;
mod quant;
mod recipe;
mod release;
mod report;
mod runner;
mod source;
mod stage;
mod tensor;
mod tokenizer;
mod transform;

pub use api::*;
