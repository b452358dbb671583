//! The token sequences that a model is run on.

use std::sync::Arc;

/// The model reads each sequence on its own, from position 0. Their lengths may differ.
#[derive(Clone)]
pub(crate) struct Batch(Arc<[Sequence]>);

#[derive(Clone)]
pub(crate) struct Sequence {
    pub tokens: Vec<u32>,
    /// For each position, whether its prediction of the next token counts.
    mask: Vec<bool>,
}

impl Sequence {
    /// `counts` says which positions' predictions count. The last never does: it has no next token.
    pub fn new(tokens: Vec<u32>, counts: impl Fn(usize) -> bool) -> Self {
        let mask = (0..tokens.len()).map(|at| at + 1 < tokens.len() && counts(at)).collect();
        Self { tokens, mask }
    }

    /// A chunk of text whose second half counts, as in llama-perplexity.
    pub fn chunk(tokens: Vec<u32>) -> Self {
        let half = tokens.len() / 2;
        Self::new(tokens, |at| at >= half)
    }

    /// The positions that count.
    pub fn scored(&self) -> impl Iterator<Item = usize> {
        (0..self.mask.len()).filter(|&at| self.mask[at])
    }
}

impl FromIterator<Sequence> for Batch {
    fn from_iter<I: IntoIterator<Item = Sequence>>(sequences: I) -> Self {
        Self(sequences.into_iter().collect())
    }
}

impl Batch {
    pub fn sequences(&self) -> &[Sequence] {
        &self.0
    }

    /// The sequences with these numbers.
    pub fn pick(&self, numbers: impl IntoIterator<Item = usize>) -> Self {
        numbers.into_iter().map(|at| self.0[at].clone()).collect()
    }

    pub fn longest(&self) -> usize {
        self.0.iter().map(|sequence| sequence.tokens.len()).max().unwrap_or(0)
    }

    pub fn n_tokens(&self) -> usize {
        self.0.iter().map(|sequence| sequence.tokens.len()).sum()
    }

    pub fn n_scored(&self) -> usize {
        self.0.iter().flat_map(Sequence::scored).count()
    }
}
