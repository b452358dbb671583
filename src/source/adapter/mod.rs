//! LoRA adapters as peft saves them, merged into a checkpoint's tensors as their rows are read.

mod base;
mod config;
mod lora;
mod merge;
mod update;

use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::{Address, Folder};
use crate::arch::config::Config;
use crate::error::{Fault, Result, fault};
use crate::flow::Node;
use config::LoraConfig;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const PICKLE: &str = "adapter_model.bin";

const VOCABULARIES: [&str; 7] = [
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "sentencepiece.bpe.model",
    "tekken.json",
    "tiktoken.model",
];
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const CHAT_TEMPLATES: [&str; 3] =
    ["chat_template.jinja", "chat_template.json", "additional_chat_templates"];

/// Whether the adapter's folder overrides the base's for this file. A fine-tune that adds tokens or
/// a chat template saves its tokenizer with the adapter. Files that belong together are all taken
/// from one folder, so that the base's template cannot win over the adapter's.
pub(super) fn overrides(adapter: &Folder, name: &str) -> bool {
    let has_any = |names: &[&str]| names.iter().any(|name| adapter.has(name));
    match name.split('/').next().unwrap_or_default() {
        name if VOCABULARIES.contains(&name) || name == "merges.txt" => has_any(&VOCABULARIES),
        name if CHAT_TEMPLATES.contains(&name) => has_any(&[TOKENIZER_CONFIG, CHAT_TEMPLATES[0]]),
        TOKENIZER_CONFIG | "special_tokens_map.json" | "added_tokens.json" => {
            has_any(&[TOKENIZER_CONFIG, name])
        }
        "generation_config.json" => adapter.has(name),
        _ => false,
    }
}

/// Checks that what a recipe names as an adapter is a folder that holds one.
pub(super) fn folder(folder: Folder, file: Option<String>) -> Result<Folder> {
    let fault = match file {
        None if folder.has(CONFIG) => return Ok(folder),
        None => fault!("{} has no {CONFIG}, so it is not an adapter", folder.title),
        Some(name) => fault!("{} is not a folder", Path::new(&folder.title).join(name).display()),
    };
    Err(fault.hint(format!("name the folder that holds {CONFIG} and {WEIGHTS}")))
}

/// The model that an adapter's config names, as a `source`.
pub(super) fn base_of(folder: &mut Folder) -> Option<String> {
    let stated: serde_json::Value = folder.json_if_present(CONFIG).ok()??;
    let base = stated["base_model_name_or_path"].as_str().filter(|base| !base.is_empty())?;
    let revision = stated["revision"].as_str().map(|it| format!("@{}", it.replace('/', "%2F")));
    Some(match Address::is_repository(base) && !Path::new(base).is_dir() {
        true => format!("hf:{base}{}", revision.unwrap_or_default()),
        false => base.into(),
    })
}

/// The error for a folder that holds an adapter and no checkpoint.
pub(super) fn without_base(folder: &mut Folder) -> Option<Fault> {
    folder.has(CONFIG).then_some(())?;
    let fault = fault!("{} holds an adapter, but not the model that it adapts", folder.title);
    let hint = match base_of(folder) {
        Some(base) => format!("for the model that it was trained on, say `source = {base:?}`"),
        None => "name its base model as the `source`".into(),
    };
    Some(fault.hint(format!("{hint}, and name this folder as the `adapter` of the `load` stage")))
}

/// Refuses a tensor of an adapter that was saved inside the checkpoint, as a `PeftModel`'s state
/// dict has it. The file says neither its `lora_alpha` nor whether it is already merged.
pub(super) fn refuse_in_checkpoint(name: &str) -> Result<()> {
    let is_of_peft = |word: &str| {
        ["lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B"].contains(&word)
            || ["lora_magnitude_vector", "modules_to_save", "token_adapter"].contains(&word)
    };
    if !name.split('.').any(is_of_peft) {
        return Ok(());
    }
    Err(fault!("the checkpoint holds an unmerged LoRA adapter, with tensors such as `{name}`").hint(
        "save the result of peft's `merge_and_unload()`, or save the adapter by itself and name \
         it as the `adapter` of the `load` stage",
    ))
}

/// Merges the adapter in the checkpoint's own folder, as transformers does, then the named ones.
pub(super) fn merge_all(
    folder: &mut Folder,
    config: &mut Config,
    tensors: &mut IndexMap<String, Node>,
) -> Result<()> {
    if folder.has(CONFIG) {
        let own = real_path(folder)?;
        let named = folder.adapters.iter_mut().map(real_path).collect::<Result<Vec<_>>>()?;
        if !named.contains(&own) {
            merge_one(folder, config, tensors)?;
        }
    }
    folder.adapters.iter_mut().try_for_each(|adapter| merge_one(adapter, config, tensors))
}

/// A path that is equal for all names of one adapter's folder.
fn real_path(folder: &mut Folder) -> Result<PathBuf> {
    let config = folder.open(CONFIG).map_err(|fault| fault.at(&folder.key))?;
    let parent = config.path().with_file_name(".");
    parent.canonicalize().map_err(|cause| Fault::io("read", &parent, cause))
}

fn merge_one(
    folder: &mut Folder,
    config: &mut Config,
    tensors: &mut IndexMap<String, Node>,
) -> Result<()> {
    let merged = read(folder).and_then(|(lora, saved)| merge::merge(&lora, saved, config, tensors));
    let subject = format!("the adapter in {}", folder.title);
    merged.map_err(|fault| fault.about(subject).at(&folder.key))
}

/// An adapter's config, and its tensors under their stored names.
fn read(folder: &mut Folder) -> Result<(LoraConfig, Vec<(String, Node)>)> {
    let config = LoraConfig::new(folder.json(CONFIG)?).map_err(|fault| fault.about(CONFIG))?;
    if !folder.has(WEIGHTS) {
        let hint = match folder.has(PICKLE) {
            true => {
                format!("pipe does not read PyTorch pickles ({PICKLE}): save it again with peft")
            }
            false => format!("if the adapter is already merged into the model, delete {CONFIG}"),
        };
        return Err(fault!("{WEIGHTS} is absent").hint(hint));
    }
    let file = folder.weight_file(WEIGHTS)?;
    let tensors = file.tensors().map(|tensor| match tensor.node().filter(update::is_float) {
        Some(node) => Ok((tensor.info.name, node)),
        None => {
            Err(fault!("`{}` is {}, not F32, F16 or BF16", tensor.info.name, tensor.info.dtype))
        }
    });
    match tensors.collect::<Result<Vec<_>>>()? {
        tensors if tensors.is_empty() => Err(fault!("{WEIGHTS} holds no tensor")),
        tensors => Ok((config, tensors)),
    }
}
