//! `encode`: writes a model. Each format is one file here, whose `bind` lays out the output and
//! pushes it to the binder; `write` has what they share.

mod gguf;
mod idst;
mod mnn;
mod packing;
mod safetensors;
mod setting;
mod split;
mod write;

use std::collections::BTreeMap;

use packing::Sparse;
use setting::Setting;

use super::{Binder, Edge, Stage};
use crate::error::{Fault, Result, fault};
use crate::model::Model;

/// Writes the model.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Encode {
    format: Format,
    /// The file to write, relative to `--out`.
    path: String,
    /// The largest size of one GGUF file, such as "4GB". A larger model is written in parts.
    split: Option<String>,
    /// GGUF keys to set. A key that the model already has keeps its type.
    #[serde(default)]
    metadata: BTreeMap<String, Setting>,
    #[serde(default)]
    runtime: Runtime,
    /// When `mnn` and `idst` store only the weights that are not zero. The default is `"never"`.
    sparse: Option<Sparse>,
}

/// The kind of file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Format {
    Gguf,
    /// With the names and the row order of the source. Quantized tensors become F32.
    Safetensors,
    /// An MNN model, for a source that is one.
    Mnn,
    /// MNN's weight buffers with no graph, in a safetensors file.
    Idst,
}

/// What may be asked of the program that runs the file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Runtime {
    /// Nothing special.
    #[default]
    Any,
    /// It applies the Hadamard transforms that the file records.
    Hadamard,
}

impl Stage for Encode {
    fn check(&self, input: Edge, faults: &mut Vec<Fault>) -> Edge {
        if input.rotated_online {
            faults.extend(self.allow_online_rotation().err());
        }
        if self.sparse.is_some() && !self.is_for_mnn() {
            let fault = fault!("`sparse` applies only to the formats `mnn` and `idst`");
            faults.push(fault.at("/sparse").hint("remove it"));
        }
        if self.format == Format::Gguf {
            gguf::check(self, faults);
        } else {
            self.refuse_gguf_keys(faults);
        }
        input
    }

    fn bind(&self, input: &Model, binder: &mut Binder<'_>) -> Result<Model> {
        if input.is_rotated_online() {
            binder.faults.extend(self.allow_online_rotation().err());
        }
        match self.format {
            Format::Gguf => gguf::bind(self, input, binder)?,
            Format::Mnn => mnn::bind(self, input, binder).map_err(|fault| fault.at("/format"))?,
            Format::Idst => idst::bind(self, input, binder).map_err(|fault| fault.at("/format"))?,
            Format::Safetensors => safetensors::bind(self, input, binder)?,
        }
        Ok(input.clone())
    }

    fn writes(&self) -> Vec<(&'static str, &str)> {
        vec![("/path", &self.path)]
    }
}

impl Encode {
    fn is_for_mnn(&self) -> bool {
        match self.format {
            Format::Mnn | Format::Idst => true,
            Format::Gguf | Format::Safetensors => false,
        }
    }

    fn allow_online_rotation(&self) -> Result<()> {
        if self.is_for_mnn() {
            let fault =
                fault!("the model has an online Hadamard rotation, which MNN cannot record");
            return Err(fault.at("/format").hint("use a fused rotation, which runs anywhere"));
        }
        if self.runtime == Runtime::Hadamard {
            return Ok(());
        }
        let fault = fault!(
            "the model has an online Hadamard rotation: a runtime that does not apply it, such as \
             llama.cpp build 9222, loads the file and prints nonsense"
        );
        let hint = "say `runtime = \"hadamard\"` if yours applies it, or use a fused rotation, \
                    which runs anywhere";
        Err(fault.at("/runtime").hint(hint))
    }

    fn refuse_gguf_keys(&self, faults: &mut Vec<Fault>) {
        let keys = [("split", self.split.is_some()), ("metadata", !self.metadata.is_empty())];
        for (key, _) in keys.into_iter().filter(|(_, given)| *given) {
            let fault = fault!("`{key}` applies only to `format = \"gguf\"`");
            faults.push(fault.at(format!("/{key}")).hint("remove it"));
        }
    }
}
