//! A pass over all chunks of a text: the embedding, each layer in turn, and the head.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::Network;
use super::linear::{Linear, rotated};
use super::pointwise::{Normalizer, cap, uncap};
use super::tape::{Tape, Use, Var};
use crate::error::{Result, fault};
use crate::model::Tensor;
use crate::numeric::least_common_multiple;
use crate::numeric::matrix::{Matrix, stretches};
use crate::quant::all_below;

/// Each chunk at work takes memory. Further threads share the chunks' products.
const MOST_AT_ONCE: usize = 16;

/// Runs of tokens of one length, each of which the model reads on its own.
#[derive(Clone)]
pub(crate) struct Chunks(pub Arc<[Vec<u32>]>);

impl Chunks {
    pub fn context(&self) -> usize {
        self.0[0].len()
    }

    pub fn tokens(&self) -> usize {
        self.0.len() * self.context()
    }

    /// The positions whose predictions count: they have half a chunk before them, and a next token.
    pub fn scored(&self) -> Range<usize> {
        self.context() / 2..self.context() - 1
    }
}

/// Is shown what the matrices multiply.
pub(crate) trait Watcher {
    /// One chunk's uses. The chunks come in order.
    fn see(&mut self, _uses: &[Use]) {}

    /// The matrices that it has seen so far will not come again.
    fn settle(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Watcher for () {}

pub(crate) struct Head<'a> {
    norm: Normalizer,
    matrix: Linear<'a>,
    cap: Option<f32>,
}

impl Network {
    /// Gives each chunk's states after the last layer. The watcher sees the head's input too.
    pub fn run(
        &self,
        chunks: &Chunks,
        watcher: &mut dyn Watcher,
        progress: &dyn Fn(f64) -> Result<()>,
    ) -> Result<Vec<Matrix>> {
        let mut states = self.embed(chunks)?;
        for layer in 0..self.layers() {
            self.advance(layer, &mut states, watcher, &|part| {
                progress((layer as f64 + part) / self.layers() as f64)
            })?;
        }
        let (norm, tensor) = (self.final_norm()?, self.head_index());
        for state in &states {
            let (mut tape, state) = Tape::start(state.clone(), false);
            let rotation = self.rotations.get(&self.model.tensors[tensor].name);
            let input = rotated(&norm.apply(&mut tape, &state).value, rotation);
            watcher.see(&[Use { tensor, expert: 0, input, pull: Arc::default() }]);
        }
        watcher.settle().map(|()| states)
    }

    /// Takes the states through one layer.
    pub fn advance(
        &self,
        index: usize,
        states: &mut [Matrix],
        watcher: &mut dyn Watcher,
        progress: &dyn Fn(f64) -> Result<()>,
    ) -> Result<()> {
        let layer = self.layer(index, false)?;
        for batch in stretches(0..states.len(), rayon::current_num_threads().min(MOST_AT_ONCE)) {
            let step = |state: &mut Matrix| {
                let (mut tape, input) = Tape::start(state.clone(), false);
                *state = Arc::unwrap_or_clone(layer.apply(&mut tape, &input).value);
                tape.uses
            };
            let uses: Vec<_> = states[batch.clone()].par_iter_mut().map(step).collect();
            // The next norm squares them.
            if states[batch.clone()].iter().any(|state| all_below(&state.values, 1e16).is_err()) {
                return Err(fault!(
                    "layer {index} of the model computes values that are too large or not numbers"
                )
                .hint("its weights or keys are damaged; `stats` shows each tensor's range"));
            }
            uses.iter().for_each(|uses| watcher.see(uses));
            progress(batch.end as f64 / states.len() as f64)?;
        }
        drop(layer);
        watcher.settle()
    }

    pub fn embed(&self, chunks: &Chunks) -> Result<Vec<Matrix>> {
        let tokens = |chunk: &Vec<u32>| chunk.iter().map(|&token| token as usize).collect();
        let mut states = self.look_up(
            &self.model.tensors[self.embedding_index()],
            &chunks.0.iter().map(tokens).collect::<Vec<_>>(),
        )?;
        if self.architecture.arithmetic.scales_embedding {
            let scale = (self.hidden() as f32).sqrt();
            states.iter_mut().flat_map(|state| &mut state.values).for_each(|value| *value *= scale);
        }
        if let Some(table) = self.find("position_embd.weight") {
            let positions = self.look_up(table, &[(0..chunks.context()).collect()])?;
            states.iter_mut().for_each(|state| state.add(&positions[0]));
        }
        Ok(states)
    }

    /// The rows that each list names. A stretch of the table is computed once, if it is needed.
    fn look_up(&self, table: &Tensor, lists: &[Vec<usize>]) -> Result<Vec<Matrix>> {
        let step = least_common_multiple(256, table.node.row_multiple());
        let mut wanted = BTreeMap::<_, Vec<_>>::new();
        for (list, rows) in lists.iter().enumerate() {
            rows.iter().enumerate().for_each(|(at, &row)| {
                wanted.entry(row / step * step).or_default().push((list, at))
            });
        }
        let mut found: Vec<_> =
            lists.iter().map(|rows| Matrix::zeros(rows.len(), self.hidden())).collect();
        for batch in Vec::from_iter(wanted).chunks(MOST_AT_ONCE) {
            let rows = |&(first, _): &(usize, _)| {
                table.rows(first..table.shape().rows().min(first + step))
            };
            for ((first, places), rows) in
                batch.iter().zip(batch.par_iter().map(rows).collect::<Vec<_>>())
            {
                let rows = rows?;
                places.iter().for_each(|&(list, at)| {
                    found[list].row_mut(at).copy_from_slice(rows.row(lists[list][at] - first))
                });
            }
        }
        if let Some(spec) = self.rotations.get(&table.name) {
            found.iter_mut().for_each(|rows| spec.unrotate(&mut rows.values));
        }
        Ok(found)
    }

    pub fn head(&self, backward: bool) -> Result<Head<'_>> {
        Ok(Head {
            norm: self.final_norm()?,
            matrix: Linear::load(self, self.head_index(), 0, backward)?,
            cap: self
                .soft_cap("final_logit_softcapping", self.architecture.arithmetic.soft_caps[1]),
        })
    }

    fn final_norm(&self) -> Result<Normalizer> {
        Ok(Normalizer::load(self, "output_norm")?.expect("the shapes were checked"))
    }
}

impl Head<'_> {
    pub fn logits<'t>(&'t self, tape: &mut Tape<'t>, states: &Var) -> Var {
        let normed = self.norm.apply(tape, states);
        let logits = self.matrix.apply(tape, &normed);
        let Some(bound) = self.cap else { return logits };
        let mut capped = Matrix::clone(&logits);
        cap(&mut capped.values, bound);
        tape.step([&logits], capped.clone(), move |mut gradient| {
            uncap(&mut gradient.values, &capped.values, bound);
            [gradient]
        })
    }
}
