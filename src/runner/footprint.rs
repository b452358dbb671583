//! The time, memory and disk that running some parts of a network takes.

use std::ops::Range;

use super::Network;
use super::experts::LOT;
use super::loading::resident;
use crate::flow::{Memory, TaskSpec};
use crate::nn::{Kind, Module, Param};

/// Rough nanoseconds to apply one weight to one token, and to load it.
const PRODUCT_COST: f64 = 0.015;
const LOADING_COST: f64 = 1.5;

/// What a run holds to its end for each input channel of each matrix: its sums, its importance, and the
/// factors of `equalize`.
const CHANNEL_BYTES: usize = 24;

/// The tokens whose logits a thread holds at once.
pub(crate) const BAND: usize = 128;

/// The sizes of some matrices, in values.
#[derive(Default)]
struct Sizes {
    weights: usize,
    /// Those that go in and come out for one token.
    activations: usize,
    widest: usize,
}

impl Sizes {
    /// Takes up to `most` matrices of each stack.
    fn of(params: Vec<&Param>, most: usize) -> Self {
        let mut sizes = Self::default();
        for param in params.into_iter().filter(|it| it.kind == Kind::Matrix) {
            let count = param.matrices().min(most);
            sizes.weights += count * param.outputs() * param.inputs();
            sizes.activations += count * (param.outputs() + param.inputs());
            sizes.widest = sizes.widest.max(param.inputs());
        }
        sizes
    }

    /// The bytes of a thread that loads them, or that takes these tokens through them.
    fn each(&self, tokens: usize, is_backward: bool) -> usize {
        let working = if is_backward { 7 } else { 4 } * tokens * self.activations;
        working.max(4096 * self.widest)
    }
}

impl Network {
    /// For a task that takes this many tokens through these parts, with a checkpoint after each.
    pub fn task_spec(
        &self,
        name: String,
        phase: &'static str,
        tokens: usize,
        parts: Range<usize>,
    ) -> TaskSpec {
        TaskSpec {
            name,
            phase,
            needs: self.needs(),
            cost: self.cost(tokens, parts.clone()),
            memory: self.memory(tokens, parts, false),
            scratch: 2 * self.state_bytes(tokens),
            ..TaskSpec::default()
        }
    }

    pub fn state_bytes(&self, tokens: usize) -> usize {
        4 * tokens * self.state_width()
    }

    /// Rough nanoseconds of a forward pass through the blocks among these parts.
    fn cost(&self, tokens: usize, parts: Range<usize>) -> f64 {
        let of_block = |block| {
            let own = Sizes::of(resident(block), usize::MAX).weights;
            let [loaded, used] = block.moe().map_or([0; 2], |moe| {
                let one = Sizes::of(moe.experts.params(), 1).weights;
                [moe.n_experts() * one, moe.top_k() * one]
            });
            LOADING_COST * (own + loaded) as f64
                + PRODUCT_COST * (own + used) as f64 * tokens as f64
        };
        parts.filter_map(|part| self.tower.blocks.get(part)).map(of_block).sum()
    }

    /// Rough nanoseconds to compute the logits of this many tokens.
    pub fn head_cost(&self, tokens: usize) -> f64 {
        let weights = if self.is_pooled() { 0 } else { self.vocabulary() * self.hidden() };
        weights as f64 * (LOADING_COST + PRODUCT_COST * tokens as f64)
    }

    /// Of a pass through the blocks among these parts. A weight takes two bytes, and two more for
    /// its transpose or its remainder.
    pub fn memory(&self, tokens: usize, parts: Range<usize>, is_backward: bool) -> Memory {
        let states = self.state_bytes(tokens);
        let of_block = |block| {
            let own = Sizes::of(resident(block), usize::MAX);
            let expert = block.moe().map(|moe| Sizes::of(moe.experts.params(), 1));
            let copies = if expert.is_some() { 3 } else { 1 } * (1 + usize::from(is_backward));
            let expert = expert.unwrap_or_default();
            Memory {
                fixed: 4 * (own.weights + expert.weights) + copies * states,
                each: own.each(self.context, is_backward).max(expert.each(LOT, is_backward)),
            }
        };
        let blocks = parts.filter_map(|part| self.tower.blocks.get(part));
        blocks.map(of_block).fold(Memory::fixed(2 * states), Memory::max) + self.held_memory()
    }

    /// Of the results that stay in memory beside every later task. It counts only with many experts.
    pub fn held_memory(&self) -> Memory {
        let shapes = self.matrices().map(|index| self.model.tensors[index].shape());
        Memory::fixed(shapes.map(|it| CHANNEL_BYTES * it.matrices() * it.width()).sum())
    }

    /// Of one slice of the head at work.
    pub fn head_memory(&self, is_backward: bool) -> Memory {
        let rows = if self.is_pooled() { 0 } else { self.slices()[0].len() };
        let factor = 1 + usize::from(is_backward);
        Memory { fixed: factor * 2 * rows * self.hidden(), each: (factor + 1) * 4 * BAND * rows }
    }
}
