//! Statistics of each matrix's input activations during calibration, `[tokens, columns]`.

use std::collections::BTreeMap;
use std::sync::Arc;

use rayon::prelude::*;

use super::Big;
use super::measures::Values;
use super::tally::Tally;
use crate::autograd::Matmul;
use crate::calibrate::Measured;
use crate::flow::{GROUP_ROWS, Measurement};
use crate::model::Tensor;
use crate::runner::{Hook, within};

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
        calibration.batch.n_tokens(),
        calibration.network().parts(),
    );
    Some(spec.task(move |context| {
        let mut hook = ActivationHook { tallies: BTreeMap::new() };
        let (network, mut found) = (calibration.network(), BTreeMap::new());
        let mut states = network.embed(&calibration.batch)?;
        for part in network.parts() {
            let progress = within(context.progress, part, network.parts().len());
            network.advance(part, &mut states, &mut hook, &progress)?;
            for (tensor, mut tally) in std::mem::take(&mut hook.tallies) {
                tally.settle(big);
                found.insert(tensor, Values::of(&tally, tally.value.count, big));
            }
        }
        Ok(found)
    }))
}

struct ActivationHook {
    tallies: BTreeMap<usize, Tally>,
}

impl Hook for ActivationHook {
    fn on_matmuls(&mut self, _: usize, matmuls: &[Matmul]) {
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
}
