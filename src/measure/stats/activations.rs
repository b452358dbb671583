//! Statistics of each matrix's input activations during calibration, `[tokens, columns]`.

use std::collections::BTreeMap;
use std::sync::Arc;

use rayon::prelude::*;

use super::Big;
use super::measures::Values;
use super::tally::Tally;
use crate::autograd::Matmul;
use crate::calibrate::Measured;
use crate::error::Result;
use crate::flow::{GROUP_ROWS, Measurement};
use crate::model::Tensor;
use crate::runner::Hook;

/// The statistics, by the tensors' indices in the calibration.
pub(crate) type Activations = Measurement<BTreeMap<usize, Values>>;

/// Runs the calibration's text again, for those of the tensors that it measured.
pub(crate) fn task(tensors: &[&Tensor], big: Big) -> Option<Activations> {
    let calibration = tensors.iter().find_map(|tensor| Measured::of(tensor))?.calibration.clone();
    let rule = match big {
        Big::Magnitude(magnitude) => format!("{:x}", magnitude.to_bits()),
        Big::Relative { sigma } => format!("{:x}s", sigma.to_bits()),
    };
    let spec = calibration.network().task_spec(
        format!("activations-{}-{rule}", calibration.name),
        "measuring activations",
        &calibration.batch,
    );
    Some(spec.task(move |context| {
        let mut hook = ActivationHook { big, tallies: BTreeMap::new(), found: BTreeMap::new() };
        let states = calibration.network().run(&calibration.batch, &mut hook, context.progress)?;
        calibration.network().hook_head(&states, &mut hook)?;
        Ok(hook.found)
    }))
}

struct ActivationHook {
    big: Big,
    tallies: BTreeMap<usize, Tally>,
    found: BTreeMap<usize, Values>,
}

impl Hook for ActivationHook {
    fn on_matmuls(&mut self, matmuls: &[Matmul]) {
        for sharing in matmuls.chunk_by(|a, b| Arc::ptr_eq(&a.input, &b.input)) {
            let input = &sharing[0].input;
            let groups: Vec<_> = input
                .values
                .par_chunks(GROUP_ROWS * input.width)
                .map(|rows| Tally::of(rows, input.width))
                .collect();
            for matmul in sharing {
                let total = self.tallies.entry(matmul.tensor).or_default();
                groups.iter().for_each(|group| total.merge(group.clone()));
            }
        }
    }

    fn on_block_end(&mut self) -> Result<()> {
        for (tensor, mut tally) in std::mem::take(&mut self.tallies) {
            tally.settle(self.big);
            self.found.insert(tensor, Values::of(&tally, tally.value.count, self.big));
        }
        Ok(())
    }
}
