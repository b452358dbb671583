//! Which chunks the covariances are fitted to, and which are held out to check them.

use crate::runner::Batch;

/// One chunk in this many is held out, up to `MOST_HELD_OUT` tokens.
const HELD_OUT_OF: usize = 8;
const MOST_HELD_OUT: usize = 4096;

/// Sensitivities need the gradients of this many tokens, and a covariance of gradients more.
const GRADIENT_TOKENS: usize = 2048;
const FISHER_TOKENS: usize = 16384;

/// What a chunk serves, besides importance.
#[derive(Clone, Copy, Default)]
pub(super) struct Uses {
    pub hessian: bool,
    pub fisher: bool,
    /// The samples by which damping, strengths and types are chosen.
    pub samples: bool,
}

pub(super) fn split(batch: &Batch, has_covariance: bool, has_fisher: bool) -> Vec<Uses> {
    let count = batch.sequences().len();
    let chunks_of = |tokens: usize| (tokens * count).div_ceil(batch.n_tokens());
    let sampled = match has_covariance && count >= 4 {
        true => (count / HELD_OUT_OF).clamp(1, chunks_of(MOST_HELD_OUT)),
        false => chunks_of(GRADIENT_TOKENS),
    };
    let mut uses = vec![Uses::default(); count];
    spread(count, sampled).for_each(|at| uses[at].samples = true);
    if has_covariance {
        let mut fitted: Vec<_> = uses.iter_mut().filter(|it| count < 4 || !it.samples).collect();
        fitted.iter_mut().for_each(|it| it.hessian = true);
        spread(fitted.len(), chunks_of(FISHER_TOKENS))
            .for_each(|at| fitted[at].fisher = has_fisher);
    }
    uses
}

/// Whether the samples come from chunks that the covariances have not seen.
pub(super) fn has_held_out(uses: &[Uses]) -> bool {
    uses.iter().all(|it| !(it.samples && it.hessian))
}

/// Up to `wanted` of `count` places, at even steps.
fn spread(count: usize, wanted: usize) -> impl Iterator<Item = usize> {
    let wanted = wanted.min(count);
    (0..wanted).map(move |at| (2 * at + 1) * count / (2 * wanted))
}
