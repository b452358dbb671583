//! Writes one safetensors file, with the names and the layout that the source had. Where the
//! source's config.json no longer describes the weights, a corrected one goes beside it.

use std::collections::BTreeMap;

use super::checkpoint::{self, Group};
use super::write::text_file;
use super::{Export, Exporter, config, unless_bare};
use crate::error::{Result, fault};
use crate::flow::{Content, Destination, Node, Output, Provenance, Size};
use crate::format::safetensors::Header;
use crate::model::{Model, rotation};
use crate::quant::{Encoding, GgmlType};
use crate::source::checkpoint::to_header;

/// With the names and the row order of the source. Quantized tensors become F32.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
pub(super) struct Safetensors {}

impl Exporter for Safetensors {
    fn check_online_rotation(&self) -> Result<()> {
        Ok(())
    }

    fn export(&self, model: &Model, export: &mut Export<'_>) -> Result<()> {
        if !export.bare {
            refuse_packed_experts(model)?;
        }
        let groups = checkpoint::groups(model);
        let mut metadata = metadata(model, &groups)?;
        metadata.insert(Provenance::KEY.into(), export.provenance.text());
        let header = Header::lay_out(metadata, groups.iter().flat_map(Group::entries));

        let destination = Destination::default();
        let (mut jobs, mut tensors, mut rest) = (Vec::new(), Vec::new(), &header.tensors[..]);
        for group in &groups {
            let entries = rest.split_off(..group.parts.len()).expect("each part has an entry");
            jobs.extend(group.jobs(entries, &destination));
            tensors.extend(group.listed(entries));
        }
        let content = Content::Model { size: Size::Exact(header.file_bytes() as u64), tensors };
        let provenance = export.provenance.clone();
        let finish = Box::new(move |destination: &Destination| {
            let mut header = header.clone();
            header.metadata.insert(Provenance::KEY.into(), provenance.text());
            destination.write_at(0, &header.to_bytes())
        });
        let path = Some(export.path.into());
        export.outputs.push(Output { path, content, destination, jobs, finish });

        if !export.bare
            && let Some(config) = config::corrected(model)?
        {
            let folder = &export.path[..export.path.rfind('/').map_or(0, |slash| slash + 1)];
            let text = format!("{:#}\n", serde_json::Value::Object(config));
            export.outputs.push(text_file(format!("{folder}config.json"), text));
        }
        Ok(())
    }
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
        let name = &group.parts[0].0;
        return Err(fault!("`{name}` would not have one rotation along its last axis")
            .hint("load a GGUF of the model, whose layout is kept"));
    }
    let mut metadata = to_header(model, |name| {
        let holders = groups.iter().filter(|group| group.holds(name));
        holders.flat_map(Group::entries).map(|(name, ..)| name).collect()
    })?;
    // transformers refuses a header that lacks this key.
    metadata.insert("format".into(), "pt".into());
    Ok(metadata)
}
