//! Who feeds whom: an architecture's wiring, bound to a model's tensors.

use std::collections::{BTreeMap, BTreeSet};

use super::Model;
use crate::arch::{self, Wiring};
use crate::error::{Fault, Result, fault, some_of};

/// A set of channels that some matrices read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    /// The residual stream after a norm.
    Normed,
    /// The attention heads' values.
    Values,
    /// The inside of a gated feed-forward layer.
    Hidden,
}

/// One space, with the indices of the tensors on both sides of it.
#[derive(Clone)]
pub(crate) struct Link {
    pub space: Space,
    /// Matrices whose columns read the channels.
    pub consumers: Vec<usize>,
    /// A weight, then its bias if it has one. The channels are a matrix's last rows, or a vector's
    /// last elements, and are linear in them.
    pub producers: Vec<usize>,
    /// How many there are, for each expert.
    pub channels: usize,
    /// Consumers read runs of this many channels, each run `readers` times over: query heads share
    /// key-value heads.
    pub run: usize,
    readers: usize,
}

impl Link {
    /// The channel that a consumer's column reads.
    pub fn channel(&self, column: usize) -> usize {
        column / (self.run * self.readers) * self.run + column % self.run
    }
}

pub(crate) struct Wires {
    pub wiring: Wiring,
    /// The last is the final norm's. With a tied head it has no consumer.
    pub links: Vec<Link>,
    pub embedding: usize,
    /// The weights and biases whose rows are added to the residual stream.
    pub writers: Vec<usize>,
}

/// Tensors that no change of these spaces touches.
#[rustfmt::skip]
const BYSTANDERS: &[&str] = &[
    "attn_q_norm", "attn_k_norm", "post_attention_norm", "post_ffw_norm", "position_embd",
    "rope_freqs", "rope_factors_long", "rope_factors_short",
];

impl Wires {
    /// Fails unless every tensor has a known place, since a change must reach all that it affects.
    pub fn of(model: &Model) -> Result<Self> {
        let wiring = arch::of(model).ok_or_else(|| unknown(model))?.wiring;
        let indices = model.tensors.iter().enumerate();
        let unplaced = indices.map(|(index, tensor)| (tensor.name.as_str(), index)).collect();
        let mut finder = Finder { model, unplaced };
        let (mut links, mut writers) = (Vec::new(), Vec::new());
        let layer_of = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse().ok();
        let layers: BTreeSet<usize> =
            model.tensors.iter().filter_map(|tensor| layer_of(&tensor.name)).collect();
        for layer in layers {
            let mut part = |names: &[&str]| finder.part(&format!("blk.{layer}."), names);
            let (attention_norm, feed_forward_norm) = (part(&["attn_norm"])?, part(&["ffn_norm"])?);
            let (value, output) = (part(&["attn_v", "attn_qkv"])?, part(&["attn_output"])?);
            let (up, down) =
                (part(&["ffn_up", "ffn_up_exps"])?, part(&["ffn_down", "ffn_down_exps"])?);
            let mut with = |first: usize, names: &[&str]| -> Vec<_> {
                let others =
                    names.iter().filter_map(|name| finder.optional(&format!("blk.{layer}.{name}")));
                std::iter::once(first).chain(others.map(|part| part[0])).collect()
            };
            let attention = with(value[0], &["attn_q", "attn_k"]);
            let feed_forward = with(up[0], &["ffn_gate", "ffn_gate_exps", "ffn_gate_inp"]);
            links.push(finder.link(Space::Normed, attention, attention_norm, false)?);
            links.push(finder.link(Space::Values, vec![output[0]], value, wiring.fused_qkv)?);
            links.push(finder.link(Space::Normed, feed_forward, feed_forward_norm, false)?);
            if wiring.gated {
                links.push(finder.link(Space::Hidden, vec![down[0]], up, wiring.fused_gate_up)?);
            }
            writers.extend(output.into_iter().chain(down));
        }
        let (embedding, norm) =
            (finder.part("", &["token_embd"])?[0], finder.part("", &["output_norm"])?);
        let head = finder.optional("output").map(|part| part[0]);
        links.push(finder.link(Space::Normed, head.into_iter().collect(), norm, false)?);
        finder.finish()?;
        Ok(Self { wiring, links, embedding, writers })
    }
}

