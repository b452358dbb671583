//! The tokens that llama.cpp puts around an input.

use super::{Algorithm, Keys};
use crate::tokenizer::pre_tokenizer::Text;

pub struct Frame {
    /// Before and after one input.
    pub single: [Option<u32>; 2],
    /// Before a pair, after each of its texts, and between them.
    pub pair: [Option<u32>; 3],
}

impl Frame {
    pub fn new(keys: Keys<'_>, algorithm: &Algorithm<'_>) -> Self {
        // These are llama.cpp's defaults for a model without the keys: BOS, EOS and separator.
        let (ids, flags) = match algorithm {
            Algorithm::Bpe(bpe) => {
                ([Some(11), None, None], [bpe.pre.adds_bos, false, bpe.pre.adds_separator])
            }
            Algorithm::SentencePiece(_) => ([Some(1), Some(2), None], [true, false, false]),
            Algorithm::WordPiece(_) => ([Some(101), None, Some(102)], [true, false, true]),
            Algorithm::Unigram(_) => ([None, Some(1), None], [false, true, false]),
        };
        let [bos, eos, separator] =
            [0, 1, 2].map(|at| keys.id(["bos", "eos", "seperator"][at]).or(ids[at]));
        let [adds_bos, adds_eos, adds_separator] = [0, 1, 2].map(|at| {
            keys.flag(["add_bos_token", "add_eos_token", "add_sep_token"][at], flags[at])
        });
        // Gemma 4 gets its BOS, and WordPiece both its tokens, whatever the flags say.
        let is_gemma4 = matches!(algorithm, Algorithm::Bpe(bpe) if bpe.pre.text == Text::Gemma4);
        let first = bos.filter(|_| adds_bos || is_gemma4);
        let single = match algorithm {
            Algorithm::WordPiece(_) => [bos, separator],
            _ => [first, eos.filter(|_| adds_eos)],
        };
        let closing = eos.or(separator).filter(|_| adds_eos);
        let pair = [first, closing, separator.filter(|_| adds_separator)];
        Self { single, pair }
    }
}
