//! A safetensors file on its own: names, shapes and rows as they are, and no model keys.

use std::sync::Arc;

use super::shards::Stored;
use super::{CONFIG, fp8, header_keys};
use crate::error::{Result, fault};
use crate::format::InputFile;
use crate::format::safetensors::Header;
use crate::model::{Model, Tensor};
use crate::source::Folder;

pub(in crate::source) fn open(
    folder: &mut Folder,
    name: &str,
    file: Arc<InputFile>,
) -> Result<Model> {
    let header = Header::read(&file)?;
    let stored = header.tensors.into_iter().map(|info| Stored { file: file.clone(), info });
    let parts = fp8::apply_scales(stored.collect(), None)?;
    let tensors = parts.into_iter().map(|part| Tensor::new(part.name, part.node)).collect();
    let mut model = Model { tensors, ..Model::default() };
    header_keys::restore(&header.metadata, &mut model);
    if folder.has(CONFIG) {
        let warning = fault!("{name} is read on its own, without the {CONFIG} beside it");
        folder.warnings.push(warning.hint("for a GGUF that llama.cpp can run, name the folder"));
    }
    Ok(model)
}
