//! Safetensors headers.

use std::collections::BTreeMap;

pub(crate) use safetensors::Dtype;
use safetensors::{SafeTensorError, SafeTensors};
use serde_json::{Map, json};

use super::InputFile;
use crate::error::{Fault, Result, fault};
use crate::quant::GgmlType;
use crate::tensor::Shape;

/// The bytes that state the header's length. The header is padded to a multiple of them.
const LENGTH_BYTES: usize = 8;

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
    /// From the file's start.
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
    pub fn read(file: &InputFile) -> Result<Self> {
        let (length, header) =
            SafeTensors::read_metadata(file.bytes()).map_err(|error| unreadable(file, &error))?;
        let mut tensors = Vec::new();
        for (name, info) in header.tensors().into_iter().collect::<BTreeMap<_, _>>() {
            let shape = Shape::new(info.shape.clone()).map_err(|fault| {
                fault.about(format_args!("{}: `{name}`", file.path().display()))
            })?;
            let offset = LENGTH_BYTES + length + info.data_offsets.0;
            tensors.push(TensorInfo { name, shape, dtype: info.dtype, offset });
        }
        tensors.sort_by_key(|tensor| tensor.offset);
        Ok(Self { metadata: header.metadata().clone().into_iter().flatten().collect(), tensors })
    }

    /// Plans a file. The tensors stay in the order given, each with its offset. A metadata value may
    /// be replaced later by one that is as long in JSON.
    pub fn lay_out(
        metadata: BTreeMap<String, String>,
        tensors: impl IntoIterator<Item = (String, Shape, Dtype)>,
    ) -> Self {
        let unplaced = |(name, shape, dtype)| TensorInfo { name, shape, dtype, offset: 0 };
        let mut header = Self { metadata, tensors: tensors.into_iter().map(unplaced).collect() };
        // Wider types go first, which aligns every tensor: the format allows no gaps.
        let mut placed: Vec<_> = header.tensors.iter_mut().collect();
        placed.sort_by_key(|tensor| std::cmp::Reverse(tensor.dtype.bitsize()));
        let mut end = 0;
        for tensor in placed {
            tensor.offset = end;
            end += tensor.bytes();
        }
        let start = header.to_bytes().len();
        header.tensors.iter_mut().for_each(|tensor| tensor.offset += start);
        header
    }

    /// All that comes before the first tensor.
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

fn unreadable(file: &InputFile, error: &SafeTensorError) -> Fault {
    let (path, bytes) = (file.path().display(), file.bytes().len());
    match error {
        SafeTensorError::HeaderTooSmall | SafeTensorError::InvalidHeaderLength => {
            fault!("{path} ends within its header, after {bytes} bytes: an incomplete download")
        }
        SafeTensorError::MetadataIncompleteBuffer => {
            fault!(
                "{path} has {bytes} bytes, not as many as its header says: an incomplete download"
            )
        }
        _ => fault!("{path} is not a safetensors file, or is damaged: {error}"),
    }
    .hint("download or copy it again")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reference_reader_accepts_a_planned_file_with_every_tensor_aligned() {
        let tensors = [("odd", vec![3], Dtype::F16), ("wide \"x\"", vec![2, 2], Dtype::F32)]
            .map(|(name, shape, dtype)| (name.to_owned(), Shape::new(shape).unwrap(), dtype));
        let mut header = Header::lay_out([("format".into(), "pt".into())].into(), tensors);
        let mut bytes = header.to_bytes();
        bytes.resize(header.file_bytes(), 0);
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();

        let read = Header::read(&InputFile::open(file.path()).unwrap()).unwrap();
        header.tensors.reverse();
        assert_eq!(read, header);
        assert!(read.tensors.iter().all(|tensor| tensor.offset % 4 == 0));
    }
}
