//! The presets of llama-quantize (`src/llama-quant.cpp` at commit f5e6915c2), as data.

use std::sync::LazyLock;

use super::mix::When::{self, *};
use crate::arch::role::Role::{self, *};
use crate::quant::GgmlType::{self, *};
use crate::quant::{Encoding, Loader, Scheme};

/// A mix of types: llama.cpp's `llama_ftype`, or one scheme for every matrix of a folder.
#[derive(Clone)]
pub(crate) struct Preset {
    pub name: &'static str,
    /// Its `general.file_type`.
    pub file_type: Option<u32>,
    /// The type of a tensor that no exception covers. Absent for a plain copy, or a scheme.
    pub base: Option<GgmlType>,
    pub scheme: Option<Scheme>,
    /// The preset's own exceptions, which apply between its family's two lists.
    own: &'static [Exception],
    pub(super) family: Family,
    /// Whether the embedding and the head are Q8_0.
    has_large_ends: bool,
}

/// Tensors in this role take this type when all the conditions hold. The first that applies wins.
pub(super) type Exception = (Role, &'static [When], GgmlType);

/// Presets that share exceptions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    /// No shared exceptions: only the preset's own apply.
    Plain,
    Standard,
    /// The IQ1 and IQ2 presets, which llama.cpp decides in a branch of their own.
    LowBit,
    /// Experts take MXFP4.
    Mxfp4Moe,
}

impl Family {
    /// The exceptions before and after a preset's own.
    fn exceptions(self) -> [&'static [Exception]; 2] {
        match self {
            Self::Plain | Self::Mxfp4Moe => [&[], &[]],
            Self::Standard => [
                &[
                    (Head, &[Falcon], Q8_0),
                    (Head, &[Indivisible], Q8_0),
                    (Value, &[EightExperts], Q8_0),
                    (Key, &[EightExperts], Q8_0),
                ],
                &[(Head, &[], Q6_K)],
            ],
            Self::LowBit => [
                &[
                    (Head, &[Falcon], Q8_0),
                    (Head, &[Indivisible], Q8_0),
                    (Head, &[], Q5_K),
                    (Value, &[Gqa4], Q4_K),
                    (Value, &[FourOrMoreExperts], Q4_K),
                    (Key, &[EightExperts], Q4_K),
                    (Output, &[EightExperts], Q5_K),
                ],
                &[(Embedding, &[], Q2_K), (Value, &[], Q2_K), (Down, &[FirstEighth], Q2_K)],
            ],
        }
    }
}

const fn preset(
    name: &'static str,
    file_type: u32,
    base: GgmlType,
    family: Family,
    own: &'static [Exception],
) -> Preset {
    Preset {
        name,
        file_type: Some(file_type),
        base: Some(base),
        scheme: None,
        own,
        family,
        has_large_ends: false,
    }
}

const COPY: Preset =
    Preset { file_type: None, base: None, ..preset("COPY", 0, F32, Family::Plain, &[]) };

const MIXTRAL_OUTPUT: Exception = (Output, &[EightExperts, NotFalcon], Q5_K);
const IQ1: &[Exception] = &[(Output, &[], IQ2_XXS)];
const LARGER_IQ2: &[Exception] = &[
    (Embedding, &[], IQ3_S),
    (Value, &[], IQ3_S),
    (Output, &[], IQ3_S),
    (Down, &[FirstEighth], IQ3_S),
];
const IQ4: &[Exception] =
    &[(Value, &[Gqa4], Q5_K), MIXTRAL_OUTPUT, (Down, &[FirstEighth, NoImatrix], Q5_K)];

