//! A GGUF file as a source, or all parts of a split one.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Folder;
use crate::error::{Result, fault, some_of};
use crate::flow::Node;
use crate::format::InputFile;
use crate::format::gguf::{Header, Value};
use crate::model::{Model, Tensor};
use crate::quant::Encoding;

struct Part {
    file: Arc<InputFile>,
    header: Header,
}

impl Part {
    fn read(file: Arc<InputFile>) -> Result<Self> {
        Ok(Self { header: Header::read(&file)?, file })
    }

    fn number(&self, key: &str) -> Option<usize> {
        self.header.metadata.get(key)?.as_usize()
    }

    fn tensors(&self) -> impl Iterator<Item = Tensor> {
        self.header.tensors.iter().map(|info| {
            let encoding = Encoding::Ggml(info.kind);
            let node = Node::stored(info.shape.clone(), encoding, self.file.clone(), info.offset);
            Tensor::new(&info.name, node)
        })
    }
}

pub(super) fn open(folder: &mut Folder, name: &str, file: Arc<InputFile>) -> Result<Model> {
    let named = Part::read(file)?;
    if named.header.metadata.get("general.type").and_then(Value::as_str) == Some("imatrix") {
        let fault = fault!("{} is an importance matrix, not a model", named.file.path().display());
        return Err(fault.hint("give it to an `imatrix-weight` stage as its `file`"));
    }
    let mut parts = match named.number("split.count") {
        Some(count @ 2..) => all_parts(folder, name, count)?,
        _ => vec![named],
    };
    let tensors = parts.iter().flat_map(Part::tensors).collect();
    let mut metadata = std::mem::take(&mut parts[0].header.metadata);
    metadata.retain(|key, _| !key.starts_with("split."));
    Ok(Model { metadata, tensors, ..Model::default() })
}

fn all_parts(folder: &mut Folder, name: &str, count: usize) -> Result<Vec<Part>> {
    let names = part_names(name, count).ok_or_else(|| {
        fault!("{name} is one of {count} parts of a model, but its name does not lead to the rest")
            .hint(format!("the parts must be named like NAME-00001-of-{count:05}.gguf"))
    })?;
    let absent: Vec<_> = names.iter().filter(|name| !folder.has(name)).collect();
    if !absent.is_empty() {
        let fault = fault!("the model has {count} parts, and lacks {}", some_of(&absent));
        return Err(fault.hint("keep all parts in one folder"));
    }
    let parts = names.iter().map(|name| Part::read(folder.open_weights(name)?));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    // The order must not depend on which part the recipe names.
    folder.members.sort_by(|a, b| a.name.cmp(&b.name));
    check_one_model(&parts)?;
    Ok(parts)
}

/// The names of all parts, given that of any one.
fn part_names(name: &str, count: usize) -> Option<Vec<String>> {
    let suffix = format!("-of-{:05}.gguf", u16::try_from(count).ok()?);
    let (stem, number) = name.strip_suffix(&suffix)?.rsplit_once('-')?;
    let names: Vec<_> = (1..=count).map(|number| format!("{stem}-{number:05}{suffix}")).collect();
    (names.get(number.parse::<usize>().ok()?.checked_sub(1)?)? == name).then_some(names)
}

fn check_one_model(parts: &[Part]) -> Result<()> {
    let hint = "the parts come from different splits: fetch them all again";
    let mut names = BTreeSet::new();
    for (index, part) in parts.iter().enumerate() {
        let (path, count) = (part.file.path().display(), parts.len());
        if (part.number("split.no"), part.number("split.count")) != (Some(index), Some(count)) {
            let fault = fault!("{path} is not part {} of {count}, as its name says", index + 1);
            return Err(fault.hint(hint));
        }
        if let Some(twice) = part.header.tensors.iter().find(|info| !names.insert(&info.name)) {
            return Err(fault!("{path} holds `{}`, as an earlier part does", twice.name).hint(hint));
        }
    }
    match parts[0].number("split.tensors.count") {
        Some(stated) if stated != names.len() => {
            let (path, found) = (parts[0].file.path().display(), names.len());
            Err(fault!("{path} counts {stated} tensors, but the parts hold {found}").hint(hint))
        }
        _ => Ok(()),
    }
}
