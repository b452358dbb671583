//! A safetensors file on its own: names, shapes and rows as they are, and no model keys.

use super::weights::fp8;
use super::{CONFIG, header_keys};
use crate::error::{Result, fault};
use crate::model::{Model, Tensor};
use crate::source::Folder;

pub(in crate::source) fn open(folder: &mut Folder, name: &str) -> Result<Model> {
    let file = folder.weight_file(name)?;
    let nodes = fp8::dequantize(&Vec::from_iter(file.tensors()), None)?;
    let tensors = nodes.into_iter().map(|(name, node)| Tensor::new(name, node)).collect();
    let mut model = Model { tensors, ..Model::default() };
    header_keys::restore(&file.header.metadata, &mut model);
    if folder.has(CONFIG) {
        let warning = fault!("{name} is read on its own, without the {CONFIG} beside it");
        folder.warnings.push(warning.hint("for a GGUF that llama.cpp can run, name the folder"));
    }
    Ok(model)
}
