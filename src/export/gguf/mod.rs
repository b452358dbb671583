//! Writes GGUF, in one file or in parts.

mod loadable;
mod setting;
mod split;

use std::collections::BTreeMap;

pub(crate) use loadable::{check_chat, check_model_keys};
use setting::Setting;

use super::write::{listed, write_rows};
use super::{Export, Exporter};
use crate::error::{Fault, Result, fault, some_of};
use crate::flow::{Content, Destination, Output, Provenance, Size};
use crate::format::gguf::{Header, KnownKey, Metadata, Value};
use crate::format::parse_size;
use crate::model::{Model, Tensor, rotation};
use crate::quant::{Encoding, GgmlType};

/// For llama.cpp and the programs built on it.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
pub(super) struct Gguf {
    /// The largest size of one file, such as "4GB". A larger model is written in parts. For a folder
    /// it is 5GB by default.
    split: Option<String>,
    /// GGUF keys to set. A key keeps the type that the model has it in, or that llama.cpp reads it as.
    #[serde(default)]
    metadata: BTreeMap<String, Setting>,
}

impl Exporter for Gguf {
    fn check(&self, faults: &mut Vec<Fault>) {
        faults.extend(self.size_limit().err());
        let is_reserved = |key: &&String| {
            key.is_empty()
                || key.starts_with("split.")
                || key.starts_with("pipe.")
                || rotation::is_key(key)
        };
        for key in self.metadata.keys().filter(is_reserved) {
            let hint = "pipe writes the `split.*`, `pipe.*` and `prism.hadamard.*` keys itself";
            faults.push(fault!("the key `{key}` cannot be set").at(pointer(key)).hint(hint));
        }
    }

    fn reads(&self) -> Vec<(String, &str)> {
        let files = self.metadata.iter().filter_map(|(key, setting)| Some((key, setting.file()?)));
        files.map(|(key, path)| (pointer(key) + "/file", path)).collect()
    }

    fn check_online_rotation(&self) -> Result<()> {
        Ok(())
    }

    fn export(&self, model: &Model, export: &mut Export<'_>) -> Result<()> {
        let whole = lay_out(self.metadata(model, export), &model.tensors)?;
        export.metadata = whole.metadata.clone();
        match self.size_limit()? {
            Some(limit) if whole.file_bytes() > limit => {
                export_parts(&whole.metadata, &model.tensors, limit, export)?;
            }
            _ => {
                let path = export.path.to_owned();
                export.outputs.push(output(path, whole, &model.tensors, export.provenance));
            }
        }
        Ok(())
    }
}

impl Gguf {
    fn size_limit(&self) -> Result<Option<usize>> {
        self.split.as_deref().map(parse_size).transpose().map_err(|fault| fault.at("/split"))
    }

    /// The model's keys, then the recipe's, then the provenance.
    fn metadata(&self, model: &Model, export: &mut Export<'_>) -> Metadata {
        let mut metadata = model.metadata.clone();
        metadata.retain(|key, _| !key.starts_with("split.") && key != Provenance::KEY);
        let restated = rotation::restate_for_gguf(model, &mut metadata);
        export.faults.extend(restated.err().map(|fault| fault.at("/format")));
        for (key, setting) in &self.metadata {
            let read = export.files.get(&(pointer(key) + "/file")).map(|file| Setting::read(file));
            let value_of = |setting: &Setting| self.value_of(key, setting, model, export.bare);
            match read.map_or_else(|| value_of(setting), |read| value_of(&read?)) {
                Ok(value) => drop(metadata.insert(key.clone(), value)),
                Err(fault) => export.faults.push(about_key(fault, key)),
            }
        }
        let renamed = crate::tokenizer::keep_stripping(model, &mut metadata);
        export.warnings.extend(renamed.map(|warning| about_key(warning, "general.name")));
        if !export.bare {
            export
                .faults
                .extend(check_model_keys(model, &metadata).err().map(|it| it.at("/format")));
            match check_chat(&Model { metadata: metadata.clone(), ..model.clone() }) {
                Ok(warning) => export.warnings.extend(warning),
                Err(fault) => export.faults.push(fault.at("/metadata")),
            }
        }
        let unsettled = model.unsettled.iter().filter(|(key, _)| !self.metadata.contains_key(key));
        export.faults.extend(unsettled.map(|(_, fault)| fault.clone()));
        export.faults.extend(model.refusals());
        metadata.insert(Provenance::KEY.into(), Value::String(export.provenance.text()));
        metadata
    }

