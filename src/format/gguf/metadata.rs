//! GGUF's typed keys and values.

use indexmap::IndexMap;

/// Keys in file order. Remove with `shift_remove`, which keeps it.
pub(crate) type Metadata = IndexMap<String, Value>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value {
    U8(u8),
    I8(i8),
    U16(u16),
    I16(i16),
    U32(u32),
    I32(i32),
    F32(f32),
    Bool(bool),
    String(String),
    /// Shared, because every stage copies the metadata and a vocabulary is large.
    Array(std::sync::Arc<Array>),
    U64(u64),
    I64(i64),
    F64(f64),
}

#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::enum_variant_names, reason = "these are GGUF's names")]
pub(crate) enum Array {
    U8(Vec<u8>),
    I8(Vec<i8>),
    U16(Vec<u16>),
    I16(Vec<i16>),
    U32(Vec<u32>),
    I32(Vec<i32>),
    F32(Vec<f32>),
    Bool(Vec<bool>),
    /// Bytes, because some vocabularies hold tokens that are not UTF-8.
    String(Vec<Vec<u8>>),
    Array(Vec<Array>),
    U64(Vec<u64>),
    I64(Vec<i64>),
    F64(Vec<f64>),
}

impl Array {
    /// One of its numbers or flags.
    pub fn item(&self, at: usize) -> Option<Value> {
        match self {
            Self::U32(items) => items.get(at).copied().map(Value::U32),
            Self::I32(items) => items.get(at).copied().map(Value::I32),
            Self::U64(items) => items.get(at).copied().map(Value::U64),
            Self::F32(items) => items.get(at).copied().map(Value::F32),
            Self::Bool(items) => items.get(at).copied().map(Value::Bool),
            _ => None,
        }
    }
}

impl Value {
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) => Some(text),
            _ => None,
        }
    }

    pub fn as_array(&self) -> Option<&Array> {
        match self {
            Self::Array(array) => Some(array),
            _ => None,
        }
    }

    /// Any integer that is not negative.
    pub fn as_usize(&self) -> Option<usize> {
        match *self {
            Self::U8(number) => Some(number.into()),
            Self::U16(number) => Some(number.into()),
            Self::U32(number) => number.try_into().ok(),
            Self::U64(number) => number.try_into().ok(),
            Self::I8(number) => number.try_into().ok(),
            Self::I16(number) => number.try_into().ok(),
            Self::I32(number) => number.try_into().ok(),
            Self::I64(number) => number.try_into().ok(),
            _ => None,
        }
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.to_owned())
    }
}

impl From<Array> for Value {
    fn from(array: Array) -> Self {
        Self::Array(array.into())
    }
}

impl Array {
    pub fn strings<T: AsRef<str>>(strings: impl IntoIterator<Item = T>) -> Self {
        Self::String(strings.into_iter().map(|text| text.as_ref().into()).collect())
    }
}
