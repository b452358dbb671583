//! GGUF: a header of typed keys and tensor descriptions, then aligned tensor data.

mod known_keys;
mod metadata;
mod read;
#[cfg(test)]
mod tests;
mod write;

use std::collections::BTreeSet;
use std::ops::Range;

pub(crate) use known_keys::KnownKey;
pub(crate) use metadata::{Array, Metadata, Value};

use crate::error::{Result, fault};
use crate::quant::GgmlType;
use crate::tensor::Shape;

pub(crate) const MAGIC: &[u8; 4] = b"GGUF";
/// ggml keeps a name and its terminator in 64 bytes.
pub(crate) const LONGEST_NAME: usize = 63;
const MAX_AXES: usize = 4;
const MAX_ALIGNMENT: u32 = 1 << 24;

/// Everything before the tensor data.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<TensorInfo>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TensorInfo {
    pub name: String,
    pub shape: Shape,
    pub kind: GgmlType,
    /// The data's offset from the file's start, not from the data section as in the header.
    pub offset: usize,
}

impl TensorInfo {
    pub fn bytes(&self) -> usize {
        self.kind.bytes(self.shape.elements())
    }

    /// Where its data lies in the file, without padding.
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.bytes()
    }
}

fn alignment(metadata: &Metadata) -> Result<usize> {
    match metadata.get("general.alignment") {
        None => Ok(32),
        Some(&Value::U32(bytes)) if bytes.is_power_of_two() && bytes <= MAX_ALIGNMENT => {
            Ok(bytes as usize)
        }
        Some(Value::U32(bytes)) => {
            Err(fault!("`general.alignment` is {bytes}, but must be a power of two up to 2^24"))
        }
        Some(_) => Err(fault!("`general.alignment` must be a u32")),
    }
}

/// The rules that hold for the tensors of every GGUF file, read or written.
fn check_tensors(tensors: &[TensorInfo]) -> Result<()> {
    let mut names = BTreeSet::new();
    for TensorInfo { name, shape, kind, .. } in tensors {
        if !names.insert(name) {
            return Err(fault!("there are two tensors named `{name}`"));
        }
        if !shape.width().is_multiple_of(kind.block()) {
            let (width, block) = (shape.width(), kind.block());
            return Err(fault!(
                "tensor `{name}` has rows of {width}, which {kind}'s block of {block} does not divide"
            ));
        }
    }
    Ok(())
}

fn check_axes(name: &str, axes: usize) -> Result<()> {
    if axes > MAX_AXES {
        return Err(fault!("tensor `{name}` has {axes} axes, and GGUF allows {MAX_AXES}"));
    }
    Ok(())
}
