//! `encode`: hands the model to the exporter of its `format`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use super::{Binder, Edge, Kind, Stage, unparsed};
use crate::error::{Fault, Result, fault};
use crate::export::{Export, Exporter, FORMATS, Format, folder, small_file};
use crate::format::gguf::Metadata;
use crate::model::Model;
use crate::quant::Loader;
use crate::report::{ModelFile, card};

/// Its keys depend on [`FORMATS`], so its schema and its parser are not derived.
pub(super) const KIND: Kind = Kind { name: "encode", takes_input: true, schema, parse };

/// For each key that is not common to all formats, the formats that take it.
static OWNERS: LazyLock<BTreeMap<String, Vec<&str>>> = LazyLock::new(|| {
    let mut owners = BTreeMap::<_, Vec<_>>::new();
    for format in FORMATS {
        for (key, _) in format.keys(&mut SchemaGenerator::default()) {
            owners.entry(key).or_default().push(format.name);
        }
    }
    owners
});

/// Writes the model.
#[derive(Debug, serde::Deserialize, JsonSchema)]
struct CommonKeys {
    #[schemars(schema_with = "format_names")]
    format: String,
    /// The file or folder to write, relative to `--out`.
    path: String,
    #[serde(default)]
    runtime: Runtime,
    /// Write the tensors although no runtime will load them as they are, such as a GGUF with no
    /// model keys.
    #[serde(default)]
    bare: bool,
}

/// What may be asked of the program that runs the file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Runtime {
    /// Nothing special.
    #[default]
    Any,
    /// It applies the Hadamard transforms that the file records.
    Hadamard,
}

#[derive(Debug)]
struct Encode {
    keys: CommonKeys,
    exporter: Box<dyn Exporter>,
    /// The file, or the one that stands for a folder when paths are compared.
    written: String,
    /// A fault for each key that belongs to other formats.
    misplaced: Vec<Fault>,
}

fn format_names(generator: &mut SchemaGenerator) -> Schema {
    let choice = |format: &Format| {
        let description = (format.schema)(generator).remove("description");
        json!({ "type": "string", "const": format.name, "description": description })
    };
    let choices: Vec<_> = FORMATS.iter().map(choice).collect();
    json_schema!({ "description": "The kind of file.", "oneOf": choices })
}

/// The common keys, and those of every format.
fn schema(generator: &mut SchemaGenerator) -> Schema {
    let mut schema = CommonKeys::json_schema(generator).to_value();
    for (key, value) in FORMATS.iter().flat_map(|format| format.keys(generator)) {
        // The first format with a key describes it for all.
        if schema["properties"].get(&key).is_none() {
            schema["properties"][key] = value;
        }
    }
    schema["additionalProperties"] = false.into();
    schema.try_into().expect("it is an object")
}

fn parse(table: Value) -> Result<Box<dyn Stage>> {
    let keys: CommonKeys = serde_path_to_error::deserialize(&table).map_err(unparsed)?;
    let format = FORMATS.iter().find(|format| format.name == keys.format);
    let format = format.expect("the schema admits no other format");
    // An empty table asks for nothing.
    let given = table.as_object().into_iter().flatten().filter(|(_, value)| **value != json!({}));
    let misplaced = given.filter_map(|(key, _)| misplaced(key, format)).collect();
    let exporter = (format.parse)(&table).map_err(unparsed)?;
    let written = match exporter.loader(&keys.path, keys.bare) {
        Some(_) if !keys.path.is_empty() => folder::inside(&keys.path, folder::CONFIG),
        _ => keys.path.clone(),
    };
    Ok(Box::new(Encode { keys, exporter, written, misplaced }))
}

fn misplaced(key: &str, format: &Format) -> Option<Fault> {
    let owners = OWNERS.get(key).filter(|owners| !owners.contains(&format.name))?;
    let owners = match owners.split_last()? {
        (only, []) => format!("`format = \"{only}\"`"),
        (last, others) => format!("the formats `{}` and `{last}`", others.join("`, `")),
    };
    Some(fault!("`{key}` applies only to {owners}").at(format!("/{key}")).hint("remove it"))
}

impl Stage for Encode {
    fn check(&self, input: Edge, faults: &mut Vec<Fault>) -> Edge {
        if input.rotated_online {
            faults.extend(self.allow_online_rotation().err());
        }
        faults.extend(self.misplaced.iter().cloned());
        self.exporter.check(faults);
        input
    }

    fn bind(&self, input: &Model, binder: &mut Binder<'_>) -> Result<Model> {
        if input.is_rotated_online() {
            binder.faults.extend(self.allow_online_rotation().err());
        }
        let open = |(key, path): (String, _)| Ok((key.clone(), binder.open(&key, path)?));
        let mut export = Export {
            files: self.reads().into_iter().map(open).collect::<Result<_>>()?,
            metadata: Metadata::new(),
            path: &self.keys.path,
            bare: self.keys.bare,
            provenance: &binder.ancestors,
            outputs: &mut binder.outputs,
            faults: &mut binder.faults,
            warnings: &mut binder.warnings,
        };
        self.exporter.export(input, &mut export).map_err(|fault| fault.at("/format"))?;
        let metadata = export.metadata;
        binder.is_reusable = !metadata.is_empty();
        let file = ModelFile::of(&binder.outputs, binder.ancestors.weights_key(), metadata);
        if let Some(mut file) = file.map(|it| ModelFile { is_mixed: binder.is_mixed, ..it }) {
            if let Some(loader) = self.loader() {
                file =
                    file.into_folder(folder::inside(&self.keys.path, ""), loader, &binder.outputs);
                let card = card::of_folder(input, &file);
                file.bytes += card.len() as u64;
                binder
                    .outputs
                    .push(small_file(folder::inside(&self.keys.path, card::NAME), card.into()));
                let copied = input.papers.companions.iter();
                let copied = copied
                    .filter_map(|(name, it)| Some(format!("{name} {}", it.as_ref().ok()?.stamp.0)));
                binder
                    .depends_on(copied.chain(input.papers.repository.clone()).collect::<String>());
            }
            binder.catalogue.contents().files.insert(file.path.clone(), file);
        }
        Ok(input.clone())
    }

    fn reads(&self) -> Vec<(String, &str)> {
        self.exporter.reads()
    }

    fn changes_weights(&self) -> bool {
        false
    }

    fn writes(&self) -> Vec<(&'static str, &str)> {
        vec![("/path", &self.written)]
    }

    fn loader(&self) -> Option<Loader> {
        self.exporter.loader(&self.keys.path, self.keys.bare)
    }
}

impl Encode {
    fn allow_online_rotation(&self) -> Result<()> {
        self.exporter.check_online_rotation().map_err(|fault| fault.at("/format"))?;
        if self.keys.runtime == Runtime::Hadamard {
            return Ok(());
        }
        let fault = fault!(
            "the model has an online Hadamard rotation: a runtime that does not apply it, such as \
             transformers or an older llama.cpp, loads the file and prints nonsense"
        );
        let hint = "say `runtime = \"hadamard\"` if yours applies it, or use a fused rotation, \
                    which runs anywhere";
        Err(fault.at("/runtime").hint(hint))
    }
}
