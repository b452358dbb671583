//! Gives a checkpoint's tensors GGUF's names and layout, by their architecture's rules.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::layout::{Edit, Layout, Origin, Part};
use crate::arch::config::{Config, Size};
use crate::arch::{Checkpoint, Conversion, HEAD, Rule, Share};
use crate::error::{Fault, Result, fault, some_of};
use crate::flow::Node;
use crate::model::{Model, Tensor};
use crate::quant::{Encoding, GgmlType};
use crate::tensor::Shape;

/// The ends of the names of what is no weight: masks, rope tables and scales for activations.
const BUFFERS: &[&str] = &[
    ".attn.bias",
    ".attn.masked_bias",
    ".rotary_emb.inv_freq",
    ".input_scale",
    ".activation_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
];

/// Parts of the names of an image encoder's tensors.
const VISION: &[&str] = &["vision_tower.", "multi_modal_projector."];

pub(super) fn convert(
    parts: Vec<Part>,
    checkpoint: &Checkpoint,
    config: &Config,
    model: &mut Model,
    warnings: &mut Vec<Fault>,
) -> Result<()> {
    let layers = config.size(Size::Layers)?;
    if layers > parts.len() {
        return Err(fault!(
            "config.json has {layers} layers, the weights only {} tensors",
            parts.len()
        ));
    }
    let mut converter = Converter::new(parts, config);
    let embedding = |prefix: &&&str| {
        converter.parts.contains_key(&format!("{prefix}{}.weight", checkpoint.outer[0].names[0]))
    };
    let prefix = checkpoint.prefixes.iter().find(embedding).unwrap_or(&checkpoint.prefixes[0]);
    for rule in checkpoint.outer {
        converter.apply(rule, "", prefix)?;
    }
    for layer in 0..layers {
        let (gguf, own) =
            (format!("blk.{layer}."), format!("{prefix}{}.{layer}.", checkpoint.layers));
        for rule in checkpoint.layer.iter().copied().flatten() {
            converter.apply(rule, &gguf, &own)?;
        }
    }
    converter.head(warnings)?;
    converter.check_all_is_used(warnings)?;

    // By the checkpoint's names, as llama.cpp's converter does, however the model was sharded.
    let mut made = Vec::from_iter(converter.made.iter());
    made.sort_by_key(|(_, origin)| &origin.parts[0].name);
    model.tensors.extend(made.into_iter().map(|(name, origin)| Tensor {
        checkpoint_name: Some(origin.parts[0].name.clone()),
        ..Tensor::new(name, origin.loaded.clone())
    }));
    model.origins = Arc::new(converter.made);
    Ok(())
}

struct Converter<'a> {
    config: &'a Config,
    parts: BTreeMap<String, Node>,
    used: BTreeSet<String>,
    /// By GGUF name.
    made: BTreeMap<String, Origin>,
    absent: Vec<String>,
    unfit: Vec<String>,
}

impl<'a> Converter<'a> {
    fn new(parts: Vec<Part>, config: &'a Config) -> Self {
        let parts = parts.into_iter().map(|part| (part.name, part.node)).collect();
        let (used, made, absent, unfit) = Default::default();
        Self { config, parts, used, made, absent, unfit }
    }

    fn name_of(&self, rule: &Rule, prefix: &str) -> Option<String> {
        let mut names = rule.names.iter().map(|name| format!("{prefix}{name}"));
        names.find(|name| self.parts.contains_key(&format!("{name}.weight")))
    }

    fn apply(&mut self, rule: &Rule, gguf_prefix: &str, prefix: &str) -> Result<()> {
        let shape = rule.shape.iter().map(|&size| self.config.size(size));
        let shape = Shape::new(shape.collect::<Result<_>>()?)?;
        let gguf = format!("{gguf_prefix}{}", rule.gguf);
        let name = self.name_of(rule, prefix).unwrap_or(format!("{prefix}{}", rule.names[0]));
        let weight = match rule.conversion {
            Conversion::Experts { stacked, share } => {
                self.experts(&name, &format!("{prefix}{stacked}"), share, &shape)
            }
            conversion => self.single(format!("{name}.weight"), conversion, &shape)?,
        };
        self.made.extend(weight.map(|origin| (format!("{gguf}.weight"), origin)));
        if self.parts.contains_key(&format!("{name}.bias")) {
            let shape = Shape::new(vec![shape.extents()[0]])?;
            let interleave = rule.conversion == Conversion::InterleaveHeads;
            let conversion = if interleave { rule.conversion } else { Conversion::None };
            let bias = self.single(format!("{name}.bias"), conversion, &shape)?;
            self.made.extend(bias.map(|origin| (format!("{gguf}.bias"), origin)));
        }
        Ok(())
    }

    fn single(
        &mut self,
        name: String,
        conversion: Conversion,
        shape: &Shape,
    ) -> Result<Option<Origin>> {
        let is_vector = shape.extents().len() == 1;
        let (layout, edit) = match conversion {
            Conversion::InterleaveHeads if is_vector => {
                (Layout::Same, Some(Edit::Reorder(self.halves()?)))
            }
            Conversion::InterleaveHeads => (self.halves()?, None),
            Conversion::Transpose => (Layout::Transposed, None),
            Conversion::PlusOne => (Layout::Same, Some(Edit::PlusOne)),
            Conversion::Widen => (Layout::Same, Some(Edit::Widen)),
            _ => (Layout::Same, is_vector.then_some(Edit::Widen)),
        };
        let mut stored = shape.extents().to_vec();
        if layout == Layout::Transposed {
            stored.reverse();
        }
        Ok(self
            .take(name, &stored)
            .map(|part| Origin::new(shape.clone(), vec![part], layout, edit)))
    }

