//! Gives a checkpoint's tensors GGUF's names and layout, as params describe them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::arch::config::Config;
use crate::arch::{Architecture, Keys};
use crate::error::{Fault, Result};
use crate::flow::Node;
use crate::model::{Model, Origin, Part, Tensor};
use crate::nn::{Edit, Layout, OUTSIDE, Param, Presence, Source, bias_of};
use crate::quant::{Encoding, GgmlType};
use crate::tensor::{Pieces, Shape};

/// What may come before a name that lacks the text model's prefix.
const OUTER_PREFIXES: [&str; 3] = ["", "language_model.", "model."];

pub(super) struct Converter<'a> {
    pub architecture: &'a Architecture,
    pub config: &'a Config,
    pub model: Model,
    pub warnings: Vec<Fault>,
    /// The checkpoint's tensors by name.
    pub parts: BTreeMap<String, Node>,
    /// The prefix of the text model's tensors.
    pub prefix: &'a str,
    pub used: BTreeSet<String>,
    /// The converted tensors, by GGUF name.
    pub made: BTreeMap<String, Origin>,
    pub absent: Vec<String>,
    pub unfit: Vec<String>,
    /// The biases that only one of llama.cpp and transformers would use, by config key and reason.
    pub odd_biases: BTreeMap<(&'a str, &'static str), Vec<String>>,
}

impl<'a> Converter<'a> {
    pub fn new(
        architecture: &'a Architecture,
        config: &'a Config,
        parts: BTreeMap<String, Node>,
        mut keys: Keys<'_>,
    ) -> Result<Self> {
        let has_layers = |prefix: &&&str| {
            let layers = format!("{prefix}{}.", architecture.naming.layers);
            parts.keys().any(|name| name.starts_with(&layers))
        };
        let prefix =
            architecture.prefixes.iter().find(has_layers).unwrap_or(&architecture.prefixes[0]);
        let (warnings, consumed) =
            (std::mem::take(&mut keys.warnings), std::mem::take(&mut keys.consumed));
        let (mut model, (made, absent, unfit, odd_biases)) =
            (super::model_of(keys)?, Default::default());
        model
            .unconverted
            .extend(consumed.iter().map(|name| Tensor::new(name, parts[name].clone())));
        let used = consumed.into_iter().collect();
        #[rustfmt::skip]
        let converter = Self {
            architecture, config, model, warnings, parts, prefix, used, made, absent, unfit, odd_biases,
        };
        Ok(converter)
    }

    /// The model, with its tensors sorted by checkpoint name as in llama.cpp's converter.
    pub fn finish(self) -> (Model, Vec<Fault>) {
        let Self { made, mut model, warnings, .. } = self;
        let mut ordered = Vec::from_iter(&made);
        ordered.sort_by_key(|(_, origin)| &origin.parts[0].name);
        model.tensors.extend(ordered.into_iter().map(|(name, origin)| Tensor {
            checkpoint_name: Some(origin.parts[0].name.clone()),
            ..Tensor::new(name, origin.loaded.clone())
        }));
        model.origins = Arc::new(made);
        (model, warnings)
    }

    /// Each whole name that a param may have, with its layout there.
    fn spellings(&self, param: &Param) -> Vec<Source> {
        let spell = |source: &Source| {
            let is_outside = source.name.starts_with(OUTSIDE);
            let prefixes =
                if is_outside { &OUTER_PREFIXES[..] } else { std::slice::from_ref(&self.prefix) };
            let with = |prefix: &&str| {
                let whole = |name: &str| format!("{prefix}{}", name.trim_start_matches(OUTSIDE));
                Source {
                    name: Vec::from_iter(source.name.split('|').map(whole)).join("|"),
                    ..source.clone()
                }
            };
            prefixes.iter().map(with).collect::<Vec<_>>()
        };
        param.sources.iter().flat_map(spell).collect()
    }

    /// The first spelling that the checkpoint has, in the right shape if there is one.
    pub fn find(&self, param: &Param) -> Option<Source> {
        let first = |it: &Source| self.parts.get(&it.name.split('|').next()?.replace('#', "0"));
        let spellings = self.spellings(param).into_iter().filter(|it| first(it).is_some());
        spellings
            .min_by_key(|it| first(it).is_some_and(|node| !node.shape().is_like(&it.layout.stored)))
    }

