//! Finds a folder's weight files, and checks them against their index.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};
use std::sync::Arc;

use crate::error::{Result, fault, some_of};
use crate::format::InputFile;
use crate::format::safetensors::{Header, TensorInfo};
use crate::source::Folder;

const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";

/// A tensor as a file holds it.
pub(super) struct Stored {
    pub file: Arc<InputFile>,
    pub info: TensorInfo,
}

#[derive(Default)]
pub(super) struct Shards {
    pub metadata: BTreeMap<String, String>,
    pub tensors: Vec<Stored>,
}

#[derive(serde::Deserialize)]
struct Index {
    /// From each tensor's name to its file's.
    weight_map: BTreeMap<String, String>,
}

pub(super) fn read(folder: &mut Folder) -> Result<Shards> {
    let index: Option<Index> = folder.json_if_present(INDEX)?;
    let files = match &index {
        Some(index) => BTreeSet::from_iter(index.weight_map.values().cloned()),
        None => unindexed(folder)?,
    };
    let (mut shards, mut mismatches) = (Shards::default(), Vec::new());
    let mut holders = BTreeMap::<String, Vec<&str>>::new();
    let mut readable = BTreeSet::new();
    for name in &files {
        match read_shard(folder, name) {
            Ok((file, header)) => {
                readable.insert(name.as_str());
                shards.metadata.extend(header.metadata);
                for info in header.tensors {
                    holders.entry(info.name.clone()).or_default().push(name);
                    shards.tensors.push(Stored { file: file.clone(), info });
                }
            }
            Err(fault) if files.len() == 1 => return Err(fault),
            Err(fault) => mismatches.push(fault.message),
        }
    }
    for (tensor, files) in holders.iter().filter(|(_, files)| files.len() > 1) {
        mismatches.push(format!("`{tensor}` is in both {}", files.join(" and ")));
    }
    mismatches.extend(index.iter().flat_map(|index| index.mismatches(&holders, &readable)));
    if !mismatches.is_empty() {
        let fault = fault!("the weight files do not make one model:\n{}", mismatches.join("\n"));
        return Err(fault.hint("fetch the index and all shards again, from one revision"));
    }
    Ok(shards)
}

fn read_shard(folder: &mut Folder, name: &str) -> Result<(Arc<InputFile>, Header)> {
    if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
        return Err(fault!("{INDEX} lists {name}, which is outside its folder"));
    }
    if !folder.has(name) {
        return Err(fault!("{INDEX} lists {name}, which is absent"));
    }
    let file = folder.open(name)?;
    Header::read(&file).map(|header| (file, header))
}

impl Index {
    fn mismatches(
        &self,
        holders: &BTreeMap<String, Vec<&str>>,
        readable: &BTreeSet<&str>,
    ) -> Vec<String> {
        let holds = |file, tensor| holders.get(tensor).is_some_and(|files| files.contains(&file));
        let lost = (self.weight_map.iter())
            .filter(|(tensor, file)| readable.contains(file.as_str()) && !holds(file, *tensor))
            .map(|(tensor, file)| format!("`{tensor}` is not in {file}, where {INDEX} puts it"));
        let unlisted = (holders.iter())
            .filter(|(tensor, _)| !self.weight_map.contains_key(*tensor))
            .map(|(tensor, files)| format!("`{tensor}` is in {} but not in {INDEX}", files[0]));
        lost.chain(unlisted).collect()
    }
}

fn unindexed(folder: &Folder) -> Result<BTreeSet<String>> {
    if folder.has(SINGLE) {
        return Ok([SINGLE.to_owned()].into());
    }
    let mut files = folder.list("", ".safetensors");
    if files.len() > 1 {
        files.retain(|name| name.starts_with("model"));
    }
    if !files.is_empty() {
        return Ok(files.into_iter().collect());
    }
    let fault = fault!("the folder has neither {SINGLE} nor {INDEX}");
    Err(match [".bin", ".pth", ".pt"].map(|suffix| folder.list("", suffix)).concat()[..] {
        [] => fault,
        ref pickles => fault.hint(format!(
            "pipe does not read PyTorch pickles ({}): save the model again with transformers",
            some_of(pickles)
        )),
    })
}