fn unknown(model: &Model) -> Fault {
    let fault = match model.architecture_name() {
        Some(name) => {
            fault!("pipe does not know which tensors feed which in the architecture `{name}`")
        }
        None => fault!("the model names no architecture, so which tensors feed which is unknown"),
    };
    fault.hint(format!("leave this stage out; it works on {}", arch::names()))
}

struct Finder<'a> {
    model: &'a Model,
    unplaced: BTreeMap<&'a str, usize>,
}

impl Finder<'_> {
    /// A weight, and its bias if it has one.
    fn optional(&mut self, stem: &str) -> Option<Vec<usize>> {
        let weight = self.unplaced.remove(format!("{stem}.weight").as_str())?;
        Some(
            std::iter::once(weight)
                .chain(self.unplaced.remove(format!("{stem}.bias").as_str()))
                .collect(),
        )
    }

    fn part(&mut self, prefix: &str, names: &[&str]) -> Result<Vec<usize>> {
        let found = names.iter().find_map(|name| self.optional(&format!("{prefix}{name}")));
        found.ok_or_else(|| {
            fault!("the model lacks `{prefix}{}.weight`, which its architecture has", names[0])
        })
    }

    fn link(
        &self,
        space: Space,
        consumers: Vec<usize>,
        producers: Vec<usize>,
        fused: bool,
    ) -> Result<Link> {
        let tensor = |index: &usize| &self.model.tensors[*index];
        let width = tensor(consumers.first().unwrap_or(&producers[0])).shape().width();
        let (heads, shared_heads) = if space == Space::Values { self.heads()? } else { (1, 1) };
        let (run, channels) = (width / heads, width / heads * shared_heads);
        let experts = |index: &usize| tensor(index).shape().matrices();
        let produces = |index: &usize| {
            let outputs = tensor(index).outputs();
            let paired = if space == Space::Hidden { experts(&consumers[0]) } else { 1 };
            (outputs == channels || fused && outputs > channels && outputs.is_multiple_of(run))
                && experts(index) == paired
        };
        let consumes = |index: &usize| {
            tensor(index).shape().width() == width && tensor(index).shape().rows() > 0
        };
        if run > 0
            && run * heads == width
            && consumers.iter().all(consumes)
            && producers.iter().all(produces)
        {
            return Ok(Link {
                space,
                consumers,
                producers,
                channels,
                run,
                readers: heads / shared_heads,
            });
        }
        let shapes: Vec<_> = producers
            .iter()
            .chain(&consumers)
            .map(tensor)
            .map(|tensor| format!("`{}` {}", tensor.name, tensor.shape()))
            .collect();
        Err(fault!(
            "these tensors' shapes do not fit each other and the model's keys: {}",
            some_of(&shapes)
        ))
    }

    /// The numbers of query heads and of key-value heads.
    fn heads(&self) -> Result<(usize, usize)> {
        let heads = self.model.hyperparameter("attention.head_count").unwrap_or(0);
        let shared = self.model.hyperparameter("attention.head_count_kv").unwrap_or(heads);
        if heads == 0 || !heads.is_multiple_of(shared) {
            return Err(fault!(
                "the model's keys give no one number of attention heads that its key-value heads divide"
            ));
        }
        Ok((heads, shared))
    }

    fn finish(self) -> Result<()> {
        let bystander = |name: &str| name.split('.').any(|part| BYSTANDERS.contains(&part));
        let strangers: Vec<_> = self
            .unplaced
            .keys()
            .filter(|name| !bystander(name))
            .map(|name| format!("`{name}`"))
            .collect();
        if strangers.is_empty() {
            return Ok(());
        }
        let fault = fault!(
            "the architecture has no place for {}, so a change might alter what the model computes",
            some_of(&strangers)
        );
        Err(fault.hint("leave this stage out"))
    }
}
