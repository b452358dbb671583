//! Draws tokens in proportion to their weights as they go by, and holds only those that are drawn.

use std::sync::Arc;

/// How many tokens are drawn for each matrix.
pub(super) const SAMPLES: usize = 256;

pub(super) struct Reservoir<T> {
    /// Each stands for an equal share of `weight`.
    pub drawn: Vec<Arc<T>>,
    weight: f64,
    pub tokens: usize,
}

impl<T> Default for Reservoir<T> {
    fn default() -> Self {
        Self { drawn: Vec::new(), weight: 0.0, tokens: 0 }
    }
}

impl<T> Reservoir<T> {
    /// Systematic sampling: goes at even steps through the cumulative weights of the tokens that it
    /// holds and of these new ones. `make` gives the sample for a new one.
    pub fn add(&mut self, weights: &[f64], make: impl Fn(usize) -> T) {
        let held = self.drawn.len();
        let all = [&vec![self.weight / SAMPLES as f64; held][..], weights].concat();
        (self.weight, self.tokens) = (all.iter().sum(), self.tokens + weights.len());
        // The first step moves by the golden ratio, so that no place among the held is favoured.
        let offset = (0.5 + (self.tokens - weights.len()) as f64 * 0.618_033_988_749_895).fract();
        let (mut at, mut passed) = (0, 0.0);
        let next = |sample: usize| {
            let wanted = (sample as f64 + offset) / SAMPLES as f64 * self.weight;
            while at + 1 < all.len() && passed + all[at] < wanted {
                (passed, at) = (passed + all[at], at + 1);
            }
            self.drawn.get(at).cloned().unwrap_or_else(|| make(at - held).into())
        };
        self.drawn = (0..SAMPLES).map(next).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_lot_and_each_kind_of_token_is_drawn_as_often_as_it_weighs() {
        let mut reservoir = Reservoir::default();
        for lot in 0..8 {
            // Odd tokens weigh three times as much as even ones, and the last lot as much as the rest.
            let scale = if lot == 7 { 7.0 } else { 1.0 };
            let weights = Vec::from_iter((0..510).map(|at| scale * [1.0, 3.0][at % 2]));
            reservoir.add(&weights, |token| (lot, token));
        }
        let count = |is: &dyn Fn(&(usize, usize)) -> bool| {
            reservoir.drawn.iter().filter(|it| is(it)).count()
        };
        for lot in 0..8 {
            assert!(
                count(&|it| it.0 == lot).abs_diff(if lot == 7 { 128 } else { 18 }) <= 2,
                "{lot}"
            );
        }
        assert!(count(&|it| it.1 % 2 == 1).abs_diff(192) < 16);
        assert_eq!((reservoir.drawn.len(), reservoir.tokens), (SAMPLES, 8 * 510));
    }
}
