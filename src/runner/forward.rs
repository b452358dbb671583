//! The forward pass over a whole batch: the embedding, then each block in turn.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::experts::Routed;
use super::hook::{Hook, Progress, in_order, within};
use super::loading::LoadedBlock;
use super::{Batch, Network, Sequence};
use crate::autograd::{Detour, Record};
use crate::error::{Result, fault};
use crate::flow::MOST_AT_ONCE;
use crate::nn::{Param, Routing};
use crate::numeric::least_common_multiple;
use crate::numeric::matrix::{Matrix, add_multiple};
use crate::quant::all_below;

impl LoadedBlock<'_> {
    /// Takes each sequence through some steps, with its sum of the experts if those are among them.
    pub fn advance(
        &self,
        steps: Range<usize>,
        states: &mut [Matrix],
        experts: &[Detour],
        hook: &mut dyn Hook,
        progress: Progress<'_>,
    ) -> Result<()> {
        let work = |at: usize, state: &mut Matrix| {
            let (pass, output) =
                self.run(steps.clone(), state.clone(), experts.get(at), Record::Nothing);
            state.values.copy_from_slice(&output.values);
            pass.tape.matmuls
        };
        in_order(states, progress, work, |at, matmuls| {
            hook.on_matmuls(at, &matmuls);
            Ok(())
        })?;
        hook.on_matrices_end()
    }

    pub fn routings(
        &self,
        step: usize,
        states: &mut [Matrix],
        progress: Progress<'_>,
    ) -> Result<Vec<Routing>> {
        let mut routings = Vec::new();
        let keep = |_, routing| {
            routings.push(routing);
            Ok(())
        };
        in_order(states, progress, |_, states| self.route(step, states), keep)?;
        Ok(routings)
    }
}

impl Network {
    /// Returns each sequence's states after the last block.
    pub fn run(
        &self,
        batch: &Batch,
        hook: &mut dyn Hook,
        progress: Progress<'_>,
    ) -> Result<Vec<Matrix>> {
        let mut states = self.embed(batch)?;
        for layer in 0..self.layers() {
            self.advance(layer, &mut states, hook, &within(progress, layer, self.layers()))?;
        }
        Ok(states)
    }

    /// Takes the states through one block. For the head, it only shows the hook its input.
    pub fn advance(
        &self,
        index: usize,
        states: &mut [Matrix],
        hook: &mut dyn Hook,
        progress: Progress<'_>,
    ) -> Result<()> {
        if index == self.layers() {
            self.head_inputs(states, |sequence, matmuls| hook.on_matmuls(sequence, matmuls))?;
            return hook.on_matrices_end();
        }
        let block = self.block(index, Record::Nothing)?;
        let steps = block.block.steps();
        if let Some((step, moe)) = block.block.routed_step() {
            block.advance(0..step, states, &[], hook, &within(progress, 0, 3))?;
            let routings = block.routings(step, states, &|_| progress(1.0 / 3.0))?;
            let sums =
                Routed { network: self, moe, routings }.forward(hook, &within(progress, 1, 3))?;
            block.advance(step..steps.end, states, &sums, hook, &within(progress, 2, 3))?;
        } else {
            block.advance(steps, states, &[], hook, progress)?;
        }
        // The next norm squares them.
        if states.par_iter().any(|state| all_below(&state.values, 1e16).is_err()) {
            return Err(fault!(
                "layer {index} of the model computes values that are too large or not numbers"
            )
            .hint("its weights or keys are damaged; `stats` shows each tensor's range"));
        }
        Ok(())
    }

    /// Each sequence's states before the first block.
    pub fn embed(&self, batch: &Batch) -> Result<Vec<Matrix>> {
        let (tower, sequences) = (&self.tower, batch.sequences());
        let ids = |it: &Sequence| it.tokens.iter().map(|&token| token as usize).collect();
        let mut states =
            self.look_up(&tower.embedding, &Vec::from_iter(sequences.iter().map(ids)))?;
        let values = states.iter_mut().flat_map(|state| &mut state.values);
        values.for_each(|value| *value *= tower.embedding_scale);
        for (table, step) in [(&tower.token_types, 0), (&tower.positions, 1)] {
            let Some(table) = table else { continue };
            let rows = self
                .look_up(table, &[(0..batch.longest()).map(|at| at * step).collect()])?
                .remove(0);
            states.iter_mut().for_each(|it| add_multiple(&mut it.values, &rows.values, 1.0));
        }
        let place = |state: &mut Matrix, columns: Range<usize>, values: &[f32]| {
            let rows = state.each_row_mut().zip(values.chunks(columns.len()));
            rows.for_each(|(row, values)| row[columns.clone()].copy_from_slice(values));
        };
        let n_embd = self.hidden();
        for state in states.iter_mut().filter(|_| tower.n_slots > 0) {
            let narrow =
                std::mem::replace(state, Matrix::zeros(state.rows(), n_embd + tower.n_slots));
            place(state, 0..n_embd, &narrow.values);
        }
        for (table, lookup) in tower.trunk().filter_map(|it| Some((it, it.lookup.as_ref()?))) {
            let ids: Vec<_> = sequences.iter().map(|it| lookup.rows(&it.tokens)).collect();
            for (state, rows) in states.iter_mut().zip(self.look_up(table, &ids)?) {
                place(state, n_embd + lookup.slot.start..n_embd + lookup.slot.end, &rows.values);
            }
        }
        let entry = self.entry()?;
        Ok(states
            .into_iter()
            .map(|state| Arc::unwrap_or_clone(entry.forward(state).1.value))
            .collect())
    }

    /// The rows that each list names. Only the needed parts of the table are computed, each once.
    fn look_up(&self, table: &Param, lists: &[Vec<usize>]) -> Result<Vec<Matrix>> {
        let index = self.indices[&table.name];
        // A text takes few of the rows of a table beside the embedding, or they are wide.
        let (together, table) =
            (if table.lookup.is_some() { 1 } else { 256 }, &self.model.tensors[index]);
        let step = least_common_multiple(together, table.node.row_multiple());
        let mut wanted = BTreeMap::<_, Vec<_>>::new();
        for (list, rows) in lists.iter().enumerate() {
            rows.iter().enumerate().for_each(|(at, &row)| {
                wanted.entry(row / step * step).or_default().push((list, at))
            });
        }
        let mut found: Vec<_> =
            lists.iter().map(|rows| Matrix::zeros(rows.len(), table.shape().width())).collect();
        for parts in Vec::from_iter(wanted).chunks(MOST_AT_ONCE) {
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