#[rustfmt::skip]
const PRESETS: &[Preset] = {
    use Family::*;
    &[
        preset("F32", 0, F32, Plain, &[]),
        preset("F16", 1, F16, Plain, &[]),
        preset("BF16", 32, BF16, Plain, &[]),
        preset("Q8_0", 7, Q8_0, Plain, &[]),
        preset("Q6_K", 18, Q6_K, Standard, &[]),
        preset("Q5_1", 9, Q5_1, Standard, &[]),
        preset("Q5_0", 8, Q5_0, Standard, &[(Down, &[FirstEighth, Imatrix], Q5_1)]),
        preset("Q4_1", 3, Q4_1, Standard, &[]),
        preset("Q4_0", 2, Q4_0, Standard, &[(Down, &[FirstEighth, Imatrix], Q4_1)]),
        preset("Q5_K_M", 17, Q5_K, Standard, &[(Value, &[UseMoreBits], Q6_K), (Down, &[UseMoreBits], Q6_K)]),
        preset("Q5_K_S", 16, Q5_K, Standard, &[]),
        preset("Q4_K_M", 15, Q4_K, Standard, &[
            (Value, &[UseMoreBits], Q6_K),
            MIXTRAL_OUTPUT,
            (Down, &[Falcon, FirstSixteenth], Q6_K),
            (Down, &[Falcon, UseMoreBits], Q5_K),
            (Down, &[UseMoreBits], Q6_K),
        ]),
        preset("Q4_K_S", 14, Q4_K, Standard, &[
            (Value, &[First(4)], Q5_K),
            MIXTRAL_OUTPUT,
            (Down, &[FirstEighth, NotFalcon], Q5_K),
        ]),
        preset("Q3_K_L", 13, Q3_K, Standard, &[
            (Value, &[], Q5_K),
            (Output, &[Falcon], Q4_K),
            (Output, &[EightExperts], Q3_K),
            (Output, &[], Q5_K),
            (Down, &[Falcon], Q4_K),
            (Down, &[], Q5_K),
        ]),
        preset("Q3_K_M", 12, Q3_K, Standard, &[
            (Value, &[First(2)], Q5_K),
            (Value, &[], Q4_K),
            MIXTRAL_OUTPUT,
            (Output, &[NotFalcon], Q4_K),
            (Down, &[FirstSixteenth], Q5_K),
            (Down, &[NotFalcon], Q4_K),
            (Down, &[UseMoreBits], Q4_K),
        ]),
        preset("Q3_K_S", 11, Q3_K, Standard, &[MIXTRAL_OUTPUT]),
        preset("Q2_K", 10, Q2_K, Standard, &[
            (Value, &[Gqa4], Q4_K),
            (Value, &[], Q3_K),
            MIXTRAL_OUTPUT,
            (Output, &[NotFalcon], Q3_K),
            (Down, &[], Q3_K),
        ]),
        preset("Q2_K_S", 21, Q2_K, Standard, &[(Value, &[Gqa4], Q4_K), (Down, &[FirstEighth], Q4_K)]),
        preset("IQ4_NL", 25, IQ4_NL, Standard, IQ4),
        preset("IQ4_XS", 30, IQ4_XS, Standard, IQ4),
        preset("IQ3_M", 27, IQ3_S, Standard, &[
            (Value, &[], Q4_K),
            MIXTRAL_OUTPUT,
            (Output, &[NotFalcon], Q4_K),
            (Down, &[FirstEighth], Q4_K),
            (Down, &[EightExperts, UseMoreBits], Q4_K),
        ]),
        preset("IQ3_S", 26, IQ3_S, Standard, &[(Value, &[Gqa4], Q4_K), MIXTRAL_OUTPUT]),
        preset("IQ3_XS", 22, IQ3_S, Standard, &[
            (Query, &[], IQ3_XXS),
            (Key, &[], IQ3_XXS),
            (Value, &[Gqa4], Q4_K),
            MIXTRAL_OUTPUT,
            (Gate, &[Middle], IQ3_XXS),
            (Up, &[Middle], IQ3_XXS),
        ]),
        preset("IQ3_XXS", 23, IQ3_XXS, Standard, &[
            (Head, &[], Q5_K),
            (Embedding, &[], IQ3_S),
            (Query, &[], IQ2_S),
            (Key, &[], IQ2_S),
            (Value, &[Gqa4], Q4_K),
            (Value, &[NoImatrix], IQ3_S),
            MIXTRAL_OUTPUT,
            (Output, &[NotFalcon], IQ3_S),
            (Down, &[FirstEighth, NoImatrix], Q4_K),
            (Down, &[NoImatrix], Q3_K),
        ]),
        preset("IQ2_M", 29, IQ2_S, LowBit, LARGER_IQ2),
        preset("IQ2_S", 28, IQ2_XS, LowBit, LARGER_IQ2),
        preset("IQ2_XS", 20, IQ2_XS, LowBit, &[]),
        preset("IQ2_XXS", 19, IQ2_XXS, LowBit, &[]),
        preset("IQ1_M", 31, IQ1_M, LowBit, IQ1),
        preset("IQ1_S", 24, IQ1_S, LowBit, IQ1),
        preset("TQ2_0", 37, TQ2_0, Standard, &[(Embedding, &[], Q4_K)]),
        preset("TQ1_0", 36, TQ1_0, Standard, &[(Embedding, &[], Q4_K)]),
        preset("Q2_0", 41, Q2_0, Standard, &[(Embedding, &[], Q4_K)]),
        preset("Q1_0", 40, Q1_0, Standard, &[]),
        preset("MXFP4_MOE", 38, Q8_0, Mxfp4Moe, &[]),
        COPY,
    ]
};

