//! The backward pass through one block, which runs the block again from its input.

use super::Network;
use super::experts::Routed;
use super::hook::{Hook, Progress, in_order, within};
use super::loading::LoadedBlock;
use crate::autograd::{Detour, Record, WeightGradients};
use crate::error::Result;
use crate::numeric::matrix::Matrix;

impl Network {
    /// Turns each sequence's gradient after a block into that before it, where it has these `states`.
    pub fn carry_back(
        &self,
        index: usize,
        record: Record,
        (states, gradients): (&[Matrix], &mut [Matrix]),
        hook: &mut dyn Hook,
        progress: Progress<'_>,
    ) -> Result<WeightGradients> {
        let block = self.block(index, record)?;
        let steps = if block.block.routed_step().is_some() { 2 } else { 1 };
        let (detours, mut weights) =
            self.experts_back(&block, record, (states, gradients), hook, &within(progress, 0, 2))?;
        let work = |at: usize, gradient: &mut Matrix| {
            let (mut pass, output) =
                block.run(block.block.steps(), states[at].clone(), detours.get(at), record);
            let found = pass.backward(&output, gradient.clone());
            *gradient = found.input;
            (pass.tape.matmuls, found.weights)
        };
        in_order(gradients, &within(progress, steps - 1, steps), work, |at, (matmuls, own)| {
            hook.on_matmuls(at, &matmuls);
            weights.merge(own);
            Ok(())
        })?;
        hook.on_matrices_end().map(|()| weights)
    }

    /// Each sequence's way through the routed experts and back, if the block has any.
    fn experts_back(
        &self,
        block: &LoadedBlock<'_>,
        record: Record,
        (states, gradients): (&[Matrix], &[Matrix]),
        hook: &mut dyn Hook,
        progress: Progress<'_>,
    ) -> Result<(Vec<Detour>, WeightGradients)> {
        let Some((step, moe)) = block.block.routed_step() else { return Ok(Default::default()) };
        let mut states = states.to_vec();
        block.advance(0..step, &mut states, &[], &mut (), &within(progress, 0, 4))?;
        let routings = block.routings(step, &mut states, &|_| progress(0.25))?;
        let routed = Routed { network: self, moe, routings };
        let mut detours = routed.forward(&mut (), &within(progress, 1, 4))?;
        let to_experts = |at: usize, states: &mut Matrix| {
            let (steps, states) =
                (step..block.block.steps().end, std::mem::replace(states, Matrix::zeros(0, 1)));
            let (mut pass, output) = block.run(steps, states, detours.get(at), Record::Activations);
            pass.backward(&output, gradients[at].clone());
        };
        in_order(&mut states, &|_| progress(0.5), to_experts, |_, ()| Ok(()))?;
        let weights = routed.backward(&mut detours, record, hook, &within(progress, 1, 2))?;
        Ok((detours, weights))
    }
}
