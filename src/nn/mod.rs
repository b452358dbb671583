//! The modules that architectures are made of.
//!
//! A module is built from a model's GGUF keys. It lists its tensors, computes its forward pass on a
//! tape, and says which of its tensors feed which. Conversion, shape checks, calibration, gradients,
//! equalizing and fused rotation all derive from those three.

mod attention;
mod block;
mod branches;
mod classifier;
mod compressed_attention;
mod compressor;
mod delta;
mod hparams;
mod hyper;
mod indexer;
mod joined;
mod kda;
mod layout;
mod lookup;
mod low_rank_hyper;
mod mamba;
mod mla;
mod mlp;
mod moe;
mod naming;
mod ngrams;
mod norm;
mod param;
mod pass;
mod per_layer;
mod rope;
mod router;
mod short_conv;
mod tower;
mod wiring;

pub(crate) use attention::{Attention, QkNorm, Temperature};
pub(crate) use block::Block;
pub(crate) use branches::{Normed, Parallel};
pub(crate) use classifier::{CLASSIFIER, Pooling};
pub(crate) use compressed_attention::CompressedAttention;
pub(crate) use delta::{Delta, ValueHeads};
pub(crate) use hparams::{Hparams, Layer};
pub(crate) use hyper::{Collapse, Hyper, Streams};
pub(crate) use indexer::Selector;
use joined::Joined;
pub(crate) use kda::Kda;
pub(crate) use layout::Layout;
pub(crate) use lookup::Lookup;
pub(crate) use low_rank_hyper::LowRankHyper;
pub(crate) use mamba::Mamba2;
pub(crate) use mla::Mla;
pub(crate) use mlp::Mlp;
pub(crate) use moe::{Moe, Routing};
pub(crate) use naming::{Drafts, Naming, Stacks};
pub(crate) use ngrams::Ngrams;
pub(crate) use norm::Norm;
pub(crate) use param::{Edit, Kind, OUTSIDE, Param, Presence, Source, bias_of};
pub(crate) use pass::{Pass, Slot, Weights};
pub(crate) use per_layer::PerLayerInputs;
pub(crate) use rope::{ROPE_FACTORS, Rope, yarn_mscale, yarn_range};
pub(crate) use router::{Gating, Router};
pub(crate) use short_conv::ShortConv;
pub(crate) use tower::{EMBEDDING, Tower, Tying};
pub(crate) use wiring::{Channels, ScaleGroup, Space, Wiring};

use crate::autograd::Var;
pub(crate) use crate::autograd::{Activation, NormKind, RopeStyle};

/// A function of one sequence's states. Most compute what is added to the residual stream.
pub(crate) trait Module: Send + Sync {
    fn params(&self) -> Vec<&Param>;

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var;

    fn wiring(&self) -> Wiring<'_>;

    /// The layer of routed experts in it. A block has at most one.
    fn moe(&self) -> Option<&Moe> {
        None
    }

    /// For where blocks differ in their kind of module.
    fn boxed(self) -> Box<dyn Module>
    where
        Self: Sized + 'static,
    {
        Box::new(self)
    }
}

impl Module for Box<dyn Module> {
    fn params(&self) -> Vec<&Param> {
        (**self).params()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        (**self).forward(pass, input)
    }

    fn wiring(&self) -> Wiring<'_> {
        (**self).wiring()
    }

    fn moe(&self) -> Option<&Moe> {
        (**self).moe()
    }
}