const ALIASES: &[(&str, &str)] = &[("Q3_K", "Q3_K_M"), ("Q4_K", "Q4_K_M"), ("Q5_K", "Q5_K_M")];

/// Publishers make these by llama-quantize's `--output-tensor-type` and `--token-embedding-type`.
const WITH_LARGE_ENDS: [(&str, &str); 5] = [
    ("Q6_K_L", "Q6_K"),
    ("Q5_K_L", "Q5_K_M"),
    ("Q4_K_L", "Q4_K_M"),
    ("Q3_K_XL", "Q3_K_L"),
    ("Q2_K_L", "Q2_K"),
];

static ALL: LazyLock<Vec<Preset>> = LazyLock::new(|| {
    let variant = |(name, base)| {
        let base = PRESETS.iter().find(|it| it.name == base)?;
        Some(Preset { name, has_large_ends: true, ..base.clone() })
    };
    let schemes = Scheme::usual().map(|(name, it)| Preset { name, scheme: Some(it), ..COPY });
    let variants = WITH_LARGE_ENDS.into_iter().filter_map(variant);
    PRESETS.iter().cloned().chain(variants).chain(schemes).collect()
});

impl Preset {
    pub fn names() -> impl Iterator<Item = &'static str> {
        ALL.iter().map(|preset| preset.name).chain(ALIASES.iter().map(|(alias, _)| *alias))
    }

    pub fn from_name(name: &str) -> Option<&'static Self> {
        let alias = ALIASES.iter().find(|(alias, _)| alias.eq_ignore_ascii_case(name));
        let name = alias.map_or(name, |(_, name)| name);
        ALL.iter().find(|preset| preset.name.eq_ignore_ascii_case(name))
    }

    pub(super) fn exceptions(&self) -> impl Iterator<Item = &'static Exception> {
        const ENDS: &[Exception] = &[(Head, &[], Q8_0), (Embedding, &[], Q8_0)];
        let [before, after] = self.family.exceptions();
        [if self.has_large_ends { ENDS } else { &[] }, before, self.own, after]
            .into_iter()
            .flatten()
    }

    /// Floats gain nothing, and some types are only for models that were trained in them.
    pub fn gains_by_transforms(&self) -> bool {
        let is_exact =
            matches!(self.base, None | Some(F32 | F16 | BF16 | TQ1_0 | TQ2_0 | Q1_0 | Q2_0));
        self.scheme.is_some() || !is_exact && self.family != Family::Mxfp4Moe
    }

    /// Whether its bytes leave a target no better mix.
    pub fn is_best_mix(&self) -> bool {
        let has_no_rival = |it: Scheme| it.loader == Loader::Vllm || [2, 8].contains(&it.bits());
        !self.gains_by_transforms()
            || self.base == Some(Q8_0)
            || self.scheme.is_some_and(has_no_rival)
    }
}

/// Whether the type loses too much without importance to be worth writing.
pub(super) fn demands_importance(encoding: Encoding, preset: Option<&Preset>) -> bool {
    match encoding {
        Encoding::Ggml(Q2_K) => preset.is_some_and(|preset| preset.name == "Q2_K_S"),
        Encoding::Ggml(kind) => kind.needs_importance(),
        Encoding::Grid(_) | Encoding::Scheme(_) => false,
    }
}
