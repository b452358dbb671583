//! What the loader of a folder admits: which matrices it takes quantized, in which groups, and
//! which must share a type.

use std::collections::{BTreeMap, HashMap};

use super::choice::Choice;
use super::eligible::exemption;
use crate::arch::dialect::{self, Dialect, Vllm};
use crate::arch::role::is_experts;
use crate::error::{Fault, Result, fault};
use crate::model::{Model, Place, Tensor};
use crate::quant::{Encoding, GgmlType, Loader, Numbers, Scheme};

/// Zero points are packed eight rows to a word, and vLLM's kernels take no fewer.
const ROW_MULTIPLE: usize = 8;

pub(crate) struct Limits {
    pub loader: Loader,
    pub(super) dialect: Box<dyn Dialect>,
    pub(super) float: GgmlType,
    /// The name of each matrix's set.
    set_names: HashMap<String, String>,
    sets: HashMap<String, Set>,
}

/// Matrices that are one module in the runtime.
struct Set {
    exemption: Option<&'static str>,
    /// The largest power of two that they can all have as a group.
    group: usize,
    has_whole_blocks: bool,
}

impl Limits {
    /// Fails if the loader could not load the model.
    pub fn of(model: &Model, loader: Loader) -> Result<Self> {
        let dialect = dialect::of(loader, model.checkpoint_config(loader)?)?;
        let (mut set_names, mut sets) = (HashMap::new(), HashMap::new());
        for tensor in model.tensors.iter().filter(|it| it.shape().extents().len() > 1) {
            let (name, width) = (&tensor.name, tensor.shape().width());
            let place = Place::of(model, tensor, &*dialect, true);
            let module = place.as_ref().map_or(name, |it| &it.parts[0].0).clone();
            let set_name = dialect.fused_set(name).unwrap_or(module);
            let new = Set { exemption: None, group: Scheme::BLOCK, has_whole_blocks: true };
            let set = sets.entry(set_name.clone()).or_insert(new);
            set_names.insert(name.clone(), set_name);
            let own = exemption(tensor, model)
                .map(|_| "a part of a module that stays float")
                .or(model.is_draft(tensor).then_some("a draft layer, in a folder"))
                .or_else(|| dialect.exemption(name));
            set.exemption = set.exemption.or(own);
            let rows = place.as_ref().map_or(1, |it| it.parts[0].1.matrix_rows());
            let has_rows = loader == Loader::Mlx || rows.is_multiple_of(ROW_MULTIPLE);
            let keeps =
                |group| has_rows && place.as_ref().is_some_and(|it| it.keeps_groups(group, width));
            while set.group > 1 && !keeps(set.group) {
                set.group /= 2;
            }
            set.has_whole_blocks &= rows.is_multiple_of(Scheme::BLOCK) || Vllm::ends_module(name);
        }
        Ok(Self { loader, dialect, float: model.float_type(), set_names, sets })
    }

    /// Tensors with the same name here must have the same type.
    pub(super) fn set_name<'a>(&'a self, tensor: &'a Tensor) -> &'a str {
        self.set_names.get(&tensor.name).unwrap_or(&tensor.name)
    }

    /// The same for a target, which keeps to what transformers loads too: one scheme for all experts.
    pub(super) fn tie<'a>(&'a self, tensor: &'a Tensor) -> &'a str {
        if self.loader == Loader::Vllm && is_experts(&tensor.name) {
            ""
        } else {
            self.set_name(tensor)
        }
    }

    pub(super) fn exemption(&self, tensor: &Tensor) -> Option<&'static str> {
        self.sets.get(self.set_name(tensor))?.exemption
    }

    /// What a preset asks of a tensor, and why.
    pub(super) fn in_preset(&self, tensor: &Tensor, scheme: Scheme) -> (Scheme, &'static str) {
        let is_mxfp4 = tensor.node.encoding() == Encoding::Ggml(GgmlType::MXFP4);
        if is_mxfp4 && scheme.loader == Loader::Mlx && scheme.bits() >= 4 {
            (scheme.as_mxfp4(), ": MXFP4 stays as it is")
        } else if self.dialect.needs_8_bits(&tensor.name) {
            (Scheme { numbers: Numbers::Biased(8), ..scheme }, ": 8 bits, as mlx-lm gives it")
        } else {
            (scheme, "")
        }
    }

    /// A type as the folder would have it. All its matrices have one float type.
    pub(super) fn restated(&self, asked: Encoding) -> Encoding {
        match asked {
            Encoding::Scheme(scheme) => Encoding::Scheme(Scheme { float: self.float, ..scheme }),
            _ if asked.is_quantized() => asked,
            _ => Encoding::Ggml(self.float),
        }
    }

    /// The type itself if it fits the tensor's whole set, or else its fallback.
    pub(super) fn fitting(&self, asked: Encoding, tensor: &Tensor) -> Encoding {
        let (asked, set) = (self.restated(asked), self.sets.get(self.set_name(tensor)));
        let Some(scheme) = asked.scheme() else { return asked };
        let fits = |it: &Scheme| {
            set.is_some_and(|set| {
                it.multiple() <= set.group
                    && (it.numbers != Numbers::Fp8Block || set.has_whole_blocks)
            })
        };
        scheme.with_fallbacks().find(fits).map_or(Encoding::Ggml(self.float), Encoding::Scheme)
    }

    /// What would keep the loader from loading these types.
    pub fn faults(&self, choices: &[Choice<'_>]) -> Vec<Fault> {
        let is_foreign = |it: &&Choice<'_>| {
            it.encoding.is_quantized()
                && it.encoding.scheme().is_none_or(|it| it.loader != self.loader)
        };
        if let Some(odd) = choices.iter().find(is_foreign) {
            let (name, format) = (&odd.tensor.name, self.loader.format());
            let fault =
                fault!("`{name}` would be {}, in a model of {format}'s types", odd.encoding);
            return vec![
                fault.hint("give each format a `quantize` stage of its own").at(odd.key()),
            ];
        }
        let mut firsts = BTreeMap::new();
        let clash = choices.iter().find_map(|choice| {
            let first: &Choice<'_> = firsts.entry(self.set_name(choice.tensor)).or_insert(choice);
            (first.encoding.scheme() != choice.encoding.scheme()).then_some([first, choice])
        });
        let fault = |[one, other]: [&Choice<'_>; 2]| {
            let [first, second] =
                [one, other].map(|it| format!("`{}` ({})", it.tensor.name, it.encoding));
            let runtime = if self.loader == Loader::Mlx { "mlx-lm" } else { "vLLM" };
            let key = if one.key().starts_with("/rules") { one.key() } else { other.key() };
            fault!("{runtime} has {first} and {second} in one module, so they must share a type")
                .hint("let the rule match all of that module's matrices")
                .at(key)
        };
        clash.map(fault).into_iter().collect()
    }

    pub fn warning(&self, choices: &[Choice<'_>]) -> Option<Fault> {
        let is_tied = |it: &&Choice<'_>| {
            self.tie(it.tensor).is_empty() && self.exemption(it.tensor).is_none()
        };
        let mut experts = choices.iter().filter(is_tied);
        let first = experts.next()?.encoding;
        let other = experts.find(|it| it.encoding != first)?.encoding;
        let fault = fault!(
            "experts are both {first} and {other}: vLLM loads that, and transformers does not"
        );
        Some(fault.at("/rules"))
    }
}
