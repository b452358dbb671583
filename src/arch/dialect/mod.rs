//! How each loader of a folder names a model's tensors, and which of them it takes quantized.

mod mlx;
mod mlx_config;
mod mlx_families;
mod vllm;

use serde_json::{Map, Value};

pub(crate) use mlx::Mlx;
pub(crate) use vllm::Vllm;

use super::config::Config;
use super::{Architecture, recognise};
use crate::error::Result;
use crate::quant::Loader;
use crate::tensor::Shape;

/// Modules that only hold the text model.
const CONTAINERS: [&str; 6] =
    ["model", "language_model", "transformer", "backbone", "bert", "roberta"];

/// In these methods `gguf` is a tensor's name in GGUF, and `stored` its name in the checkpoint.
pub(crate) trait Dialect {
    /// Its name in the folder, or `None` if it is left out.
    fn name(&self, stored: &str) -> Option<String> {
        Some(stored.into())
    }

    fn shape(&self, _stored: &str, shape: &Shape) -> Shape {
        shape.clone()
    }

    /// Where the folder has GGUF's layout and not the checkpoint's, the names that share out each
    /// matrix's rows. `#` stands for an expert's number.
    fn own_names(&self, _gguf: &str, _stored: &str, _is_quantized: bool) -> Option<Vec<String>> {
        None
    }

    fn takes_drafts(&self) -> bool {
        true
    }

    /// Whether norms keep the 1 that GGUF adds to them.
    fn keeps_plus_one(&self) -> bool {
        false
    }

    /// Whether a tensor may have another float type than the model.
    fn takes_any_float(&self, _stored: &str) -> bool {
        true
    }

    /// What a matrix is, if it has to stay float.
    fn exemption(&self, _gguf: &str) -> Option<&'static str> {
        None
    }

    /// A name for the matrices that the runtime joins into one, and that so share a type.
    fn fused_set(&self, _gguf: &str) -> Option<String> {
        None
    }

    /// Whether the runtime's own converter gives it 8 bits in every preset.
    fn needs_8_bits(&self, _gguf: &str) -> bool {
        false
    }
}

/// A checkpoint's own.
pub(crate) struct Transformers;

impl Dialect for Transformers {}

/// Fails if the loader does not know the architecture of this config.json.
pub(crate) fn of(loader: Loader, stated: &Map<String, Value>) -> Result<Box<dyn Dialect>> {
    Ok(match loader {
        Loader::Transformers => Box::new(Transformers),
        Loader::Vllm => Box::new(Vllm::of(stated)?),
        Loader::Mlx => Box::new(Mlx::of(stated)?),
    })
}

fn recognised(stated: &Map<String, Value>) -> Result<(&'static Architecture, Config)> {
    let mut config = Config::new(stated.clone());
    Ok((recognise(&mut config)?, config))
}

/// The block, the stem and the ending of a GGUF name: `3`, `attn_q` and `weight`.
fn parts_of(gguf: &str) -> Option<(&str, &str, &str)> {
    let (block, rest) = gguf.strip_prefix("blk.")?.split_once('.')?;
    let (stem, ending) = rest.rsplit_once('.')?;
    Some((block, stem, ending))
}

/// A checkpoint's name, cut after its block's number and the dot.
fn split_at_block(name: &str) -> Option<(&str, &str)> {
    let words = name.split_inclusive('.');
    let number = words.clone().position(|it| it.trim_end_matches('.').parse::<usize>().is_ok())?;
    Some(name.split_at(words.take(number + 1).map(str::len).sum()))
}

/// The names that are published, where transformers can also save its modules' own.
fn as_published(architecture: &Architecture, name: &str) -> String {
    let mut sources = architecture.naming.sources.iter();
    match sources.any(|it| it.1 == "block_sparse_moe.gate") {
        true => name.replace(".mlp.", ".block_sparse_moe."),
        false => name.replace("_moe.router.weight", "_moe.router.layer.weight"),
    }
}
