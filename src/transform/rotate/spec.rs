//! A Hadamard spec as a recipe writes it. Each application has its own keys.

use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::error::{Result, fault};
use crate::model::matching::{Layers, Match};
use crate::model::rotation::{self, Permutation};
use crate::numeric::random::Random;

/// Larger blocks gain little, and cost the runtime more.
const LARGEST_AUTO: usize = 1024;

/// One rotation: H(signs · x) over each block of channels, where H is the normalised Sylvester
/// Walsh-Hadamard matrix.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(untagged, deny_unknown_fields)]
#[schemars(rename = "HadamardSpec")]
pub(crate) enum Spec {
    /// Rotates the columns of matrices. The runtime must rotate their inputs.
    BeforeMatmul {
        #[serde(rename = "application")]
        _application: BeforeMatmul,
        r#match: Match,
        layers: Option<Layers>,
        #[serde(default)]
        block_size: BlockSize,
        #[serde(default)]
        signs: Signs,
        input_permutation: Option<Permutation>,
    },
    /// Rotates an embedding, and a tied head with it. The runtime must restore each row that it looks up.
    AfterEmbeddingLookup {
        #[serde(rename = "application")]
        _application: AfterEmbeddingLookup,
        r#match: Match,
        #[serde(default)]
        block_size: BlockSize,
        #[serde(default)]
        signs: Signs,
    },
    /// Rotates one of the model's inner spaces. That cancels in the weights, so the file runs anywhere.
    Fused {
        application: Fusion,
        #[serde(default)]
        block_size: BlockSize,
        #[serde(default)]
        signs: Signs,
    },
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
pub(crate) enum BeforeMatmul {
    BeforeMatmul,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
pub(crate) enum AfterEmbeddingLookup {
    AfterEmbeddingLookup,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Fusion {
    pub fused: Fused,
}

/// An inner space of the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Fused {
    /// Each attention head's values.
    Values,
    /// The residual stream. This unties a tied head.
    Residual,
}

/// A power of two that divides the width, or by default "auto": the largest, up to 1024.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(untagged)]
pub(crate) enum BlockSize {
    Fixed(NonZeroU32),
    Auto(Auto),
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub(crate) enum Auto {
    Auto,
}

/// One ±1 for each channel of the full width.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Signs {
    /// All +1.
    #[default]
    Identity,
    /// A seed and a width give the same signs in every version of pipe.
    Seed(u64),
    /// The signs themselves.
    Explicit(Vec<i64>),
}

impl Spec {
    /// Whether the runtime must apply the rotation to the activations.
    pub fn is_online(&self) -> bool {
        !matches!(self, Self::Fused { .. })
    }

    pub fn transform(&self) -> (BlockSize, &Signs) {
        let (Self::BeforeMatmul { block_size, signs, .. }
        | Self::AfterEmbeddingLookup { block_size, signs, .. }
        | Self::Fused { block_size, signs, .. }) = self;
        (*block_size, signs)
    }
}

impl Default for BlockSize {
    fn default() -> Self {
        Self::Auto(Auto::Auto)
    }
}

impl BlockSize {
    pub fn check(self) -> Result<()> {
        match self {
            Self::Fixed(size) if !size.is_power_of_two() => {
                Err(fault!("the block size {size} is not a power of two")
                    .hint(format!("use {} or \"auto\"", 1u32 << size.ilog2())))
            }
            _ => Ok(()),
        }
    }

    /// The size for `width`, which `what` describes. `all_widths` is the bitwise or of the widths
    /// that share an automatic size.
    pub fn resolve(self, width: usize, all_widths: usize, what: &str) -> Result<usize> {
        let largest = |widths: usize| 1 << (widths | LARGEST_AUTO).trailing_zeros();
        match self {
            Self::Auto(_) if width % 2 == 1 => {
                Err(fault!("{what} is {width}, which is odd and cannot be rotated"))
            }
            Self::Auto(_) => Ok(largest(all_widths)),
            Self::Fixed(size) if width.is_multiple_of(size.get() as usize) => {
                Ok(size.get() as usize)
            }
            Self::Fixed(size) => {
                Err(fault!("the block size {size} does not divide {what}, {width}")
                    .hint(format!("use {} or \"auto\"", largest(all_widths))))
            }
        }
    }
}

impl Signs {
    pub fn check(&self) -> Result<()> {
        let Self::Explicit(signs) = self else { return Ok(()) };
        match signs.iter().position(|sign| !matches!(sign, 1 | -1)) {
            Some(index) => Err(fault!("{} is not a sign", signs[index])
                .hint("write 1 or -1")
                .at(format!("/explicit/{index}"))),
            None => Ok(()),
        }
    }

    pub fn resolve(&self, width: usize, what: &str) -> Result<rotation::Signs> {
        match self {
            Self::Identity => Ok(rotation::Signs::Identity),
            Self::Seed(seed) => {
                let mut random = Random::new(*seed);
                Ok(rotation::Signs::Explicit((0..width).map(|_| if random.next() >> 63 == 0 { 1 } else { -1 }).collect()))
            }
            Self::Explicit(signs) if signs.len() == width => Ok(rotation::Signs::Explicit(signs.iter().map(|sign| *sign as i8).collect())),
            Self::Explicit(signs) => Err(fault!("there are {} signs, but {what} is {width}", signs.len())
                .hint("signs cover the full width, not one block: write a spec for each width, or use a seed")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_gives_the_same_signs_for_ever() {
        // SplitMix64's published first output for the seed 0.
        assert_eq!(Random::new(0).next(), 0xe220_a839_7b1d_cdaf);
        let expected = [-1, -1, -1, 1, 1, -1, -1, -1, 1, -1, 1, -1, 1, -1, 1, 1];
        assert_eq!(
            Signs::Seed(1).resolve(16, "").unwrap(),
            rotation::Signs::Explicit(expected.into())
        );
    }
}
