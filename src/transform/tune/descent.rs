//! One epoch of Adam over the deltas, and the choice of how far to follow it, on the held-out chunks.

use std::sync::Arc;

use super::Lesson;
use super::knob::{Kind, Knob};
use super::loss::Comparison;
use crate::autograd::{Matmul, Record};
use crate::error::Result;
use crate::flow::{Carry, TaskContext};
use crate::model::Model;
use crate::numeric::matrix::Matrix;
use crate::runner::{Hook, Network, Progress, within};

/// The chunks of one step.
pub(super) const BATCH: usize = 2;

/// A step moves a delta by about this much, times 2^−bits of its tensor. So it follows the size of the
/// rounding error.
const RATE: f64 = 0.04;

/// The shares of the deltas that are tried, while the divergence keeps falling. Part of each step is
/// noise, whose cost falls with the square of the share.
const SHARES: [f32; 4] = [1.0, 0.6, 0.35, 0.2];

/// Adam's β₁ and β₂.
const DECAYS: [f32; 2] = [0.8, 0.99];

pub(super) struct Descent {
    pub model: Model,
    pub knobs: Vec<Knob>,
    pub lesson: Lesson,
}

/// The mean KL divergence on the held-out chunks, without the deltas and with the best share of them.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
struct Tuned {
    before: f64,
    after: f64,
    share: f32,
}

/// Sums the gradient at the deltas of each matrix.
struct Slopes<'a> {
    knobs: &'a [Knob],
    sums: Vec<Vec<f32>>,
    outcome: Result<()>,
}

impl Hook for Slopes<'_> {
    fn on_matmuls(&mut self, _: usize, matmuls: &[Matmul]) {
        for matmul in matmuls {
            let found = self.knobs.binary_search_by_key(&matmul.tensor, |knob| knob.index);
            if let (Ok(at), Ok(())) = (found, &self.outcome) {
                self.outcome = self.knobs[at].add_gradient(matmul, &mut self.sums[at]);
            }
        }
    }

    fn on_matrices_end(&mut self) -> Result<()> {
        self.outcome.clone()
    }
}

impl Descent {
    /// The parts are the steps, and then the check. They pass on a matrix for each knob, whose rows
    /// are the deltas and Adam's two moments.
    pub fn run(&self, context: &TaskContext<'_>) -> Result<()> {
        let steps = Vec::from_iter(self.lesson.fitted.chunks(BATCH));
        let start = || {
            let zeros = |knob: &Knob| Matrix::zeros(3, knob.count().max(1));
            Ok(Carry { value: Tuned::default(), matrices: self.knobs.iter().map(zeros).collect() })
        };
        let rates = self.rates();
        let carry = context.in_parts(steps.len() + 1, start, |step, carry, progress| {
            let Some(chunks) = steps.get(step) else {
                return self.choose_share(&carry.matrices, progress).map(|it| carry.value = it);
            };
            let slopes = self.slopes(&self.student(&carry.matrices, 1.0)?, chunks, progress)?;
            let pace =
                ((step + 1) as f32 / 2.0).min(1.0) * (1.0 - step as f32 / steps.len() as f32);
            for ((state, slopes), rate) in carry.matrices.iter_mut().zip(slopes).zip(&rates) {
                adam(state, &slopes, step, pace * rate);
            }
            Ok(())
        })?;
        let Tuned { before, after, share } = carry.value;
        (context.note)(&match after < before {
            true => format!("tuning took the held-out divergence from {before:.5} to {after:.5}"),
            false => format!("tuning is not kept: the held-out divergence stays at {before:.5}"),
        });
        for (knob, state) in self.knobs.iter().zip(carry.matrices).filter(|it| it.0.count() > 0) {
            context.write_floats(&knob.index.to_string(), [&deltas(&state, share)[..]])?;
        }
        Ok(())
    }

    fn choose_share(&self, states: &[Matrix], progress: Progress<'_>) -> Result<Tuned> {
        let divergence = |share| self.held_out(&self.student(states, share)?, progress);
        let before = divergence(0.0)?;
        let mut best = Tuned { before, after: before, share: 0.0 };
        for share in SHARES {
            match divergence(share)? {
                after if after < best.after => best = Tuned { before, after, share },
                _ if best.share > 0.0 => break,
                _ => {}
            }
        }
        Ok(best)
    }

