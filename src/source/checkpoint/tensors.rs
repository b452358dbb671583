//! Gives a checkpoint's tensors GGUF's names and layout, as a tower's params describe them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::arch::Architecture;
use crate::arch::config::Config;
use crate::error::{Fault, Result, fault, some_of};
use crate::flow::Node;
use crate::model::{Edit, Layout, Model, Origin, Part, Slice, Tensor};
use crate::nn::{Conversion, Param, Presence, Tower, bias_of};
use crate::quant::{Encoding, GgmlType};
use crate::tensor::Shape;

/// The name suffixes of tensors that are not weights: masks, rope tables and activation scales.
const BUFFERS: &[&str] = &[
    ".attn.bias",
    ".attn.masked_bias",
    "rotary_emb.inv_freq",
    ".input_scale",
    ".activation_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
];

/// Parts of the names of an image encoder's tensors.
const VISION: &[&str] = &["vision_tower.", "multi_modal_projector."];

pub(super) struct Converter<'a> {
    architecture: &'a Architecture,
    pub config: &'a Config,
    pub model: &'a mut Model,
    pub warnings: &'a mut Vec<Fault>,
    /// The checkpoint's tensors by name.
    pub parts: BTreeMap<String, Node>,
    /// The prefix of every tensor name but the head's.
    pub prefix: &'a str,
    used: BTreeSet<String>,
    /// The converted tensors, by GGUF name.
    pub made: BTreeMap<String, Origin>,
    absent: Vec<String>,
    unfit: Vec<String>,
    /// The biases that only one of llama.cpp and transformers would use, by config key and reason.
    odd_biases: BTreeMap<(&'a str, &'static str), Vec<String>>,
}

pub(super) fn convert(
    parts: Vec<Part>,
    architecture: &Architecture,
    tower: &Tower,
    config: &Config,
    model: &mut Model,
    warnings: &mut Vec<Fault>,
) -> Result<()> {
    let parts: BTreeMap<_, _> = parts.into_iter().map(|part| (part.name, part.node)).collect();
    let has_layers = |prefix: &&&str| {
        let layers = format!("{prefix}{}.", architecture.naming.layers);
        parts.keys().any(|name| name.starts_with(&layers))
    };
    let prefix = architecture.prefixes.iter().find(has_layers).unwrap_or(&architecture.prefixes[0]);
    let (used, made, absent, unfit, odd_biases) = Default::default();
    #[rustfmt::skip]
    let mut converter = Converter {
        architecture, config, model, warnings, parts, prefix, used, made, absent, unfit, odd_biases,
    };
    converter.find_tied_embedding(tower)?;
    for param in tower.trunk().filter(|param| !param.sources.is_empty()) {
        converter.convert(param, prefix)?;
    }
    let copied_head = converter.head(tower)?;
    converter.account_for_the_rest(tower.blocks.len())?;

    // Sorted by checkpoint name, as in llama.cpp's converter, however the model was sharded.
    let Converter { made, model, .. } = converter;
    let mut ordered = Vec::from_iter(&made);
    ordered.sort_by_key(|(_, origin)| &origin.parts[0].name);
    model.tensors.extend(ordered.into_iter().map(|(name, origin)| Tensor {
        checkpoint_name: Some(origin.parts[0].name.clone()),
        ..Tensor::new(name, origin.loaded.clone())
    }));
    model.tensors.extend(copied_head);
    model.origins = Arc::new(made);
    Ok(())
}

