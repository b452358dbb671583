//! A checkpoint's weights as transformers would load them: the right files, under the model's own
//! names, with quantized matrices unpacked and LoRA adapters merged in.

mod compressed;
mod fields;
mod fp4;
pub(super) mod fp8;
mod gptq;
mod inventory;
mod method;
mod modelopt;
mod plain;
mod quantization;
mod scaled;
mod schemes;
mod shards;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use indexmap::IndexMap;

pub(in crate::source) use shards::in_mistral_layout;

use crate::arch::config::Config;
use crate::error::{Result, fault};
use crate::model::Part;
use crate::source::weight_file::Stored;
use crate::source::{Folder, adapter, wrappers};

pub(super) struct Weights {
    /// Each is a plain read.
    pub parts: Vec<Part>,
    /// The `__metadata__` of the files' headers.
    pub metadata: BTreeMap<String, String>,
}

/// Reads only headers and the shapes of packed matrices. An adapter may change `vocab_size` and
/// `tie_word_embeddings` in the config.
pub(super) fn read(folder: &mut Folder, config: &mut Config) -> Result<Weights> {
    let files = shards::open(folder, config)?;
    let metadata = files.iter().flat_map(|file| file.header.metadata.clone()).collect();
    let stored = without_wrappers(files.iter().flat_map(|file| file.tensors()))?;
    let method = method::Method::stated(folder, config, &stored)?;
    let mut tensors = quantization::unpack(&stored, &method)?;
    adapter::merge_all(folder, config, &mut tensors)?;
    let parts = tensors.into_iter().map(|(name, node)| Part { name, node }).collect();
    Ok(Weights { parts, metadata })
}

fn without_wrappers(tensors: impl Iterator<Item = Stored>) -> Result<Vec<Stored>> {
    let mut by_name = IndexMap::new();
    for tensor in tensors {
        let stored_name = tensor.info.name.clone();
        adapter::refuse_in_checkpoint(&stored_name)?;
        if let Some(first) = by_name.insert(wrappers::unwrapped(&stored_name), tensor) {
            let fault = fault!("`{}` and `{stored_name}` name the same weight", first.info.name);
            return Err(fault.hint("save the model again with `save_pretrained`"));
        }
    }
    let rename = |(name, mut tensor): (String, Stored)| {
        tensor.info.name = name;
        tensor
    };
    Ok(by_name.into_iter().map(rename).collect())
}
