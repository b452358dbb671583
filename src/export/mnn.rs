//! Writes an MNN model: the source's graph, with new weights in its convolutions.

use super::packing::{self, Item, Sparse};
use super::write::listed;
use super::{Export, Exporter, unless_bare};
use crate::error::{Result, fault};
use crate::flow::{Content, Destination, Fact, Output};
use crate::format::mnn::{Buffer, Data, Form, Image, Layout, Net};
use crate::model::{Model, Tensor};
use crate::quant::{Encoding, GgmlType};

/// Input that is copied unchanged is released after this many bytes.
const COPY_BYTES: usize = 8 << 20;

/// An MNN model, for a source that is one.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
pub(super) struct Mnn {
    #[serde(default)]
    sparse: Sparse,
}

impl Exporter for Mnn {
    fn check_online_rotation(&self) -> Result<()> {
        Err(packing::no_online_rotation())
    }

    fn export(&self, model: &Model, export: &mut Export<'_>) -> Result<()> {
        let net = model.graph.clone().ok_or_else(|| {
            fault!("`format = \"mnn\"` needs a graph, and the source is not an MNN model")
                .hint("load a `.mnn` file, or write the weights alone with `format = \"idst\"`")
        })?;
        if !export.bare {
            check_standalone(&net)?;
        }
        let (weights, constants) = model.tensors.split_at(net.convolutions.len());
        let is_float = |kind| matches!(kind, GgmlType::F32 | GgmlType::F16);
        let items = packing::items(weights, self.sparse, is_float)?;
        let dense = net.lay_out(&forms(&floats(&items), items.iter().map(|item| item.dense)))?;
        let (graph, floats) = (net.clone(), floats(&items));
        let layout = packing::buffers(&items).map(move |buffers| {
            let layout = graph.lay_out(&forms(&floats, buffers.iter().copied()));
            layout.expect("it is no larger than the dense layout")
        });

        let files = Files { net: &net, items: &items, constants, dense, layout };
        export.outputs.extend(files.output(export.path.into(), false));
        export.outputs.extend(files.output(format!("{}.weight", export.path), true));
        Ok(())
    }
}

/// Every offset in the weight file changes, so no other file may record one.
pub(crate) fn check_standalone(net: &Net) -> Result<()> {
    if !net.has_tied_embedding {
        return Ok(());
    }
    let fault = fault!(
        "`tie_embeddings` in llm_config.json points into the weight file, so MNN's LLM engine \
         would read other bytes of the new one as the embedding"
    );
    Err(unless_bare(fault, "export the model again with llmexport.py's `--seperate_embed`"))
}

/// The graph, and the weight file if the source has one.
struct Files<'a> {
    net: &'a Net,
    items: &'a [Item<'a>],
    constants: &'a [Tensor],
    dense: Layout,
    layout: Fact<Layout>,
}

impl Files<'_> {
    fn output(&self, path: String, external: bool) -> Option<Output> {
        let dense_bytes = image(&self.dense, external)?.bytes;
        let (destination, layout) = (Destination::default(), self.layout.clone());
        let held = self.items.iter().enumerate();
        let held = held.filter(|(index, _)| self.net.convolutions[*index].external == external);
        let mut jobs = layout.needs();
        for (index, item) in held.clone() {
            jobs.extend(item.jobs(&destination, &layout.map(move |layout| layout.places[index])));
        }
        let items = held.map(|(_, item)| item);
        let constants = self.constants.iter().zip(&self.net.constants);
        let constants = constants.filter(|(_, constant)| constant.external == external);
        let tensors = items
            .clone()
            .map(Item::listed)
            .chain(constants.map(|(tensor, _)| listed(tensor, None)));
        let content =
            Content::Model { size: packing::size(items, dense_bytes), tensors: tensors.collect() };
        let finish =
            Box::new(move |destination: &Destination| finish(&layout, external, destination));
        Some(Output { path: Some(path), content, destination, jobs, finish })
    }
}

/// The form in which each item is stored if it is not quantized.
fn floats(items: &[Item<'_>]) -> Vec<Form> {
    let is_half = |item: &Item<'_>| item.tensor.node.encoding() == Encoding::Ggml(GgmlType::F16);
    items.iter().map(|item| if is_half(item) { Form::F16 } else { Form::F32 }).collect()
}

fn forms(floats: &[Form], buffers: impl Iterator<Item = Option<Buffer>>) -> Vec<Form> {
    buffers.zip(floats).map(|(buffer, float)| buffer.map_or(*float, Form::Idst)).collect()
}

fn image(layout: &Layout, external: bool) -> Option<&Image> {
    if external { layout.weight_file.as_ref() } else { Some(&layout.graph) }
}

/// Writes all but the convolutions' weights.
fn finish(layout: &Fact<Layout>, external: bool, destination: &Destination) -> Result<()> {
    for (offset, data) in image(layout.get(), external).iter().flat_map(|image| &image.parts) {
        match data {
            Data::Bytes(bytes) => destination.write_at(*offset as u64, bytes)?,
            Data::Copy(extent) => {
                for start in (0..data.len()).step_by(COPY_BYTES) {
                    let part = extent.part(start..data.len().min(start + COPY_BYTES));
                    destination.write_at((offset + start) as u64, part.bytes())?;
                    part.release();
                }
            }
            Data::Hole { .. } => {}
        }
    }
    Ok(())
}
