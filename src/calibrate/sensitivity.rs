//! How far an error in each matrix moves the model's predictions, from the Fisher information.
//!
//! With labels sampled from the model itself, and g the gradient of their log-likelihood at a
//! matrix's output, errors e in its rows cost a KL divergence of about ½·Σ g[row]²·(e[row]·x)² for
//! an input x. A row's error is proportional to its norm, so the sum over rows reduces to one
//! number per token. Tokens are treated as independent, which understates an error that attention
//! accumulates over many similar tokens.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use super::labels::first_gradients;
use super::reservoir::SAMPLES;
use super::split::Uses;
use super::tally::{Tally, output_spans};
use super::windows::{Boundary, Window, boundary_file};
use crate::autograd::Record;
use crate::error::Result;
use crate::flow::{Carry, Division, Measurement, Memory, TaskContext, TaskSpec, even_parts};
use crate::numeric::functions::dot;
use crate::numeric::matrix::Matrix;
use crate::numeric::simd::dispatch;
use crate::runner::{Batch, Hook, Network, Sequence};

/// Each sensitivity is the KL divergence per unit of relative squared error, for an error that is
/// spread evenly over the channels. All are by tensor index.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Sensitivities {
    pub products: BTreeMap<usize, Product>,
    /// The sensitivity of each table's lookup.
    pub lookups: BTreeMap<usize, f64>,
    /// The matrices whose Fisher information is stored.
    pub(super) fishers: BTreeSet<usize>,
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Product {
    pub sensitivity: f64,
    /// The busiest expert, whose tokens are sampled.
    pub expert: usize,
}

impl Sensitivities {
    pub(super) fn extend(&mut self, other: Self) {
        self.products.extend(other.products);
        self.lookups.extend(other.lookups);
        self.fishers.extend(other.fishers);
    }
}

/// One task for each window.
pub(super) fn tasks(
    network: &Arc<Network>,
    (all, uses): (&Batch, &[Uses]),
    windows: &[Window],
    division: Division,
) -> Vec<Measurement<Sensitivities>> {
    let used = Vec::from_iter((0..uses.len()).filter(|&at| uses[at].fisher || uses[at].samples));
    let descent = |window: &Window, share: Range<usize>| Descent {
        network: network.clone(),
        all: all.clone(),
        used: used[share.clone()].into(),
        first_seed: share.start,
        window: window.clone(),
        end: None,
        stored: Vec::new(),
        uses: None,
    };
    let of_share = |share: Range<usize>| {
        let name = format!("{}-from-{}", windows[0].name, share.start);
        let whole = Window { parts: network.parts(), name, turn: None, start: None };
        let stored = windows[1..].iter().map(|it| it.parts.start).collect();
        (Descent { stored, ..descent(&whole, share.clone()) }.task(), share)
    };
    let shared = match division {
        Division::Shared(count) => {
            even_parts(used.len(), count).into_iter().map(of_share).collect()
        }
        _ => Vec::new(),
    };
    let (uses, mut tasks) = (Vec::from_iter(used.iter().map(|&at| uses[at])), Vec::new());
    for window in windows.iter().rev() {
        let end = tasks.last().cloned().map(|later| Boundary {
            part: window.parts.end,
            tasks: if shared.is_empty() { vec![(later, 0..used.len())] } else { shared.clone() },
        });
        let stored = Vec::from_iter(window.turn.and(window.start.as_ref()).map(|it| it.part));
        let uses = Some(uses.clone());
        tasks.push(Descent { end, stored, uses, ..descent(window, 0..used.len()) }.task());
    }
    tasks.into_iter().rev().collect()
}

/// A backward pass of some sequences through a window.
struct Descent {
    network: Arc<Network>,
    /// The calibration's sequences, and the numbers of those that take part.
    all: Batch,
    used: Vec<usize>,
    first_seed: usize,
    window: Window,
    /// The gradients at the window's end, unless it has the head.
    end: Option<Boundary<Sensitivities>>,
    /// The parts before which the gradients are stored.
    stored: Vec<usize>,
    /// What each of its sequences serves. Without it, only the gradients are wanted.
    uses: Option<Vec<Uses>>,
}

impl Descent {
    /// More labels cost little. Only the first positions are left out, which have no context.
    fn batch(&self) -> Batch {
        let labelled =
            |it: &Sequence| Sequence::new(it.tokens.clone(), |at| at >= it.tokens.len() / 8);
        self.used.iter().map(|&at| labelled(&self.all.sequences()[at])).collect()
    }

    fn task(self) -> Measurement<Sensitivities> {
        self.spec().task(move |context| self.measure(context))
    }