    pub fn convert_all<'p>(&mut self, params: impl IntoIterator<Item = &'p Param>) -> Result<()> {
        params.into_iter().filter(|it| !it.sources.is_empty()).try_for_each(|it| self.convert(it))
    }

    pub fn convert(&mut self, param: &Param) -> Result<()> {
        let source = match (self.find(param), param.presence) {
            (None, Presence::Optional | Presence::Idle) => return Ok(()),
            (Some(Source { name, .. }), Presence::Idle) => {
                self.used.extend(bias_of(&name).into_iter().chain([name]));
                return Ok(());
            }
            (found, _) => found.unwrap_or_else(|| self.spellings(param).swap_remove(0)),
        };
        let origin = self.origin(&source, &param.shape, param.edit)?;
        self.made.extend(origin.map(|origin| (param.name.clone(), origin)));
        self.bias(param, &source)
    }

    /// Absent if a part is absent or unfit, which is then noted.
    fn origin(&mut self, source: &Source, shape: &[usize], edit: Edit) -> Result<Option<Origin>> {
        let (Source { name, layout }, mut shape) = (source, shape.to_vec());
        // With more parts than tensors, some are absent: there is no need to name them all.
        let numbered = (0..=self.parts.len()).map(|number| name.replace('#', &number.to_string()));
        let (layouts, rounds): (Vec<_>, _) = if name.contains('|') {
            let half = |name: &str| (name.to_owned(), Layout::same(&[shape[0], shape[1] / 2]));
            (name.split('|').map(half).collect(), shape[0])
        } else if name.contains('#') && shape.len() == 3 {
            (numbered.take(shape[0]).map(|name| (name, layout.of_one_matrix())).collect(), 1)
        } else if name.contains('#') {
            let shards =
                numbered.map_while(|name| Some((self.parts.get(&name)?.shape().rows(), name)));
            let shards: Vec<_> = shards.collect();
            let rows = shards.iter().map(|shard| shard.0).sum();
            if rows < shape[0] {
                self.absent.push(format!("`{}`", name.replace('#', &shards.len().to_string())));
                return Ok(None);
            }
            shape[0] = rows;
            (
                shards
                    .into_iter()
                    .map(|(rows, name)| (name, Layout::same(&[rows, shape[1]])))
                    .collect(),
                1,
            )
        } else {
            (vec![(name.clone(), layout.clone())], layout.matrices)
        };
        let parts: Vec<_> =
            layouts.iter().map(|(name, layout)| self.take(name, &layout.stored, edit)).collect();
        let Some(parts) = parts.into_iter().collect() else { return Ok(None) };
        let views = layouts.iter().enumerate().flat_map(|(part, (_, layout))| {
            layout.views().into_iter().map(move |view| (part, view))
        });
        let views: Vec<_> = views.collect();
        let rounds = if views.len() == 1 { 1 } else { rounds };
        Ok(Some(Origin::new(Shape::new(shape)?, parts, Pieces::new(views, rounds), edit)))
    }

    /// Converts a bias that llama.cpp has a place for. One that is not zero must be used by both
    /// llama.cpp and transformers, or by neither.
    fn bias(&mut self, weight: &Param, source: &Source) -> Result<()> {
        // A stack of experts that is no module has its bias beside it, as `down_proj_bias`.
        let beside = format!("{}_bias", source.name.trim_end_matches(".weight"));
        let is_beside = weight.shape.len() == 3 && self.parts.contains_key(&beside);
        let Some(name) = is_beside.then_some(beside).or(bias_of(&source.name)) else {
            self.absent.extend(
                (weight.bias == Presence::Required).then(|| format!("`{}_bias`", source.name)),
            );
            return Ok(());
        };
        // In a tower each bias is a param, and DeepSeek-V4 names the selection bias like the router's.
        let is_spoken_for = self.used.contains(&name) && weight.bias == Presence::Never;
        if is_spoken_for
            || !self.parts.contains_key(&name.replace('#', "0"))
                && weight.bias != Presence::Required
        {
            return Ok(());
        }
        let shape = weight.bias_shape();
        let layout =
            if weight.shape.len() == 1 { Layout::same(shape) } else { source.layout.of_bias() };
        let stacked = [shape, &[1]].concat();
        let as_stored = if name.contains('#') { &stacked } else { shape };
        let Some(origin) =
            self.origin(&Source { name: name.clone(), layout }, as_stored, Edit::None)?
        else {
            return Ok(());
        };
        let origin = Origin::new(
            Shape::new(shape.into())?,
            origin.parts,
            Pieces::clone(&origin.pieces),
            Edit::Widen,
        );
        let rule = self.architecture.biases.iter().find(|(part, _)| name.contains(part));
        let is_loaded = match rule {
            Some((_, flag)) => flag.map_or(Ok(true), |flag| self.config.flag(flag))?,
            None => false,
        };
        let (gguf, rows) = (weight.bias_name(), 0..origin.loaded.shape().rows());
        if is_loaded != gguf.is_some()
            && origin.loaded.rows(rows)?.values.iter().any(|&it| it != 0.0)
        {
            let problem = match is_loaded {
                true => "llama.cpp has no place in this architecture for",
                false => "with this config.json, transformers ignores",
            };
            let setting = rule.and_then(|rule| rule.1).unwrap_or("bias");
            self.odd_biases.entry((setting, problem)).or_default().push(format!("`{name}`"));
        } else if is_loaded && gguf.is_none() {
            // It is all zeros, and a checkpoint without it would not be whole.
            let parts = origin.parts.iter().map(|it| Tensor::new(&it.name, it.node.clone()));
            self.model.unconverted.extend(parts);
        }
        self.made.extend(gguf.map(|gguf| (gguf, origin)));
        Ok(())
    }

    /// The tensor of this name, or else a note of what is wrong with it.
    fn take(&mut self, name: &str, extents: &[usize], edit: Edit) -> Option<Part> {
        use GgmlType::{BF16, F16, F32, I32, I64, MXFP4};
        let Some(node) = self.parts.get(name).cloned() else {
            self.absent.push(format!("`{name}`"));
            return None;
        };
        self.used.insert(name.into());
        let (kinds, wanted) = match edit {
            Edit::Indices => (&[I32, I64][..], "I32 or I64"),
            _ => (&[F32, F16, BF16, MXFP4][..], "F32, F16 or BF16"),
        };
        if !node.shape().is_like(extents) {
            self.unfit.push(format!("`{name}` is {} instead of {extents:?}", node.shape()));
        } else if !kinds.iter().any(|&kind| node.encoding() == Encoding::Ggml(kind)) {
            self.unfit.push(format!("`{name}` is {} instead of {wanted}", node.encoding()));
        } else {
            return Some(Part { name: name.into(), node });
        }
        None
    }
}
