//! Safetensors headers.

use std::cmp::Reverse;
use std::collections::BTreeMap;

pub(crate) use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde_json::{Map, json};

use super::ByteRanges;
use crate::error::{Result, fault};
use crate::quant::GgmlType;
use crate::tensor::Shape;

/// The bytes that state the header's length. The header is padded to a multiple of them.
const LENGTH_BYTES: usize = 8;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Most headers are shorter, and so take one request to the Hub.
const FIRST_READ_BYTES: usize = 128 << 10;

const INCOMPLETE: &str = "an incomplete download";

/// The types that both formats have and that any reader can use as they are.
pub(crate) const SHARED_TYPES: [(Dtype, GgmlType); 8] = [
    (Dtype::F32, GgmlType::F32),
    (Dtype::F16, GgmlType::F16),
    (Dtype::BF16, GgmlType::BF16),
    (Dtype::F64, GgmlType::F64),
    (Dtype::I8, GgmlType::I8),
    (Dtype::I16, GgmlType::I16),
    (Dtype::I32, GgmlType::I32),
    (Dtype::I64, GgmlType::I64),
];

pub(crate) fn ggml_type(dtype: Dtype) -> Option<GgmlType> {
    SHARED_TYPES.iter().find(|pair| pair.0 == dtype).map(|pair| pair.1)
}

pub(crate) fn dtype(kind: GgmlType) -> Option<Dtype> {
    SHARED_TYPES.iter().find(|pair| pair.1 == kind).map(|pair| pair.0)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TensorInfo {
    pub name: String,
    pub shape: Shape,
    pub dtype: Dtype,
    /// The position of its data, from the file's start.
    pub offset: usize,
}

impl TensorInfo {
    pub fn bytes(&self) -> usize {
        self.shape.elements() * self.dtype.bitsize() / 8
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub metadata: BTreeMap<String, String>,
    pub tensors: Vec<TensorInfo>,
}

impl Header {
    pub fn is_at_start_of(bytes: &[u8]) -> bool {
        // No header is as long as 2^32 bytes.
        matches!(bytes, [_, _, _, _, 0, 0, 0, 0, b'{', ..])
    }

    /// Checks the whole header against the file. The tensors come in the file's order.
    pub fn read(file: &dyn ByteRanges) -> Result<Self> {
        let (header, data_start) = read_json(file)?;
        let mut tensors = Vec::new();
        for (name, info) in header.tensors().into_iter().collect::<BTreeMap<_, _>>() {
            let shape = Shape::new(info.shape.clone())
                .map_err(|fault| fault.about(format_args!("{}: `{name}`", file.location())))?;
            let offset = data_start + info.data_offsets.0;
            tensors.push(TensorInfo { name, shape, dtype: info.dtype, offset });
        }
        tensors.sort_by_key(|tensor| tensor.offset);
        Ok(Self { metadata: header.metadata().clone().into_iter().flatten().collect(), tensors })
    }

    /// Plans a file. The tensors stay in the order given, each with its offset, and those of a group
    /// lie together. A metadata value may be replaced later by one that is as long in JSON.
    pub fn lay_out(
        metadata: BTreeMap<String, String>,
        groups: impl IntoIterator<Item = Vec<(String, Shape, Dtype)>>,
    ) -> Self {
        let (mut header, mut ranks) = (Self { metadata, tensors: Vec::new() }, Vec::new());
        for (index, group) in groups.into_iter().enumerate() {
            let widest = group.iter().map(|it| it.2.bitsize()).max();
            for (name, shape, dtype) in group {
                ranks.push((Reverse(widest), index, Reverse(dtype.bitsize())));
                header.tensors.push(TensorInfo { name, shape, dtype, offset: 0 });
            }
        }
        // The format allows no gaps. Wider types go first, which aligns every tensor so long as each
        // group's size is a multiple of its widest type.
        let mut placed: Vec<_> = ranks.into_iter().zip(&mut header.tensors).collect();
        placed.sort_by_key(|it| it.0);
        let mut end = 0;
        for (_, tensor) in placed {
            tensor.offset = end;
            end += tensor.bytes();
        }
        let start = header.to_bytes().len();
        header.tensors.iter_mut().for_each(|tensor| tensor.offset += start);
        header
    }

    /// The length and the JSON, which come before the first tensor.
    pub fn to_bytes(&self) -> Vec<u8> {
        let start = self.tensors.iter().map(|tensor| tensor.offset).min().unwrap_or(0);
        let mut entries = Map::from_iter([("__metadata__".to_owned(), json!(self.metadata))]);
        for tensor in &self.tensors {
            let offsets = [tensor.offset - start, tensor.offset - start + tensor.bytes()];
            let entry =
                json!({ "dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets });
            entries.insert(tensor.name.clone(), entry);
        }
        let mut text = json!(entries).to_string().into_bytes();
        text.resize(text.len().next_multiple_of(LENGTH_BYTES), b' ');
        [&(text.len() as u64).to_le_bytes(), &text[..]].concat()
    }

    pub fn file_bytes(&self) -> usize {
        let ends = self.tensors.iter().map(|tensor| tensor.offset + tensor.bytes());
        ends.max().unwrap_or_else(|| self.to_bytes().len())
    }
}

/// The header's JSON, and the offset of the data that follows it.
fn read_json(file: &dyn ByteRanges) -> Result<(Metadata, usize)> {
    let (location, size) = (file.location(), file.size());
    let unreadable = |why: String| fault!("{location} {why}").hint("download or copy it again");
    let cut = || unreadable(format!("ends within its header, after {size} bytes: {INCOMPLETE}"));
    let damaged =
        |why: &str| unreadable(format!("is not a safetensors file, or is damaged: {why}"));

    let mut bytes = file.read(0..size.min(FIRST_READ_BYTES))?;
    let length = u64::from_le_bytes(*bytes.first_chunk().ok_or_else(cut)?);
    if length > MAX_HEADER_BYTES {
        return Err(damaged("its header is too large"));
    }
    let end = LENGTH_BYTES + length as usize;
    if end > size {
        return Err(cut());
    }
    if end > bytes.len() {
        bytes = file.read(0..end)?;
    }
    // Parsing checks that the tensors lie back to back, each with the size of its shape.
    let json = serde_json::from_slice::<Metadata>(&bytes[LENGTH_BYTES..end]);
    let json = json.map_err(|cause| damaged(&cause.to_string()))?;
    if json.data_len() != size - end {
        let why = format!("has {size} bytes, not as many as its header says: {INCOMPLETE}");
        return Err(unreadable(why));
    }
    Ok((json, end))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::InputFile;

    #[test]
    fn the_reference_reader_accepts_a_planned_file_with_every_tensor_aligned() {
        let tensors = [("odd", vec![3], Dtype::F16), ("wide \"x\"", vec![2, 2], Dtype::F32)]
            .map(|(name, shape, dtype)| vec![(name.to_owned(), Shape::new(shape).unwrap(), dtype)]);
        let mut header = Header::lay_out([("format".into(), "pt".into())].into(), tensors);
        let mut bytes = header.to_bytes();
        bytes.resize(header.file_bytes(), 0);
        let file = tempfile::NamedTempFile::new().unwrap();
        safetensors::SafeTensors::deserialize(&bytes).unwrap();
        std::fs::write(&file, bytes).unwrap();

        let read = Header::read(&*InputFile::open(file.path()).unwrap()).unwrap();
        header.tensors.reverse();
        assert_eq!(read, header);
        assert!(read.tensors.iter().all(|tensor| tensor.offset % 4 == 0));
    }
}
