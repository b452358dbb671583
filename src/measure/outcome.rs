//! Two models' predictions at one position, compared a slice of the vocabulary at a time.

use crate::numeric::functions::softmax;
use crate::numeric::simd::dispatch;

/// It covers some of the vocabulary. Each pair has the model's value, and then the reference's.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Outcome {
    /// KL(reference ‖ model) among those tokens, in nats.
    pub divergence: f64,
    /// log Σ exp(logit).
    totals: [f64; 2],
    /// The greatest logit and its token.
    tops: [(f32, usize); 2],
    /// The logit of the text's next token, or 0 if it is not covered.
    next: [f32; 2],
}

/// A term of Σ p·log(p/q) − p + q, which has no negative one, so rounding cannot swamp a small
/// divergence.
fn term([found, expected]: [f64; 2], logs: [f64; 2]) -> f64 {
    expected * (logs[1] - logs[0]) - expected + found
}

impl Outcome {
    /// From the logits of the tokens from `first` on.
    pub fn of(logits: [&[f32]; 2], first: usize, next: usize) -> Self {
        let mut probs = logits.map(<[f32]>::to_vec);
        let totals =
            probs.each_mut().map(|probs| f64::from(dispatch!(simd => softmax(simd, probs))));
        let of_token = |token: usize| {
            let logs = [0, 1].map(|model| f64::from(logits[model][token]) - totals[model]);
            term([0, 1].map(|model| probs[model][token].into()), logs)
        };
        let top = |logits: &[f32]| {
            let each = logits.iter().copied().zip(first..);
            each.fold((logits[0], first), |best, it| if it.0 > best.0 { it } else { best })
        };
        let next = |logits: &[f32]| logits.get(next.checked_sub(first)?).copied();
        Self {
            divergence: (0..logits[0].len()).map(of_token).sum(),
            totals,
            tops: logits.map(top),
            next: logits.map(|logits| next(logits).unwrap_or(0.0)),
        }
    }

    /// By the chain rule: the divergence between the slices' shares, and the mean of their own.
    pub fn merge(&mut self, later: Self) {
        let totals = [0, 1].map(|model| {
            let (own, other) = (self.totals[model], later.totals[model]);
            own.max(other) + libm::log1p(libm::exp(-(own - other).abs()))
        });
        let of_slice = |slice: &Self| {
            let logs = [0, 1].map(|model| slice.totals[model] - totals[model]);
            let shares = logs.map(libm::exp);
            shares[1] * slice.divergence + term(shares, logs)
        };
        (self.divergence, self.totals) = (of_slice(self) + of_slice(&later), totals);
        for model in 0..2 {
            self.next[model] += later.next[model];
            if later.tops[model].0 > self.tops[model].0 {
                self.tops[model] = later.tops[model];
            }
        }
    }

    /// The probability that one model gives to a slice with this log Σ exp(logit).
    pub fn share(&self, model: usize, total: f32) -> f32 {
        libm::exp(f64::from(total) - self.totals[model]) as f32
    }

    pub fn agrees(&self) -> bool {
        self.tops[0].1 == self.tops[1].1
    }

    /// The next token's negative log-likelihood under the model (0) or the reference (1).
    pub fn nll(&self, model: usize) -> f64 {
        self.totals[model] - f64::from(self.next[model])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::random::Random;

    #[test]
    fn slices_add_up_to_the_whole_vocabulary() {
        let mut random = Random::new(2);
        for next in 0..50 {
            let [ours, theirs] = [(); 2].map(|()| random.normals(50));
            let of = |part: std::ops::Range<usize>| {
                Outcome::of([&ours[part.clone()], &theirs[part.clone()]], part.start, next)
            };
            let (whole, mut merged) = (of(0..50), of(0..7));
            [7..30, 30..50].into_iter().for_each(|part| merged.merge(of(part)));
            let figures = |it: Outcome| [it.divergence, it.nll(0), it.nll(1)];
            assert!(figures(whole).iter().zip(figures(merged)).all(|(a, b)| (a - b).abs() < 1e-5));
            assert_eq!(whole.tops, merged.tops);
        }
    }
}