    fn halves(&self) -> Result<Layout> {
        match self.config.size(Size::Head)? {
            head if head % 2 == 0 && head > 0 => Ok(Layout::Halves { head }),
            head => Err(fault!("config.json: rope turns pairs of values, and a head has {head}")),
        }
    }

    fn experts(
        &mut self,
        name: &str,
        stacked: &str,
        share: Share,
        shape: &Shape,
    ) -> Option<Origin> {
        let (experts, height, width) = (shape.matrices(), shape.matrix_rows(), shape.width());
        let stacked = [stacked.to_owned(), format!("{stacked}.weight")];
        if let Some(stacked) = stacked.into_iter().find(|name| self.parts.contains_key(name)) {
            let (layout, rows) = match share {
                Share::All => (Layout::Same, height),
                _ => (Layout::Half { height, second: share == Share::SecondHalf }, 2 * height),
            };
            let part = self.take(stacked, &[experts, rows, width])?;
            return Some(Origin::new(shape.clone(), vec![part], layout, None));
        }
        // More experts than tensors are found wanting without naming them all.
        let parts: Vec<_> = (0..experts.min(self.parts.len()))
            .map(|expert| format!("{}.weight", name.replace('#', &expert.to_string())))
            .map(|name| self.take(name, &[height, width]))
            .collect();
        let parts = parts.into_iter().collect::<Option<Vec<_>>>()?;
        if let Some(odd) =
            parts.iter().find(|part| part.node.encoding() != parts[0].node.encoding())
        {
            self.unfit.push(format!("`{}` has another type than `{}`", odd.name, parts[0].name));
        }
        Some(Origin::new(shape.clone(), parts, Layout::Experts { height }, None))
    }

    /// The tensor of this name, or else a note of what is wrong with it.
    fn take(&mut self, name: String, extents: &[usize]) -> Option<Part> {
        let Some(node) = self.parts.get(&name).cloned() else {
            self.absent.push(format!("`{name}`"));
            return None;
        };
        self.used.insert(name.clone());
        let floats = [GgmlType::F32, GgmlType::F16, GgmlType::BF16].map(Encoding::Ggml);
        if node.shape().extents() != extents {
            self.unfit.push(format!("`{name}` is {} instead of {extents:?}", node.shape()));
        } else if !floats.contains(&node.encoding()) {
            self.unfit.push(format!("`{name}` is {} instead of F32, F16 or BF16", node.encoding()));
        } else {
            return Some(Part { name, node });
        }
        None
    }

    fn head(&mut self, warnings: &mut Vec<Fault>) -> Result<()> {
        let tied = self.config.flag("tie_word_embeddings")?;
        let Some(name) = self.name_of(&HEAD, "") else {
            let fault = fault!(
                "config.json says that the head is not tied, but `lm_head.weight` is absent"
            )
            .hint("if the embedding is the head too, set `tie_word_embeddings` to true");
            return if tied { Ok(()) } else { Err(fault) };
        };
        self.apply(&HEAD, "", "")?;
        let [head, embedding] =
            ["output.weight", "token_embd.weight"].map(|name| self.made.get(name));
        if let (true, Some(head), Some(embedding)) = (tied, head, embedding) {
            if are_equal(&head.loaded, &embedding.loaded)? {
                self.made.remove("output.weight");
            } else {
                warnings.push(fault!(
                    "config.json says that the head is tied, but `{name}.weight` differs from the \
                     embedding, so both are kept"
                ));
            }
        }
        Ok(())
    }

    fn check_all_is_used(&self, warnings: &mut Vec<Fault>) -> Result<()> {
        let is_buffer = |name: &str| BUFFERS.iter().any(|end| name.ends_with(end));
        let (vision, unknown): (Vec<_>, Vec<_>) = (self.parts.keys())
            .filter(|name| !self.used.contains(*name) && !is_buffer(name))
            .map(|name| format!("`{name}`"))
            .partition(|name| VISION.iter().any(|part| name.contains(part)));
        if !vision.is_empty() {
            warnings.push(fault!("the {} tensors of the image encoder are left out", vision.len()));
        }
        let lists = [("absent: ", &self.absent), ("", &self.unfit), ("unknown: ", &unknown)];
        let lines: Vec<_> = (lists.into_iter().filter(|(_, items)| !items.is_empty()))
            .map(|(label, items)| format!("{label}{}", some_of(items)))
            .collect();
        if lines.is_empty() {
            return Ok(());
        }
        Err(fault!("the weights do not fit config.json:\n{}", lines.join("\n")))
    }
}

/// Compares two stored matrices of one shape a piece at a time, so that memory stays bounded.
fn are_equal(one: &Node, other: &Node) -> Result<bool> {
    const PIECE_BYTES: usize = 4 << 20;
    let (rows, step) = (one.shape().rows(), PIECE_BYTES.div_ceil(one.row_bytes()));
    let reads = [one.root().1, other.root().1];
    for start in (0..rows).step_by(step) {
        let piece = start..rows.min(start + step);
        let (one, other) = (reads[0].tile(piece.clone())?, reads[1].tile(piece.clone())?);
        let same_bytes = one.encoding() == other.encoding() && one.bytes() == other.bytes();
        if !same_bytes && one.values() != other.values() {
            return Ok(false);
        }
        for extent in reads.iter().flat_map(|read| read.extents(piece.clone())) {
            extent.file.release(extent.range);
        }
    }
    Ok(true)
}
