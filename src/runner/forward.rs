//! The forward pass over a whole batch: the embedding, then each block in turn.

use std::collections::BTreeMap;
use std::sync::Arc;

use rayon::prelude::*;

use super::{Batch, Network, Sequence};
use crate::autograd::{Matmul, Record};
use crate::error::{Result, fault};
use crate::nn::Param;
use crate::numeric::least_common_multiple;
use crate::numeric::matrix::{Matrix, add_multiple, stretches};
use crate::quant::all_below;

/// Each sequence at work takes memory. Further threads share the sequences' products.
const MAX_AT_ONCE: usize = 16;

/// Sees the input of every weight matrix, whatever the architecture.
pub(crate) trait Hook {
    /// Called with one sequence's products in one block. The sequences come in order.
    fn on_matmuls(&mut self, _matmuls: &[Matmul]) {}

    /// Called when all sequences have passed a block, whose matrices will not come again.
    fn on_block_end(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Hook for () {}

impl Network {
    /// Returns each sequence's states after the last block. `progress` gets the fraction done.
    pub fn run(
        &self,
        batch: &Batch,
        hook: &mut dyn Hook,
        progress: &dyn Fn(f64) -> Result<()>,
    ) -> Result<Vec<Matrix>> {
        let mut states = self.embed(batch)?;
        for layer in 0..self.layers() {
            self.advance(layer, &mut states, hook, &|part| {
                progress((layer as f64 + part) / self.layers() as f64)
            })?;
        }
        self.hook_head(&states, hook).map(|()| states)
    }

    /// Shows the hook the head's input, as one more block.
    pub fn hook_head(&self, states: &[Matrix], hook: &mut dyn Hook) -> Result<()> {
        self.head_inputs(states, |matmul| hook.on_matmuls(&[matmul]))?;
        hook.on_block_end()
    }

    /// Takes the states through one block.
    pub fn advance(
        &self,
        index: usize,
        states: &mut [Matrix],
        hook: &mut dyn Hook,
        progress: &dyn Fn(f64) -> Result<()>,
    ) -> Result<()> {
        let block = self.block(index, Record::Nothing)?;
        for some in stretches(0..states.len(), rayon::current_num_threads().min(MAX_AT_ONCE)) {
            let step = |state: &mut Matrix| {
                let (tape, output) = block.forward(state.clone());
                *state = Arc::unwrap_or_clone(output.value);
                tape.matmuls
            };
            let matmuls: Vec<_> = states[some.clone()].par_iter_mut().map(step).collect();
            // The next norm squares them.
            if states[some.clone()].iter().any(|state| all_below(&state.values, 1e16).is_err()) {
                return Err(fault!(
                    "layer {index} of the model computes values that are too large or not numbers"
                )
                .hint("its weights or keys are damaged; `stats` shows each tensor's range"));
            }
            matmuls.iter().for_each(|matmuls| hook.on_matmuls(matmuls));
            progress(some.end as f64 / states.len() as f64)?;
        }
        drop(block);
        hook.on_block_end()
    }

    /// Each sequence's states before the first block, `[tokens, n_embd]`.
    pub fn embed(&self, batch: &Batch) -> Result<Vec<Matrix>> {
        let ids = |it: &Sequence| it.tokens.iter().map(|&token| token as usize).collect();
        let ids: Vec<_> = batch.sequences().iter().map(ids).collect();
        let mut states = self.look_up(&self.tower.embedding, &ids)?;
        let values = states.iter_mut().flat_map(|state| &mut state.values);
        values.for_each(|value| *value *= self.tower.embedding_scale);
        if let Some(table) = &self.tower.positions {
            let positions = self.look_up(table, &[(0..batch.longest()).collect()])?.remove(0);
            states.iter_mut().for_each(|it| add_multiple(&mut it.values, &positions.values, 1.0));
        }
        Ok(states)
    }

    /// The rows that each list names. Only the needed parts of the table are computed, each once.
    fn look_up(&self, table: &Param, lists: &[Vec<usize>]) -> Result<Vec<Matrix>> {
        let index = self.indices[&table.name];
        let table = &self.model.tensors[index];
        let step = least_common_multiple(256, table.node.row_multiple());
        let mut wanted = BTreeMap::<_, Vec<_>>::new();
        for (list, rows) in lists.iter().enumerate() {
            rows.iter().enumerate().for_each(|(at, &row)| {
                wanted.entry(row / step * step).or_default().push((list, at))
            });
        }
        let mut found: Vec<_> =
            lists.iter().map(|rows| Matrix::zeros(rows.len(), self.hidden())).collect();
        for parts in Vec::from_iter(wanted).chunks(MAX_AT_ONCE) {
            let rows = |&(first, _): &(usize, _)| {
                table.rows(first..table.shape().rows().min(first + step))
            };
            for ((first, places), rows) in
                parts.iter().zip(parts.par_iter().map(rows).collect::<Vec<_>>())
            {
                let rows = rows?;
                places.iter().for_each(|&(list, at)| {
                    found[list].row_mut(at).copy_from_slice(rows.row(lists[list][at] - first))
                });
            }
        }
        if let Some(rotation) = self.rotation(index) {
            found.iter_mut().for_each(|rows| rotation.invert(rows));
        }
        Ok(found)
    }
}