    fn spec(&self) -> TaskSpec {
        let (network, parts, tokens) = (&self.network, &self.window.parts, self.batch().n_tokens());
        let mut spec = self.window.task_spec("sensitivity", network, tokens);
        spec.needs.extend(self.end.iter().flat_map(Boundary::needs));
        let has_fisher = self.uses.iter().flatten().any(|it| it.fisher);
        let bytes = |index: usize| {
            let outputs = output_spans(network, index).filter(|_| has_fisher);
            let numbers = SAMPLES * network.model.tensors[index].shape().width()
                + outputs.map_or(0, |it| it.length() + SAMPLES * it.width);
            4 * numbers * usize::from(self.uses.is_some())
        };
        let results = |part: usize| network.matrices_in(part..part + 1).map(bytes).sum::<usize>();
        let (states, has_head) = (network.state_bytes(tokens), self.end.is_none());
        let disk = parts.clone().map(results).sum::<usize>() + self.stored.len() * states;
        let head = Memory::fixed(2 * states) + network.head_memory(true);
        let passes = if network.slices().len() > 1 { 3.0 } else { 2.0 };
        TaskSpec {
            phase: "measuring gradients",
            cost: 3.3 * spec.cost + if has_head { passes * network.head_cost(tokens) } else { 0.0 },
            memory: Memory::fixed(parts.clone().map(results).max().unwrap_or(0))
                + network.memory(tokens, parts.clone(), true).max(head),
            // Each block's states make way for its results.
            scratch: spec.scratch + (parts.len() * states).saturating_sub(disk).max(states),
            disk,
            ..spec
        }
    }

    /// Uses gradient checkpointing: the forward pass saves each block's input, and the backward pass
    /// runs each block again from it. The steps are the window's parts, and then the same in reverse.
    /// They pass on each sequence's states, and on the way back its gradient.
    fn measure(&self, context: &TaskContext<'_>) -> Result<Sensitivities> {
        let (network, parts, batch) = (&*self.network, &self.window.parts, self.batch());
        let count = if network.is_pooled() { self.used.len() } else { batch.n_scored() };
        let (share, blocks) = (0.5 / count as f64, parts.start..parts.end.min(network.layers()));
        let start = || {
            let matrices = self.window.states(network, &self.all, &self.used)?;
            Ok(Carry { value: Sensitivities::default(), matrices })
        };
        let carry = context.in_parts(blocks.len() + parts.len(), start, |step, carry, progress| {
            let Carry { value: found, matrices } = carry;
            if let Some(part) = blocks.clone().nth(step) {
                context.write_matrices(&format!("states-{part}"), matrices)?;
                return match self.end.as_ref().filter(|end| end.part == part + 1) {
                    Some(end) => {
                        matrices.clear();
                        end.read(&batch, network.state_width(), |_| true).map(|it| *matrices = it)
                    }
                    None => network.advance(part, matrices, &mut (), progress),
                };
            }
            let part = parts.end - 1 - (step - blocks.len());
            let mut tally = self.uses.as_ref().map(|uses| Tally::new(network, uses));
            let hook: &mut dyn Hook = if let Some(tally) = &mut tally { tally } else { &mut () };
            if part == network.layers() {
                first_gradients(network, (&batch, self.first_seed), matrices, hook, progress)?;
            } else {
                let states = context.take_matrices(&format!("states-{part}"), matrices)?;
                network.carry_back(
                    part,
                    Record::Activations,
                    (&states, matrices),
                    hook,
                    progress,
                )?;
                if part == 0 {
                    found.lookups = of_lookups(network, &states, matrices, share);
                }
            }
            if self.stored.contains(&part) {
                context.write_matrices(&boundary_file(part), matrices)?;
            }
            tally.map_or(Ok(()), |tally| tally.write(share, context, found))
        });
        Ok(carry?.value)
    }
}

/// From the states before the first block, and the gradients there.
fn of_lookups(
    network: &Network,
    states: &[Matrix],
    gradients: &[Matrix],
    share: f64,
) -> BTreeMap<usize, f64> {
    let of_table = |(table, channels): (usize, Range<usize>)| {
        let tokens = states
            .iter()
            .flat_map(Matrix::each_row)
            .zip(gradients.iter().flat_map(Matrix::each_row));
        let of_token = |(state, gradient): (&[f32], &[f32])| {
            mean_square(&state[channels.clone()]) * mean_square(&gradient[channels.clone()])
        };
        (table, share * tokens.map(of_token).sum::<f64>() * channels.len() as f64)
    };
    network.tables().map(of_table).collect()
}

pub(super) fn mean_square(values: &[f32]) -> f64 {
    f64::from(dispatch!(simd => dot(simd, values, values))) / values.len() as f64
}
