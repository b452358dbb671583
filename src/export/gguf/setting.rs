//! The values of `metadata`, and the GGUF types that they get.

use std::mem::discriminant;

use crate::error::{Result, fault};
use crate::format::InputFile;
use crate::format::gguf::{Array, Value};

const MOST_BYTES: usize = 16 << 20;

/// A string, a boolean, a number, a list of strings, a number with its type, as `{ u64 = 1 }`, or a
/// file's text, as `{ file = "template.jinja" }`.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(untagged, deny_unknown_fields)]
pub(super) enum Setting {
    Bool(bool),
    Integer(i64),
    Float(f64),
    String(String),
    Strings(Vec<String>),
    Typed(Typed),
    File {
        /// A text file, relative to the recipe.
        file: String,
    },
}

/// A number with its GGUF type.
#[derive(Clone, Copy, Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Typed {
    U8(i64),
    I8(i64),
    U16(i64),
    I16(i64),
    U32(i64),
    I32(i64),
    U64(i64),
    I64(i64),
    F32(f64),
    F64(f64),
}

impl Setting {
    pub fn file(&self) -> Option<&str> {
        if let Self::File { file } = self { Some(file) } else { None }
    }

    /// The text is the same whichever line endings and byte order mark an editor saved.
    pub fn read(file: &InputFile) -> Result<Self> {
        let path = file.path().display();
        if file.bytes().len() > MOST_BYTES {
            return Err(fault!("{path} is over {} MiB, the limit for a value", MOST_BYTES >> 20));
        }
        match encoding_rs::UTF_8.decode(file.bytes()) {
            (text, _, false) => Ok(Self::String(text.replace("\r\n", "\n"))),
            _ => Err(fault!("{path} is not UTF-8").hint("save it in that encoding")),
        }
    }

    /// Converts the value to the type of `existing`. `why` starts the message for a type mismatch.
    pub fn value(&self, existing: Option<&Value>, why: &str) -> Result<Value> {
        let value = match self {
            Self::Bool(flag) => Value::Bool(*flag),
            Self::Integer(number) => integer_like(existing, *number).value()?,
            Self::Float(number) => float_like(existing, *number).value()?,
            Self::String(text) => text.as_str().into(),
            Self::Strings(texts) => Array::strings(texts).into(),
            Self::Typed(typed) => typed.value()?,
            Self::File { .. } => unreachable!("a file is read first"),
        };
        match existing {
            Some(existing) if !same_type(existing, &value) => {
                let (held, given) = (type_name(existing), type_name(&value));
                Err(fault!("{why} as {held}, and this is {given}")
                    .hint("a key keeps its type, because runtimes refuse any other"))
            }
            _ => Ok(value),
        }
    }
}

fn integer_like(existing: Option<&Value>, number: i64) -> Typed {
    match existing {
        Some(Value::U8(_)) => Typed::U8(number),
        Some(Value::I8(_)) => Typed::I8(number),
        Some(Value::U16(_)) => Typed::U16(number),
        Some(Value::I16(_)) => Typed::I16(number),
        Some(Value::I32(_)) => Typed::I32(number),
        Some(Value::U64(_)) => Typed::U64(number),
        Some(Value::I64(_)) => Typed::I64(number),
        Some(Value::F32(_) | Value::F64(_)) => float_like(existing, number as f64),
        _ => Typed::U32(number),
    }
}

fn float_like(existing: Option<&Value>, number: f64) -> Typed {
    if matches!(existing, Some(Value::F64(_))) { Typed::F64(number) } else { Typed::F32(number) }
}

impl Typed {
    fn value(self) -> Result<Value> {
        fn fit<T: TryFrom<i64>>(number: i64) -> Result<T> {
            T::try_from(number).map_err(|_| {
                fault!("{number} does not fit in {}", std::any::type_name::<T>())
                    .hint(format!("a new key can name its type, as in `{{ i64 = {number} }}`"))
            })
        }
        Ok(match self {
            Self::U8(number) => Value::U8(fit(number)?),
            Self::I8(number) => Value::I8(fit(number)?),
            Self::U16(number) => Value::U16(fit(number)?),
            Self::I16(number) => Value::I16(fit(number)?),
            Self::U32(number) => Value::U32(fit(number)?),
            Self::I32(number) => Value::I32(fit(number)?),
            Self::U64(number) => Value::U64(fit(number)?),
            Self::I64(number) => Value::I64(number),
            Self::F32(number) if (number as f32).is_finite() => Value::F32(number as f32),
            Self::F32(number) => return Err(fault!("{number:e} does not fit in f32")),
            Self::F64(number) => Value::F64(number),
        })
    }
}

fn same_type(a: &Value, b: &Value) -> bool {
    discriminant(a) == discriminant(b)
        && a.as_array().map(discriminant) == b.as_array().map(discriminant)
}

fn type_name(value: &Value) -> &'static str {
    match value {
        Value::U8(_) => "a u8",
        Value::I8(_) => "an i8",
        Value::U16(_) => "a u16",
        Value::I16(_) => "an i16",
        Value::U32(_) => "a u32",
        Value::I32(_) => "an i32",
        Value::U64(_) => "a u64",
        Value::I64(_) => "an i64",
        Value::F32(_) => "an f32",
        Value::F64(_) => "an f64",
        Value::Bool(_) => "a boolean",
        Value::String(_) => "a string",
        Value::Array(array) if matches!(**array, Array::String(_)) => "a list of strings",
        Value::Array(_) => "a list of non-string values",
    }
}
