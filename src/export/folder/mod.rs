//! Writes a folder that a runtime loads as it is: the weights in shards, their index, config.json
//! and the source's tokenizer.

mod compressed;
mod mlx;
pub(super) mod packer;

use std::collections::BTreeMap;

pub(super) use compressed::CompressedTensors;
pub(super) use mlx::Mlx;
use serde_json::{Map, Value, json};

use super::checkpoint::{self, Group};
use super::safetensors::weight_file;
use super::write::{cut, small_file};
use super::{Export, config};
use crate::arch::dialect;
use crate::error::{Fault, Result, fault};
use crate::format::parse_size;
use crate::model::{Difference, Model};
use crate::quant::Loader;
use crate::source::without_byte_order_mark;

type Config = Map<String, Value>;

pub(crate) const CONFIG: &str = "config.json";

/// The size of a shard that transformers and mlx-lm choose.
const USUAL_SPLIT: usize = 5_000_000_000;

/// The file of this name in a folder, which may be spelled with a closing slash.
pub(crate) fn inside(folder: &str, name: &str) -> String {
    let folders =
        folder.split('/').enumerate().filter(|(at, it)| *it != "." && (*at == 0 || !it.is_empty()));
    Vec::from_iter(folders.map(|it| it.1).chain([name])).join("/")
}

pub(super) fn size_limit(split: Option<&str>) -> Result<usize> {
    split.map_or(Ok(USUAL_SPLIT), parse_size).map_err(|fault| fault.at("/split"))
}

fn no_online_rotation() -> Fault {
    fault!("the runtimes of this format do not apply an online Hadamard rotation")
        .hint("use a fused rotation, or write a GGUF")
}

/// `finish` completes the config, given what the weights hold.
pub(super) fn export(
    model: &Model,
    loader: Loader,
    limit: usize,
    export: &mut Export<'_>,
    finish: impl FnOnce(Config, &[Group<'_>], &mut Export<'_>) -> Result<Config>,
) -> Result<()> {
    let dialect = dialect::of(loader, model.checkpoint_config(loader)?)?;
    if loader != Loader::Transformers {
        check_types(model, loader)?;
    }
    let losses = model.differences.iter().filter(|it| it.loses_tensors());
    export.faults.extend(losses.map(Difference::refusal));
    let groups = checkpoint::groups(model, &*dialect, loader);
    let config = config::for_folder(model, loader, checkpoint::main_float(&groups))?;
    let config = finish(config, &groups, export)?;

    let sizes = Vec::from_iter(groups.iter().map(Group::bytes));
    let mut shards = cut(&sizes, 0, 0, limit);
    shards.retain(|it| !it.is_empty());
    let mut files = BTreeMap::new();
    for (number, shard) in (1..).zip(&shards) {
        let name = match shards.len() {
            1 => "model.safetensors".into(),
            count => format!("model-{number:05}-of-{count:05}.safetensors"),
        };
        let (groups, path) = (&groups[shard.clone()], inside(export.path, &name));
        let entries =
            groups.iter().flat_map(|it| it.entries().into_iter().chain(it.shape_entries()));
        files.extend(entries.map(|entry| (entry.0, name.clone())));
        export.outputs.push(weight_file(path, model, groups, loader, export.provenance)?);
    }
    let index =
        json!({ "metadata": { "total_size": sizes.iter().sum::<usize>() }, "weight_map": files });
    for (name, text) in [("model.safetensors.index.json", index), (CONFIG, config.into())] {
        export.outputs.push(small_file(inside(export.path, name), format!("{text:#}\n").into()));
    }
    for (name, file) in &model.papers.companions {
        // transformers refuses JSON with the mark, and would put a template's in every prompt.
        let bytes = without_byte_order_mark(file.clone()?.bytes()).into();
        export.outputs.push(small_file(inside(export.path, name), bytes));
    }
    for (name, text) in &model.papers.licences {
        export.outputs.push(small_file(inside(export.path, name), text.clone().into()));
    }
    Ok(())
}

fn check_types(model: &Model, loader: Loader) -> Result<()> {
    let (format, preset) =
        (loader.format(), if loader == Loader::Mlx { "MLX_4BIT" } else { "W4A16" });
    let hint = format!("quantize it with one of that format's presets, such as {preset}");
    let mut quantized =
        model.tensors.iter().filter(|it| it.node.encoding().is_quantized()).peekable();
    if quantized.peek().is_none() {
        return Err(fault!("no matrix is in a type of {format}")
            .hint(format!("{hint}, or write floats with `format = \"safetensors\"`")));
    }
    match quantized.find(|it| it.node.encoding().scheme().is_none_or(|it| it.loader != loader)) {
        Some(odd) => Err(fault!(
            "tensor `{}` is {}, which {format} cannot hold",
            odd.name,
            odd.node.encoding()
        )
        .hint(hint)),
        None => Ok(()),
    }
}