    fn value_of(&self, key: &str, setting: &Setting, model: &Model, bare: bool) -> Result<Value> {
        let architecture = match self.metadata.get(loadable::ARCHITECTURE) {
            Some(Setting::String(name)) => Some(name.as_str()),
            _ => model.architecture_name(),
        };
        let known = KnownKey::new(key, architecture);
        let value = match model.metadata.get(key) {
            Some(own) => setting.value(Some(own), "the model has it")?,
            None => setting.value(known.typed_value().as_ref(), "llama.cpp reads it")?,
        };
        if !bare {
            loadable::check_setting(model, key, &known, &value)?;
        }
        Ok(value)
    }
}

fn pointer(key: &str) -> String {
    format!("/metadata/{}", key.replace('~', "~0").replace('/', "~1"))
}

fn about_key(fault: Fault, key: &str) -> Fault {
    fault.about(format_args!("key `{key}`")).at(pointer(key))
}

fn export_parts(
    metadata: &Metadata,
    tensors: &[Tensor],
    limit: usize,
    export: &mut Export<'_>,
) -> Result<()> {
    let parts = split::parts(metadata, tensors, limit)?;
    let stem = export.path.strip_suffix(".gguf").unwrap_or(export.path);
    let mut oversized = Vec::new();
    for (index, part) in parts.iter().enumerate() {
        let path = format!("{stem}-{:05}-of-{:05}.gguf", index + 1, parts.len());
        let metadata = split::part_metadata(metadata, index, parts.len(), tensors.len());
        let tensors = &tensors[part.clone()];
        let header = lay_out(metadata, tensors)?;
        if header.file_bytes() > limit {
            oversized.push(path.clone());
        }
        export.outputs.push(output(path, header, tensors, export.provenance));
    }
    if !oversized.is_empty() {
        let names = some_of(&oversized);
        let warning = fault!("larger than `split`, as a tensor or header cannot be cut: {names}");
        export.warnings.push(warning.at("/split"));
    }
    Ok(())
}

fn ggml_type(tensor: &Tensor) -> Result<GgmlType> {
    let encoding = tensor.node.encoding();
    GgmlType::ALL.iter().copied().find(|&kind| encoding == Encoding::Ggml(kind)).ok_or_else(|| {
        fault!("tensor `{}` is {encoding}, which GGUF cannot hold", tensor.name)
            .hint("quantize it to a ggml type, such as Q8_0 or F16")
    })
}

fn lay_out(metadata: Metadata, tensors: &[Tensor]) -> Result<Header> {
    let entry =
        |tensor: &Tensor| Ok((tensor.name.clone(), tensor.shape().clone(), ggml_type(tensor)?));
    Header::lay_out(metadata, tensors.iter().map(entry).collect::<Result<Vec<_>>>()?)
}

fn output(path: String, header: Header, tensors: &[Tensor], provenance: &Provenance) -> Output {
    let destination = Destination::default();
    let placed = || tensors.iter().zip(header.tensors.iter().map(|info| info.offset as u64));
    let jobs = placed().map(|(tensor, at)| write_rows(tensor, &tensor.node, &destination, at));
    let jobs = jobs.collect();
    let content = Content::Model {
        size: Size::Exact(header.file_bytes() as u64),
        tensors: placed().map(|(tensor, at)| listed(tensor, Some(at))).collect(),
    };
    let provenance = provenance.clone();
    let finish = Box::new(move |destination: &Destination| {
        let mut header = header.clone();
        if let Some(value) = header.metadata.get_mut(Provenance::KEY) {
            *value = Value::String(provenance.text());
        }
        destination.write_at(0, &header.to_bytes())
    });
    Output { path: Some(path), content, destination, jobs, finish }
}
