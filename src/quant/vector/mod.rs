//! IQ1, IQ2 and IQ3: blocks of 256 whose values come from a codebook, 4 or 8 at a time.
//!
//! A value is its entry's level, signed or shifted, times its sub-block's scale. That scale is an
//! odd multiple of the block's f16 unit.

mod codebook;
mod group;
mod ladder;
mod layout;
mod search;
mod tables;

use codebook::Codebook;
use layout::{Field, Layout};
use search::Tuning;

use super::types::Codec;
use super::{GgmlType, kernel};

const BLOCK: usize = 256;

/// The values that share a byte of signs.
const GROUP: usize = 8;

/// How far the IQ1 types shift their levels, up or down: ggml's `IQ1S_DELTA`.
const SHIFT: f32 = 0.125;

struct Vector {
    kind: GgmlType,
    book: &'static Codebook,
    sub_block: usize,
    /// The constant that ggml multiplies the stored `d` by.
    unit_factor: f32,
    signs: Signs,
    layout: Layout,
    tuning: Tuning,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Signs {
    /// A bit for each value.
    Free,
    /// Seven bits for each group, which has an even number of negative values.
    Even,
    /// Levels have their own sign. A bit for each sub-block moves them down by [`SHIFT`], not up.
    ShiftedSubBlocks,
    /// The same, with a bit for each group.
    ShiftedGroups,
}

macro_rules! codecs {
    ($($name:ident { $($fields:tt)* })*) => {$(
        pub(super) const $name: Codec = {
            const VECTOR: Vector = Vector { kind: GgmlType::$name, $($fields)* };
            Codec {
                decode: |bytes, values| VECTOR.decode(bytes, values),
                encode: Some(|request, bytes| kernel::encode(&VECTOR, request, bytes)),
            }
        };
    )*};
}

const UNIT_FIRST: Field = Field::at(0, 4, 4);

codecs! {
    IQ1_S {
        book: &tables::IQ1, sub_block: 32, unit_factor: 1.0, signs: Signs::ShiftedSubBlocks,
        layout: Layout {
            unit: UNIT_FIRST,
            entries: [Field::at(16, 8, 8), Field::at(272, 3, 3).fours_every(16)],
            multiples: Field::at(284, 3, 16),
            signs: Field::at(287, 1, 16),
        },
        tuning: Tuning { size: 1.25, spacing: 0.15, trials: [1, 2, 8] },
    }
    IQ1_M {
        book: &tables::IQ1, sub_block: 16, unit_factor: 1.0, signs: Signs::ShiftedGroups,
        layout: Layout {
            entries: [Field::at(0, 8, 8), Field::at(256, 3, 4)],
            signs: Field::at(259, 1, 4),
            multiples: Field::at(384, 3, 3).fours_every(16),
            unit: Field::at(396, 4, 16),
        },
        tuning: Tuning { size: 1.22, spacing: 0.2, trials: [1, 2, 6] },
    }
    IQ2_XXS {
        book: &tables::IQ2_XXS, sub_block: 32, unit_factor: 0.125, signs: Signs::Even,
        layout: Layout {
            unit: UNIT_FIRST,
            entries: [Field::at(16, 8, 8).fours_every(64), Field::ABSENT],
            signs: Field::at(48, 7, 7).fours_every(64),
            multiples: Field::at(76, 4, 64),
        },
        tuning: Tuning { size: 35.0, spacing: 0.2, trials: [1, 2, 12] },
    }
    IQ2_XS {
        book: &tables::IQ2_XS, sub_block: 16, unit_factor: 0.125, signs: Signs::Even,
        layout: Layout {
            unit: UNIT_FIRST,
            entries: [Field::at(16, 9, 16), Field::ABSENT],
            signs: Field::at(25, 7, 16),
            multiples: Field::at(528, 4, 4),
        },
        tuning: Tuning { size: 35.0, spacing: 0.2, trials: [1, 3, 12] },
    }
    IQ2_S {
        book: &tables::IQ2_S, sub_block: 16, unit_factor: 0.125, signs: Signs::Free,
        layout: Layout {
            unit: UNIT_FIRST,
            entries: [Field::at(16, 8, 8), Field::at(528, 2, 2)],
            signs: Field::at(272, 8, 8),
            multiples: Field::at(592, 4, 4),
        },
        tuning: Tuning { size: 37.0, spacing: 0.2, trials: [1, 2, 12] },
    }
    IQ3_XXS {
        book: &tables::IQ3_XXS, sub_block: 32, unit_factor: 0.25, signs: Signs::Even,
        layout: Layout {
            unit: UNIT_FIRST,
            entries: [Field::at(16, 8, 8), Field::ABSENT],
            signs: Field::at(528, 7, 7).fours_every(32),
            multiples: Field::at(556, 4, 32),
        },
        tuning: Tuning { size: 46.0, spacing: 0.15, trials: [2, 3, 14] },
    }
    IQ3_S {
        book: &tables::IQ3_S, sub_block: 32, unit_factor: 1.0, signs: Signs::Free,
        layout: Layout {
            unit: UNIT_FIRST,
            entries: [Field::at(16, 8, 8), Field::at(528, 1, 1)],
            signs: Field::at(592, 8, 8),
            multiples: Field::at(848, 4, 4),
        },
        tuning: Tuning { size: 10.6, spacing: 0.14, trials: [1, 2, 14] },
    }
}
