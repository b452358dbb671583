//! The KL divergence of a student from its teacher, and its gradient, a slice of the head at a time.

use std::ops::Range;
use std::sync::Arc;

use crate::autograd::{Record, WeightGradients};
use crate::error::Result;
use crate::measure::outcome::Outcome;
use crate::numeric::functions::softmax;
use crate::numeric::matrix::{Matrix, add_multiple, stretches};
use crate::numeric::simd::dispatch;
use crate::runner::{BAND, Loaded, Network, in_order};

/// Some tokens of one sequence. Each pair has the student's, and then the teacher's.
struct Band {
    sequence: usize,
    tokens: Range<usize>,
    /// The heads' inputs.
    ended: [Matrix; 2],
    outcomes: Vec<Outcome>,
    gradient: Matrix,
}

/// Both models at the end of their blocks.
pub(super) struct Comparison<'a> {
    networks: [&'a Network; 2],
    bands: Vec<Band>,
}

fn rows(matrix: &Matrix, tokens: &Range<usize>) -> Matrix {
    matrix.gather(tokens.clone())
}

fn logits(head: &Loaded<'_>, ended: &Matrix) -> Matrix {
    Arc::unwrap_or_clone(head.forward(ended.clone()).1.value)
}

impl<'a> Comparison<'a> {
    /// A sequence's first quarter, which has little context, does not count.
    pub fn new(networks: [&'a Network; 2], states: [&[Matrix]; 2]) -> Result<Self> {
        let endings = [networks[0].ending(Record::Nothing)?, networks[1].ending(Record::Nothing)?];
        let mut bands = Vec::new();
        for (sequence, own) in states[0].iter().enumerate() {
            for tokens in stretches(own.rows() / 4..own.rows(), BAND) {
                let ended = [0, 1].map(|at| {
                    let states = rows(&states[at][sequence], &tokens);
                    Arc::unwrap_or_clone(endings[at].forward(states).1.value)
                });
                let gradient = Matrix::zeros(tokens.len(), ended[0].width);
                bands.push(Band { sequence, tokens, ended, outcomes: Vec::new(), gradient });
            }
        }
        Ok(Self { networks, bands })
    }

    fn each_slice(
        &mut self,
        record: Record,
        work: impl Fn(&[Loaded<'_>; 2], &mut Band) + Sync,
    ) -> Result<()> {
        let [student, teacher] = self.networks;
        teacher.slices().into_iter().try_for_each(|slice| {
            let heads =
                [student.head(slice.clone(), record)?, teacher.head(slice, Record::Nothing)?];
            in_order(&mut self.bands, &|_| Ok(()), |_, band| work(&heads, band), |_, ()| Ok(()))
        })
    }

    /// The sum over the tokens, and their count.
    pub fn divergence(&mut self) -> Result<(f64, usize)> {
        self.each_slice(Record::Nothing, |heads, band| {
            let [ours, theirs] = [0, 1].map(|at| logits(&heads[at], &band.ended[at]));
            let own =
                ours.each_row().zip(theirs.each_row()).map(|(a, b)| Outcome::of([a, b], 0, 0));
            match band.outcomes.is_empty() {
                true => band.outcomes.extend(own),
                false => band.outcomes.iter_mut().zip(own).for_each(|(all, own)| all.merge(own)),
            }
        })?;
        let outcomes = || self.bands.iter().flat_map(|band| &band.outcomes);
        Ok((outcomes().map(|it| it.divergence).sum(), outcomes().count()))
    }

    /// The gradient of that sum at the student's `states`, and at the vectors after them. At the
    /// logits it is the student's probabilities less the teacher's.
    pub fn gradients(mut self, states: &[Matrix]) -> Result<(Vec<Matrix>, WeightGradients)> {
        // The slices' shares of the probability come first, where there are several.
        if self.networks[1].slices().len() > 1 {
            self.divergence()?;
        }
        self.each_slice(Record::Vectors, |heads, band| {
            let (mut tape, output) = heads[0].forward(band.ended[0].clone());
            let mut both = [Matrix::clone(&output), logits(&heads[1], &band.ended[1])];
            for (model, logits) in both.iter_mut().enumerate() {
                for (token, row) in logits.each_row_mut().enumerate() {
                    let total = dispatch!(simd => softmax(simd, row));
                    let share = band.outcomes.get(token).map_or(1.0, |it| it.share(model, total));
                    row.iter_mut().for_each(|probability| *probability *= share);
                }
            }
            let [mut gradient, expected] = both;
            add_multiple(&mut gradient.values, &expected.values, -1.0);
            band.gradient.add(&tape.backward(&output, gradient).input);
        })?;
        let (ending, mut vectors) =
            (self.networks[0].ending(Record::Vectors)?, WeightGradients::default());
        let mut all = Vec::from_iter(states.iter().map(|it| Matrix::zeros(it.rows(), it.width)));
        for Band { sequence, tokens, gradient, .. } in self.bands {
            let (mut tape, ended) = ending.forward(rows(&states[sequence], &tokens));
            let found = tape.backward(&ended, gradient);
            let values = &mut all[sequence].values[tokens.start * found.input.width..];
            values[..found.input.values.len()].copy_from_slice(&found.input.values);
            vectors.merge(found.weights);
        }
        Ok((all, vectors))
    }
}
