//! Tables beside the embedding, and which of their rows a token takes.

use super::Slot;

#[derive(Clone)]
pub(crate) struct Lookup {
    /// Where the rows go, side by side.
    pub slot: Slot,
    /// Without it, a token takes the row of its own id.
    pub hash: Option<NgramHash>,
}

/// Gives each head a row for the last 2, 3 or more tokens.
#[derive(Clone)]
pub(crate) struct NgramHash {
    /// One for each token of the longest n-gram, the newest first.
    pub multipliers: Vec<u64>,
    /// Each head's first row and number of rows. Those of the 2-grams come first.
    pub heads: Vec<(u64, u64)>,
    /// No n-gram reaches back past this token, and it stands in for those before it.
    pub eos: u32,
}

impl Lookup {
    pub fn rows(&self, tokens: &[u32]) -> Vec<usize> {
        match &self.hash {
            None => tokens.iter().map(|&token| token as usize).collect(),
            Some(hash) => (1..=tokens.len()).flat_map(|end| hash.rows(&tokens[..end])).collect(),
        }
    }
}

impl NgramHash {
    /// Those of the last token.
    fn rows(&self, tokens: &[u32]) -> Vec<usize> {
        let (last, before) = tokens.split_last().expect("there is a token");
        let earlier = before.iter().rev().take_while(|&&token| token != self.eos);
        let history = [last].into_iter().chain(earlier).chain(std::iter::repeat(&self.eos));
        let hashes = history.zip(&self.multipliers).scan(0, |hash, (&token, multiplier)| {
            *hash ^= multiplier.wrapping_mul(token.into());
            Some(*hash)
        });
        let by_length = self.heads.chunks(self.heads.len() / (self.multipliers.len() - 1));
        let rows = hashes.skip(1).zip(by_length).flat_map(|(hash, heads)| {
            heads.iter().map(move |(first, count)| (first + hash % count) as usize)
        });
        rows.collect()
    }
}
