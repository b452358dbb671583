//! The table of ggml's tensor types.

use std::fmt;

use super::{Overflow, Request, float, fp4, fp8, source_only, ternary, vector};

type Encoder = fn(Request<'_>, &mut [u8]) -> Result<(), Overflow>;

/// A type's decoder and encoder.
pub(super) struct Codec {
    /// Dequantizes whole blocks.
    pub decode: fn(&[u8], &mut [f32]),
    /// Absent for types that can only be a source.
    pub encode: Option<Encoder>,
}

macro_rules! ggml_types {
    ($(
        $name:ident = $id:literal, $block:literal in $bytes:literal,
        $fallback:ident, $cost:literal, $needs_importance:literal, $codec:expr;
    )*) => {
        #[allow(non_camel_case_types, clippy::upper_case_acronyms, reason = "these are ggml's names")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) enum GgmlType {
            $($name = $id,)*
        }

        impl GgmlType {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            pub const fn name(self) -> &'static str {
                match self { $(Self::$name => stringify!($name),)* }
            }

            /// Values in a block.
            pub const fn block(self) -> usize {
                match self { $(Self::$name => $block,)* }
            }

            pub const fn block_bytes(self) -> usize {
                match self { $(Self::$name => $bytes,)* }
            }

            /// The type to use instead for rows that its block does not divide.
            pub const fn fallback(self) -> Self {
                match self { $(Self::$name => Self::$fallback,)* }
            }

            /// The estimated nanoseconds to encode a value.
            pub const fn cost(self) -> f32 {
                match self { $(Self::$name => $cost,)* }
            }

            /// Whether it loses too much without importance to be worth writing.
            pub const fn needs_importance(self) -> bool {
                match self { $(Self::$name => $needs_importance,)* }
            }

            fn codec(self) -> Codec {
                match self { $(Self::$name => $codec,)* }
            }
        }
    };
}

// name = id, values in bytes, fallback, cost, needs importance, codec
ggml_types! {
    F32 = 0, 1 in 4, F16, 0.3, false, float::F32;
    F16 = 1, 1 in 2, F16, 0.3, false, float::F16;
    BF16 = 30, 1 in 2, F16, 0.3, false, float::BF16;
    F8_E4M3 = 43, 1 in 1, F16, 0.3, false, fp8::F8_E4M3;

    Q4_0 = 2, 32 in 18, F16, 3.0, false, super::legacy::Q4_0;
    Q4_1 = 3, 32 in 20, F16, 3.0, false, super::legacy::Q4_1;
    Q5_0 = 6, 32 in 22, F16, 3.0, false, super::legacy::Q5_0;
    Q5_1 = 7, 32 in 24, F16, 3.0, false, super::legacy::Q5_1;
    Q8_0 = 8, 32 in 34, F16, 1.0, false, super::legacy::Q8_0;
    Q2_K = 10, 256 in 84, Q4_0, 3.0, false, super::k_offset::Q2_K;
    Q3_K = 11, 256 in 110, Q4_0, 3.0, false, super::k_signed::Q3_K;
    Q4_K = 12, 256 in 144, Q5_0, 3.0, false, super::k_offset::Q4_K;
    Q5_K = 13, 256 in 176, Q5_1, 3.0, false, super::k_offset::Q5_K;
    Q6_K = 14, 256 in 210, Q8_0, 3.0, false, super::k_signed::Q6_K;
    IQ4_NL = 20, 32 in 18, F16, 3.0, false, super::iq4::IQ4_NL;
    IQ4_XS = 23, 256 in 136, IQ4_NL, 3.0, false, super::iq4::IQ4_XS;

    IQ1_S = 19, 256 in 50, IQ4_NL, 20.0, true, vector::IQ1_S;
    IQ1_M = 29, 256 in 56, IQ4_NL, 20.0, true, vector::IQ1_M;
    IQ2_XXS = 16, 256 in 66, IQ4_NL, 20.0, true, vector::IQ2_XXS;
    IQ2_XS = 17, 256 in 74, IQ4_NL, 20.0, true, vector::IQ2_XS;
    IQ2_S = 22, 256 in 82, IQ4_NL, 20.0, true, vector::IQ2_S;
    IQ3_XXS = 18, 256 in 98, IQ4_NL, 20.0, true, vector::IQ3_XXS;
    IQ3_S = 21, 256 in 110, IQ4_NL, 20.0, false, vector::IQ3_S;
    TQ1_0 = 34, 256 in 54, Q4_0, 3.0, false, ternary::TQ1_0;
    TQ2_0 = 35, 256 in 66, Q4_0, 3.0, false, ternary::TQ2_0;
    MXFP4 = 39, 32 in 17, F16, 3.0, false, fp4::MXFP4;
    NVFP4 = 40, 64 in 36, Q4_0, 3.0, false, fp4::NVFP4;
    Q1_0 = 41, 128 in 18, Q4_0, 1.0, false, ternary::Q1_0;
    Q2_0 = 42, 64 in 18, Q4_0, 3.0, false, super::q2_0::Q2_0;

    Q8_1 = 9, 32 in 36, F16, 0.0, false, source_only::Q8_1;
    Q8_K = 15, 256 in 292, F16, 0.0, false, source_only::Q8_K;
    F64 = 28, 1 in 8, F16, 0.0, false, source_only::F64;
    I8 = 24, 1 in 1, F16, 0.0, false, source_only::I8;
    I16 = 25, 1 in 2, F16, 0.0, false, source_only::I16;
    I32 = 26, 1 in 4, F16, 0.0, false, source_only::I32;
    I64 = 27, 1 in 8, F16, 0.0, false, source_only::I64;
}

impl GgmlType {
    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|kind| kind.id() == id)
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|kind| kind.name().eq_ignore_ascii_case(name))
    }

    pub const fn id(self) -> u32 {
        self as u32
    }

    pub const fn is_quantized(self) -> bool {
        self.block() > 1
    }

    /// The bytes of a number of values that the block divides.
    pub const fn bytes(self, values: usize) -> usize {
        values / self.block() * self.block_bytes()
    }

    pub fn can_encode(self) -> bool {
        self.codec().encode.is_some()
    }

    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        assert_eq!(bytes.len(), self.bytes(values.len()));
        (self.codec().decode)(bytes, values);
    }

    pub fn encode(self, request: Request<'_>, bytes: &mut [u8]) -> Result<(), Overflow> {
        assert_eq!(bytes.len(), self.bytes(request.values.len()));
        self.codec().encode.expect("recipes admit only types with an encoder")(request, bytes)
    }
}

impl fmt::Display for GgmlType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
