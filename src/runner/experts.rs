//! Takes all sequences' tokens through a block's routed experts, with one expert in memory.

use std::collections::BTreeMap;

use super::hook::{Hook, Progress, in_order, within};
use super::{Loaded, Network};
use crate::autograd::{Detour, Matmul, Record, WeightGradients};
use crate::error::Result;
use crate::nn::{Moe, Routing};
use crate::numeric::functions::dot;
use crate::numeric::matrix::{Matrix, add_multiple};
use crate::numeric::simd::dispatch;

/// The tokens that go through an expert together.
pub(super) const LOT: usize = 256;

/// A token, and where the expert stands among its choices.
#[derive(Clone, Copy)]
struct Place {
    sequence: usize,
    token: usize,
    slot: usize,
}

pub(super) struct Routed<'a> {
    pub network: &'a Network,
    pub moe: &'a Moe,
    /// One for each sequence.
    pub routings: Vec<Routing>,
}

impl Routed<'_> {
    /// Each sequence's sum of its experts' outputs.
    pub fn forward(&self, hook: &mut dyn Hook, progress: Progress<'_>) -> Result<Vec<Detour>> {
        let mut sums = self.like(|it| &it.inputs);
        let work = |expert: &Loaded<'_>, lot: &[Place]| {
            let (tape, output) = expert.forward(self.inputs(lot));
            (tape.matmuls, output)
        };
        self.each_lot(Record::Nothing, hook, progress, work, |lot, output| {
            for (place, row) in lot.iter().zip(output.each_row()) {
                add_multiple(
                    sums[place.sequence].row_mut(place.token),
                    row,
                    self.factors(place)[1],
                );
            }
        })?;
        Ok(sums.into_iter().map(Detour::new).collect())
    }

    /// Turns the gradients at the sums into those at the experts' inputs and the router's weights.
    pub fn backward(
        &self,
        detours: &mut [Detour],
        record: Record,
        hook: &mut dyn Hook,
        progress: Progress<'_>,
    ) -> Result<WeightGradients> {
        let (mut at_inputs, mut at_weights) =
            (self.like(|it| &it.inputs), self.like(|it| &it.weights));
        let at_sum = |place: &Place| {
            let sums = detours[place.sequence].at_value.get();
            sums.expect("a block's output depends on its experts").row(place.token)
        };
        let work = |expert: &Loaded<'_>, lot: &[Place]| {
            let (mut tape, output) = expert.forward(self.inputs(lot));
            let found = tape.backward(&output, self.scaled(lot, 1, at_sum));
            let at_weight = |(at, place): (usize, &Place)| {
                let (gradient, value) = match self.moe.weights_inputs {
                    true => (found.input.row(at), self.input(place)),
                    false => (at_sum(place), output.row(at)),
                };
                dispatch!(simd => dot(simd, gradient, value))
            };
            let at_weights = Vec::from_iter(lot.iter().enumerate().map(at_weight));
            (tape.matmuls, (found, at_weights))
        };
        let mut weights = WeightGradients::default();
        self.each_lot(record, hook, progress, work, |lot, (found, own)| {
            for ((place, row), own) in lot.iter().zip(found.input.each_row()).zip(own) {
                let Place { sequence, token, slot } = *place;
                add_multiple(at_inputs[sequence].row_mut(token), row, self.factors(place)[0]);
                at_weights[sequence].row_mut(token)[slot] = own;
            }
            weights.merge(found.weights);
        })?;
        for (detour, both) in detours.iter_mut().zip(at_inputs.into_iter().zip(at_weights)) {
            detour.at_value.take();
            detour.at_inputs = Some(both.into());
        }
        Ok(weights)
    }

    /// Loads each expert that has tokens, and does `work` on its lots.
    fn each_lot<T: Send>(
        &self,
        record: Record,
        hook: &mut dyn Hook,
        progress: Progress<'_>,
        work: impl Fn(&Loaded<'_>, &[Place]) -> (Vec<Matmul>, T) + Sync,
        mut each: impl FnMut(&[Place], T),
    ) -> Result<()> {
        let mut places = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        for (sequence, routing) in self.routings.iter().enumerate() {
            let kind = hook.kind_of(sequence);
            for (token, experts) in routing.chosen.iter().enumerate() {
                for (slot, &expert) in experts.iter().enumerate() {
                    let of_kind = places.entry(expert).or_default().entry(kind).or_default();
                    of_kind.push(Place { sequence, token, slot });
                }
            }
        }
        for (expert, by_kind) in places {
            let loaded = self.network.expert(&self.moe.experts, expert, record)?;
            let mut lots = Vec::from_iter(by_kind.values().flat_map(|it| it.chunks(LOT)));
            let progress = within(progress, expert, self.moe.n_experts());
            let work = |_, lot: &mut &[Place]| (lot.to_vec(), work(&loaded, lot));
            in_order(&mut lots, &progress, work, |_, (lot, (matmuls, result))| {
                hook.on_matmuls(lot[0].sequence, &matmuls);
                each(&lot, result);
                Ok(())
            })?;
            hook.on_matrices_end()?;
        }
        Ok(())
    }

    /// For each sequence, zeros in the shape of a part of its routing.
    fn like(&self, part: impl Fn(&Routing) -> &Matrix) -> Vec<Matrix> {
        self.routings.iter().map(part).map(|it| Matrix::zeros(it.rows(), it.width)).collect()
    }

    /// What the expert's input is multiplied by, and its output.
    fn factors(&self, place: &Place) -> [f32; 2] {
        let weight = self.routings[place.sequence].weights.row(place.token)[place.slot];
        if self.moe.weights_inputs { [weight, 1.0] } else { [1.0, weight] }
    }

    fn input(&self, place: &Place) -> &[f32] {
        self.routings[place.sequence].inputs.row(place.token)
    }

    fn inputs(&self, lot: &[Place]) -> Matrix {
        self.scaled(lot, 0, |place| self.input(place))
    }

    /// A row for each place, times its factor on one `side` of the expert.
    fn scaled<'r>(&self, lot: &[Place], side: usize, row: impl Fn(&Place) -> &'r [f32]) -> Matrix {
        let mut rows = Matrix::zeros(lot.len(), self.routings[0].inputs.width);
        for (out, place) in rows.each_row_mut().zip(lot) {
            add_multiple(out, row(place), self.factors(place)[side]);
        }
        rows
    }
}