    /// A norm has the rate of all blocks together.
    fn rates(&self) -> Vec<f32> {
        let rate = |knobs: &[&Knob]| {
            let bytes: usize = knobs.iter().map(|it| it.node.bytes()).sum();
            let values: usize = knobs.iter().map(|it| it.node.shape().elements()).sum();
            (RATE * libm::exp2(-8.0 * bytes as f64 / values.max(1) as f64)) as f32
        };
        let has_blocks = |knob: &&Knob| matches!(knob.kind, Kind::Blocks(..));
        let usual = rate(&Vec::from_iter(self.knobs.iter().filter(has_blocks)));
        self.knobs.iter().map(|it| if has_blocks(&it) { rate(&[it]) } else { usual }).collect()
    }

    fn student(&self, states: &[Matrix], share: f32) -> Result<Network> {
        let mut model = self.model.clone();
        for (knob, state) in self.knobs.iter().zip(states) {
            model.tensors[knob.index].node = knob.node_at(deltas(state, share));
        }
        Network::of(&model, self.lesson.teacher().context)
    }

    /// The mean divergence on the held-out chunks.
    fn held_out(&self, student: &Network, progress: Progress<'_>) -> Result<f64> {
        let (chunks, networks) = (&self.lesson.held_out, [student, self.lesson.teacher()]);
        let states = student.run(&self.lesson.batch(chunks), &mut (), &|_| progress(0.0))?;
        let expected = self.lesson.states(chunks)?;
        let (sum, count) = Comparison::new(networks, [&states, &expected])?.divergence()?;
        Ok(sum / count as f64)
    }

    /// The gradient of these chunks' divergence at each knob's deltas.
    fn slopes(
        &self,
        student: &Network,
        chunks: &[usize],
        progress: Progress<'_>,
    ) -> Result<Vec<Vec<f32>>> {
        let (layers, mut states) = (student.layers(), student.embed(&self.lesson.batch(chunks))?);
        let mut inputs = Vec::new();
        for layer in 0..layers {
            inputs.push(states.clone());
            student.advance(layer, &mut states, &mut (), &within(progress, layer, 4 * layers))?;
        }
        let (networks, expected) = ([student, self.lesson.teacher()], self.lesson.states(chunks)?);
        let (mut gradients, mut vectors) =
            Comparison::new(networks, [&states, &expected])?.gradients(&states)?;
        let sums = self.knobs.iter().map(|knob| vec![0.0; knob.count()]).collect();
        let mut slopes = Slopes { knobs: &self.knobs, sums, outcome: Ok(()) };
        for (layer, states) in inputs.into_iter().enumerate().rev() {
            let progress = |_| progress(1.0 - 0.75 * layer as f64 / layers as f64);
            let both = (&states[..], &mut gradients[..]);
            vectors.merge(student.carry_back(
                layer,
                Record::Vectors,
                both,
                &mut slopes,
                &progress,
            )?);
        }
        for (knob, sums) in self.knobs.iter().zip(&mut slopes.sums) {
            if let (Kind::Gains, Some(found)) = (&knob.kind, vectors.0.get(&(knob.index, 0))) {
                let gains = knob.node.rows(0..knob.node.shape().rows())?.values;
                *sums = gains.iter().zip(&found.values).map(|(gain, it)| gain * it).collect();
            }
        }
        Ok(slopes.sums)
    }
}

/// A share of 0 also undoes a descent that is no longer finite.
fn deltas(state: &Matrix, share: f32) -> Arc<[f32]> {
    state.row(0).iter().map(|delta| if share > 0.0 { share * delta } else { 0.0 }).collect()
}

fn adam(state: &mut Matrix, slopes: &[f32], step: usize, rate: f32) {
    let [first, second] = DECAYS.map(|decay| 1.0 - libm::powf(decay, (step + 1) as f32));
    let (deltas, moments) = state.values.split_at_mut(state.width);
    let (means, squares) = moments.split_at_mut(state.width);
    for ((delta, slope), (mean, square)) in
        deltas.iter_mut().zip(slopes).zip(means.iter_mut().zip(squares))
    {
        *mean += (1.0 - DECAYS[0]) * (slope - *mean);
        *square += (1.0 - DECAYS[1]) * (slope * slope - *square);
        *delta -= rate * (*mean / first) / ((*square / second).sqrt() + 1e-12);
    }
}
