//! Finds a folder's weight files in transformers' order, and checks them against their index.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};
use std::sync::Arc;

use crate::arch::config::Config;
use crate::error::{Fault, Result, fault, some_of};
use crate::source::weight_file::WeightFile;
use crate::source::{Folder, adapter};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The files that transformers tries when there are no safetensors.
const PICKLES: [&str; 2] = ["pytorch_model.bin", "pytorch_model.bin.index.json"];

/// The key of config.json that names a weight file or an index in place of the usual ones.
const EXPLICIT: &str = "transformers_weights";

/// The start of the names of the files that Mistral's own runtime reads.
const CONSOLIDATED: &str = "consolidated";

#[derive(serde::Deserialize)]
struct Index {
    /// From each tensor's name to its file's.
    weight_map: BTreeMap<String, String>,
}

pub(super) fn open(folder: &mut Folder, config: &Config) -> Result<Vec<Arc<WeightFile>>> {
    let chosen = match config.get(EXPLICIT) {
        Some(name) => Some(explicit(folder, name)?),
        None => [SINGLE, INDEX].into_iter().find(|name| folder.has(name)),
    };
    match chosen {
        Some(name) if name.ends_with(".json") => {
            let index: Index = folder.json(name)?;
            open_all(folder, index.weight_map.values().cloned().collect(), Some((name, &index)))
        }
        Some(name) => Ok(vec![folder.weight_file(name)?]),
        None => unindexed(folder).and_then(|names| open_all(folder, names, None)),
    }
}

fn explicit<'a>(folder: &Folder, value: &'a serde_json::Value) -> Result<&'a str> {
    let name = value.as_str().unwrap_or_default();
    if !name.strip_suffix(".index.json").unwrap_or(name).ends_with(".safetensors") {
        return Err(fault!(
            "config.json: `{EXPLICIT}` is {value}, which is not a safetensors file or an index"
        ));
    }
    require(folder, name, &format!("config.json's `{EXPLICIT}`"))?;
    Ok(name)
}

fn require(folder: &Folder, name: &str, list: &str) -> Result<()> {
    let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if !Path::new(name).components().all(stays_inside) {
        return Err(fault!("{list} lists {name}, which is outside its folder"));
    }
    if folder.has(name) { Ok(()) } else { Err(fault!("{list} lists {name}, which is absent")) }
}

fn open_all(
    folder: &mut Folder,
    names: BTreeSet<String>,
    index: Option<(&str, &Index)>,
) -> Result<Vec<Arc<WeightFile>>> {
    let (mut files, mut mismatches) = (Vec::new(), Vec::new());
    for name in &names {
        let listed = index.map_or(Ok(()), |(index, _)| require(folder, name, index));
        // A failed request is reported at once, since the next shard's would fail too.
        let ends_search = names.len() == 1 || listed.is_ok() && folder.is_remote(name);
        match listed.and_then(|()| folder.weight_file(name)) {
            Ok(file) => files.push(file),
            Err(fault) if ends_search => return Err(fault),
            Err(fault) => mismatches.push(fault.message),
        }
    }
    let mut holders = BTreeMap::<&str, Vec<&str>>::new();
    for file in &files {
        for tensor in &file.header.tensors {
            holders.entry(&tensor.name).or_default().push(&file.name);
        }
    }
    for (tensor, files) in holders.iter().filter(|(_, files)| files.len() > 1) {
        mismatches.push(format!("`{tensor}` is in both {}", files.join(" and ")));
    }
    if let Some((name, index)) = index {
        let readable = files.iter().map(|file| &*file.name).collect();
        mismatches.extend(index.mismatches(name, &holders, &readable));
    }
    if !mismatches.is_empty() {
        let fault = fault!("the weight files do not make one model:\n{}", mismatches.join("\n"));
        return Err(fault.hint("fetch the index and all shards again, from one revision"));
    }
    Ok(files)
}

impl Index {
    /// `holders` gives the files that hold each tensor.
    fn mismatches(
        &self,
        index: &str,
        holders: &BTreeMap<&str, Vec<&str>>,
        readable: &BTreeSet<&str>,
    ) -> Vec<String> {
        let holds = |file, tensor| holders.get(tensor).is_some_and(|files| files.contains(&file));
        let lost = (self.weight_map.iter().map(|(tensor, file)| (&**tensor, &**file)))
            .filter(|&(tensor, file)| readable.contains(file) && !holds(file, tensor))
            .map(|(tensor, file)| format!("`{tensor}` is not in {file}, where {index} puts it"));
        let unlisted = (holders.iter())
            .filter(|(tensor, _)| !self.weight_map.contains_key(**tensor))
            .map(|(tensor, files)| format!("`{tensor}` is in {} but not in {index}", files[0]));
        lost.chain(unlisted).collect()
    }
}

/// Finds weights that transformers would not: shards without their index, or one file under another
/// name.
fn unindexed(folder: &mut Folder) -> Result<BTreeSet<String>> {
    let mut files = folder.list("", ".safetensors");
    files.retain(|name| !name.starts_with(CONSOLIDATED) && !name.starts_with("adapter"));
    if files.len() > 1 {
        files.retain(|name| name.starts_with("model"));
    }
    let has_pickled_model = PICKLES.iter().any(|name| folder.has(name));
    if !files.is_empty() && !has_pickled_model {
        return Ok(files.into_iter().collect());
    }
    let fault = fault!("the folder has neither {SINGLE} nor {INDEX}");
    let pickles = [".bin", ".pth", ".pt"].map(|suffix| folder.list("", suffix)).concat();
    let other_layout = in_mistral_layout(folder).or_else(|| adapter::without_base(folder));
    Err(other_layout.filter(|_| !has_pickled_model).unwrap_or_else(|| match pickles[..] {
        [] => fault,
        _ => fault.hint(format!(
            "pipe does not read PyTorch pickles ({}): save the model again with transformers",
            some_of(&pickles)
        )),
    }))
}

/// The error for a folder that holds its weights only in the layout of Mistral's own runtime.
pub(in crate::source) fn in_mistral_layout(folder: &Folder) -> Option<Fault> {
    let name =
        folder.list("", ".safetensors").into_iter().find(|it| it.starts_with(CONSOLIDATED))?;
    let fault = fault!("{name} has Mistral's own names and row order, which pipe does not convert");
    Some(fault.hint(format!(
        "download config.json and {SINGLE}, or the shards and {INDEX}; or make them with \
         transformers' convert_mistral_weights_to_hf.py"
    )))
}