impl Converter<'_> {
    /// The first of a param's names that the checkpoint has.
    pub fn find(&self, param: &Param, prefix: &str) -> Option<String> {
        let mut names = param.sources.iter().map(|name| format!("{prefix}{name}"));
        names.find(|name| self.parts.contains_key(&name.replace('#', "0")))
    }

    pub fn convert(&mut self, param: &Param, prefix: &str) -> Result<()> {
        let found = self.find(param, prefix);
        if found.is_none() && param.presence == Presence::Optional {
            return Ok(());
        }
        let name = found.unwrap_or_else(|| format!("{prefix}{}", param.sources[0]));
        let origin = self.origin(&name, Shape::new(param.shape.clone())?, &param.conversion);
        self.made.extend(origin.map(|origin| (param.name.clone(), origin)));
        bias_of(&name).map_or(Ok(()), |bias| self.bias(param, bias))
    }

    fn origin(&mut self, name: &str, shape: Shape, conversion: &Conversion) -> Option<Origin> {
        let (matrices, height, width) = (shape.matrices(), shape.matrix_rows(), shape.width());
        let same = shape.extents().to_vec();
        let (stored, layout, edit) = match *conversion {
            Conversion::None => (same, Layout::Same, None),
            Conversion::Widen => (same, Layout::Same, Some(Edit::Widen)),
            Conversion::PlusOne => (same, Layout::Same, Some(Edit::PlusOne)),
            Conversion::Permute { head_dim } if shape.is_vector() => {
                (same, Layout::Same, Some(Edit::Reorder(Layout::Permuted { head_dim })))
            }
            Conversion::Permute { head_dim } => (same, Layout::Permuted { head_dim }, None),
            Conversion::Transpose => {
                let whole = Slice { height, offset: 0, stride: width };
                (vec![width, height], Layout::Transposed(whole), None)
            }
            Conversion::Slice { offset, stride, transposed } => {
                let slice = Slice { height, offset, stride };
                match transposed {
                    true => (vec![matrices * stride, height], Layout::Transposed(slice), None),
                    false => (vec![matrices * stride, width], Layout::Slice(slice), None),
                }
            }
            Conversion::Experts { ref stacked, part, parts } => {
                let names = ["", ".weight"].map(|end| format!("{}{stacked}{end}", self.prefix));
                let Some(stacked) = names.into_iter().find(|it| self.parts.contains_key(it)) else {
                    return self.separate_experts(name, shape);
                };
                let slice = Slice { height, offset: part * height, stride: parts * height };
                let layout = if parts == 1 { Layout::Same } else { Layout::Slice(slice) };
                let part = self.take(stacked, &[matrices, slice.stride, width])?;
                return Some(Origin::new(shape, vec![part], layout, None));
            }
        };
        self.take(name.into(), &stored).map(|part| Origin::new(shape, vec![part], layout, edit))
    }

    fn separate_experts(&mut self, name: &str, shape: Shape) -> Option<Origin> {
        let height = shape.matrix_rows();
        // With more experts than tensors, some are absent: there is no need to name them all.
        let parts: Vec<_> = (0..shape.matrices().min(self.parts.len() + 1))
            .map(|expert| {
                self.take(name.replace('#', &expert.to_string()), &[height, shape.width()])
            })
            .collect();
        let parts = parts.into_iter().collect::<Option<Vec<_>>>()?;
        if let Some(odd) = parts.iter().find(|it| it.node.encoding() != parts[0].node.encoding()) {
            self.unfit
                .push(format!("`{}` has a different type from `{}`", odd.name, parts[0].name));
        }
        Some(Origin::new(shape, parts, Layout::Experts { height }, None))
    }

    /// Converts a bias that llama.cpp has a place for. One that is not zero must be used by both
    /// llama.cpp and transformers, or by neither.
    fn bias(&mut self, weight: &Param, name: String) -> Result<()> {
        if !self.parts.contains_key(&name) && weight.bias != Presence::Required {
            return Ok(());
        }
        let conversion = match weight.conversion {
            Conversion::Permute { .. } => &weight.conversion,
            _ => &Conversion::Widen,
        };
        let Some(origin) = self.origin(&name, Shape::new(vec![weight.outputs()])?, conversion)
        else {
            return Ok(());
        };
        let rule = self.architecture.biases.iter().find(|(part, _)| name.contains(part));
        let is_loaded = match rule {
            Some((_, flag)) => flag.map_or(Ok(true), |flag| self.config.flag(flag))?,
            None => false,
        };
        let gguf = weight.bias_name();
        if is_loaded != gguf.is_some()
            && origin.loaded.rows(0..1)?.values.iter().any(|&it| it != 0.0)
        {
            let problem = match is_loaded {
                true => "llama.cpp has no place in this architecture for",
                false => "with this config.json, transformers ignores",
            };
            let setting = rule.and_then(|rule| rule.1).unwrap_or("bias");
            self.odd_biases.entry((setting, problem)).or_default().push(format!("`{name}`"));
        }
        self.made.extend(gguf.map(|gguf| (gguf, origin)));
        Ok(())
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
        } else if !floats.contains(&node.encoding())
            && node.encoding() != Encoding::Ggml(GgmlType::MXFP4)
        {
            self.unfit.push(format!("`{name}` is {} instead of F32, F16 or BF16", node.encoding()));
        } else {
            return Some(Part { name, node });
        }
        None
    }

    /// Skips the tensors outside the language model, as transformers does: a value head, an image
    /// encoder, draft layers. An unknown tensor inside it may change the result, and is an error.
    fn account_for_the_rest(&mut self, n_layers: usize) -> Result<()> {
        let layers = format!("{}{}.", self.prefix, self.architecture.naming.layers);
        let drafts = n_layers..n_layers + self.config.count_or_zero("num_nextn_predict_layers")?;
        let is_extra = |name: &str| match name.strip_prefix(&layers) {
            Some(rest) => {
                let number = rest.split('.').next().and_then(|number| number.parse().ok());
                number.is_some_and(|number| drafts.contains(&number))
            }
            None => {
                self.prefix.is_empty()
                    || !name.starts_with(self.prefix)
                    || VISION.iter().any(|part| name.contains(part))
            }
        };
        let is_buffer = |name: &str| BUFFERS.iter().any(|end| name.ends_with(end));
        let rest = self.parts.keys().filter(|name| !self.used.contains(*name) && !is_buffer(name));
        // When weights are missing, the unused tensors may be those weights under other names.
        let (extra, unknown): (Vec<_>, Vec<_>) =
            rest.partition(|name| self.absent.is_empty() && is_extra(name));
        let [extra, unknown] =
            [extra, unknown].map(|names| Vec::from_iter(names.iter().map(|it| format!("`{it}`"))));
        let lists = [("absent: ", &self.absent), ("", &self.unfit), ("unknown: ", &unknown)];
        let lines: Vec<_> = (lists.into_iter().filter(|(_, items)| !items.is_empty()))
            .map(|(label, items)| format!("{label}{}", some_of(items)))
            .collect();
        if !lines.is_empty() {
            return Err(fault!("the weights do not fit config.json:\n{}", lines.join("\n")));
        }
        if !extra.is_empty() {
            let names = some_of(&extra);
            self.warnings.push(fault!("left out, since not part of the text model: {names}"));
        }
        for ((setting, problem), names) in &self.odd_biases {
            self.model.differ(setting, fault!("`{setting}`: {problem} {}", some_of(names)));
        }
        Ok(())
    }
}
