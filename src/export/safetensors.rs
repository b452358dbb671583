//! Writes safetensors with the names and the layout that the source had: a whole folder, or one file.
//! Where the source's config.json no longer describes that file, a corrected one goes beside it.

use std::collections::BTreeMap;

use super::checkpoint::{self, Group};
use super::write::small_file;
use super::{Export, Exporter, config, folder, unless_bare};
use crate::arch::dialect::Transformers;
use crate::error::{Fault, Result, fault};
use crate::flow::{Content, Destination, Node, Output, Provenance, Size};
use crate::format::safetensors::Header;
use crate::model::{Model, rotation};
use crate::quant::{Encoding, GgmlType, Loader};
use crate::source::checkpoint::to_header;

/// Floats with the names and the row order of the source, as a whole folder or as one
/// `.safetensors` file. Quantized tensors become F32.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
pub(super) struct Safetensors {
    split: Option<String>,
}

impl Exporter for Safetensors {
    fn check(&self, faults: &mut Vec<Fault>) {
        faults.extend(folder::size_limit(self.split.as_deref()).err());
    }

    fn loader(&self, path: &str, bare: bool) -> Option<Loader> {
        let is_file = bare || path.to_ascii_lowercase().ends_with(".safetensors");
        (!is_file).then_some(Loader::Transformers)
    }

    fn check_online_rotation(&self) -> Result<()> {
        Ok(())
    }

    fn export(&self, model: &Model, export: &mut Export<'_>) -> Result<()> {
        if !export.bare {
            refuse_packed_experts(model)?;
        }
        if let Some(loader) = self.loader(export.path, export.bare) {
            let limit = folder::size_limit(self.split.as_deref())?;
            return folder::export(model, loader, limit, export, |config, _, _| Ok(config));
        }
        if self.split.is_some() {
            let fault = fault!("`split` applies to a folder of safetensors, and this is one file");
            return Err(fault.hint("remove it, or name a folder as the `path`").at("/split"));
        }
        let (path, loader) = (export.path, Loader::Transformers);
        let groups = checkpoint::groups(model, &Transformers, loader);
        export.outputs.push(weight_file(path.into(), model, &groups, loader, export.provenance)?);
        if !export.bare
            && let Some(config) = config::corrected(model)?
        {
            let folder = &path[..path.rfind('/').map_or(0, |slash| slash + 1)];
            let text = format!("{:#}\n", serde_json::Value::Object(config));
            export.outputs.push(small_file(format!("{folder}{}", folder::CONFIG), text.into()));
        }
        Ok(())
    }
}

pub(super) fn weight_file(
    path: String,
    model: &Model,
    groups: &[Group<'_>],
    loader: Loader,
    provenance: &Provenance,
) -> Result<Output> {
    let mut metadata = metadata(model, groups)?;
    // transformers refuses a header that lacks this key, and LM Studio one of MLX's that says `pt`.
    metadata.insert("format".into(), if loader == Loader::Mlx { "mlx" } else { "pt" }.into());
    metadata.insert(Provenance::KEY.into(), provenance.text());
    let entries = Vec::from_iter(groups.iter().map(Group::entries));
    let shape_entries = groups.iter().flat_map(Group::shape_entries).collect();
    let header = Header::lay_out(metadata, entries.iter().cloned().chain([shape_entries]));

    let (destination, mut shapes) = (Destination::default(), Vec::new());
    let (mut jobs, mut tensors, mut rest) = (Vec::new(), Vec::new(), &header.tensors[..]);
    for (group, entries) in groups.iter().zip(entries) {
        let placed = rest.split_off(..entries.len()).expect("the header has each entry");
        jobs.extend(group.jobs(placed, &destination));
        tensors.extend(group.listed(placed));
        let stated = group.parts().iter().take(group.shape_entries().len());
        shapes
            .extend(stated.flat_map(|it| it.1.extents()).flat_map(|&it| (it as i64).to_le_bytes()));
    }
    let start_of_shapes = rest.first().map_or(0, |it| it.offset as u64);
    let content = Content::Model { size: Size::Exact(header.file_bytes() as u64), tensors };
    let provenance = provenance.clone();
    let finish = Box::new(move |destination: &Destination| {
        let mut header = header.clone();
        header.metadata.insert(Provenance::KEY.into(), provenance.text());
        destination.write_at(start_of_shapes, &shapes)?;
        destination.write_at(0, &header.to_bytes())
    });
    Ok(Output { path: Some(path), content, destination, jobs, finish })
}

/// gpt-oss's MXFP4 experts are the transposes of its float ones, under other names.
fn refuse_packed_experts(model: &Model) -> Result<()> {
    let mut parts = model.origins.values().flat_map(|origin| &origin.parts);
    let is_packed = |node: &Node| node.encoding() == Encoding::Ggml(GgmlType::MXFP4);
    let Some(part) = parts.find(|it| is_packed(&it.node) && it.node.shape().matrices() > 1) else {
        return Ok(());
    };
    let fault = fault!(
        "`{}` is a stack of MXFP4 experts, which transformers would not load as floats",
        part.name
    );
    Err(unless_bare(fault, "write a GGUF, or load a float checkpoint of the model"))
}

fn metadata(model: &Model, groups: &[Group<'_>]) -> Result<BTreeMap<String, String>> {
    let rotations = rotation::read(model)?;
    if let Some(group) = groups.iter().find(|group| !group.can_state(&rotations)) {
        let name = &group.parts()[0].0;
        return Err(fault!("`{name}` would not have one rotation along its last axis")
            .hint("load a GGUF of the model, whose layout is kept"));
    }
    to_header(model, |name| {
        let holders = groups.iter().filter(|group| group.holds(name));
        holders.flat_map(Group::entries).map(|(name, ..)| name).collect()
    })
}
