//! Output formats. Each is an [`Exporter`] in a file of its own, and a line in [`FORMATS`].
//!
//! An exporter takes the model's tensors as they are, under GGUF's names, or through [`checkpoint`]
//! under the names and in the layout of the Hugging Face folder. It reads a quantized tile as
//! [`Codes`](crate::quant::Codes), and may add any number of files.

mod checkpoint;
pub(crate) mod config;
pub(crate) mod folder;
pub(crate) mod gguf;
mod idst;
pub(crate) mod mnn;
mod packing;
mod safetensors;
mod scatter;
mod write;

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub(crate) use write::small_file;

use crate::error::{Fault, Result};
use crate::flow::{Output, Provenance};
use crate::format::InputFile;
use crate::format::gguf::Metadata;
use crate::model::Model;
use crate::quant::Loader;

pub(crate) const FORMATS: &[Format] = &[
    Format::of::<gguf::Gguf>("gguf"),
    Format::of::<safetensors::Safetensors>("safetensors"),
    Format::of::<folder::CompressedTensors>("compressed-tensors"),
    Format::of::<folder::Mlx>("mlx"),
    Format::of::<mnn::Mnn>("mnn"),
    Format::of::<idst::Idst>("idst"),
];

/// The keys of `encode` that belong to one format, parsed. The type's doc comment describes the
/// format in the schema.
pub(crate) trait Exporter: std::fmt::Debug + Send + Sync {
    /// Finds the faults that need no model.
    fn check(&self, _faults: &mut Vec<Fault>) {}

    /// The files that its keys name, each as the key's JSON pointer and its path.
    fn reads(&self) -> Vec<(String, &str)> {
        Vec::new()
    }

    /// What loads it, if `path` is a folder.
    fn loader(&self, _path: &str, _bare: bool) -> Option<Loader> {
        None
    }

    /// Fails if the format has no way to record an online Hadamard rotation.
    fn check_online_rotation(&self) -> Result<()>;

    /// Lays out the files, and builds the jobs that fill them. It reads no weights.
    fn export(&self, model: &Model, export: &mut Export<'_>) -> Result<()>;
}

/// What the stage tells an exporter, and where the exporter leaves its results.
pub(crate) struct Export<'a> {
    /// Relative to `--out`.
    pub path: &'a str,
    /// Whether the recipe accepts tensors that no runtime loads as they are.
    pub bare: bool,
    /// The stages that made the model.
    pub provenance: &'a Provenance,
    /// The files of [`Exporter::reads`], by key.
    pub files: BTreeMap<String, Arc<InputFile>>,
    pub outputs: &'a mut Vec<Output>,
    /// The keys of a GGUF, as they are written.
    pub metadata: Metadata,
    /// Faults that do not stop the exporter from looking for more.
    pub faults: &'a mut Vec<Fault>,
    pub warnings: &'a mut Vec<Fault>,
}

/// Adds a hint: how to fix the fault, and that `bare = true` accepts it.
fn unless_bare(fault: Fault, mend: &str) -> Fault {
    fault.hint(format!("{mend}. Or, to write the tensors all the same, say `bare = true`"))
}

type KeyError = serde_path_to_error::Error<serde_json::Error>;

#[derive(Debug)]
pub(crate) struct Format {
    /// The value of `format` in a recipe.
    pub name: &'static str,
    pub schema: fn(&mut SchemaGenerator) -> Schema,
    /// Ignores the keys that are not this format's.
    pub parse: fn(&Value) -> Result<Box<dyn Exporter>, KeyError>,
}

impl Format {
    const fn of<T: Exporter + DeserializeOwned + JsonSchema + 'static>(name: &'static str) -> Self {
        Self {
            name,
            schema: T::json_schema,
            parse: |keys| Ok(Box::new(serde_path_to_error::deserialize::<_, T>(keys)?)),
        }
    }

    /// The schemas of its own keys, by name.
    pub fn keys(&self, generator: &mut SchemaGenerator) -> Map<String, Value> {
        let schema = (self.schema)(generator);
        schema.get("properties").and_then(Value::as_object).cloned().unwrap_or_default()
    }
}
