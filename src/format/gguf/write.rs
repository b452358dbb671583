//! Lays out and writes a GGUF header.

use bytemuck::Pod;

use super::{
    Array, Header, LONGEST_NAME, MAGIC, Metadata, TensorInfo, Value, alignment, check_axes,
    check_tensors,
};
use crate::error::{Result, fault};
use crate::quant::GgmlType;
use crate::tensor::Shape;

const VERSION: u32 = 3;

impl Header {
    /// Places the tensors in order, and refuses what ggml could not load.
    pub fn lay_out(
        metadata: Metadata,
        tensors: impl IntoIterator<Item = (String, Shape, GgmlType)>,
    ) -> Result<Self> {
        let alignment = alignment(&metadata)?;
        if metadata.contains_key("") {
            return Err(fault!("a metadata key is empty"));
        }
        let unplaced = |(name, shape, kind)| TensorInfo { name, shape, kind, offset: 0 };
        let mut header = Self { metadata, tensors: tensors.into_iter().map(unplaced).collect() };
        check_tensors(&header.tensors)?;
        let mut end = header.to_bytes().len();
        for tensor in &mut header.tensors {
            check_axes(&tensor.name, tensor.shape.extents().len())?;
            check_name(&tensor.name)?;
            tensor.offset = end;
            end = end
                .checked_add(tensor.bytes().next_multiple_of(alignment))
                .ok_or_else(|| fault!("the tensors are too large for one file"))?;
        }
        Ok(header)
    }

    /// The header of a laid-out file, padded to the data section.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = Writer(MAGIC.to_vec());
        out.number(VERSION);
        out.size(self.tensors.len());
        out.size(self.metadata.len());
        for (key, value) in &self.metadata {
            out.string(key.as_bytes());
            out.value(value);
        }
        let data_start = self.tensors.iter().map(|tensor| tensor.offset).min().unwrap_or(0);
        for tensor in &self.tensors {
            out.string(tensor.name.as_bytes());
            out.number(tensor.shape.extents().len() as u32);
            tensor.shape.extents().iter().rev().for_each(|&extent| out.size(extent));
            out.number(tensor.kind.id());
            out.size(tensor.offset - data_start);
        }
        let Writer(mut bytes) = out;
        bytes.resize(self.padded(bytes.len()), 0);
        bytes
    }

    /// The whole file's size. ggml pads the last tensor too.
    pub fn file_bytes(&self) -> usize {
        let end = self.tensors.iter().map(|tensor| tensor.range().end).max();
        end.map_or_else(|| self.to_bytes().len(), |end| self.padded(end))
    }

    fn padded(&self, bytes: usize) -> usize {
        bytes.next_multiple_of(alignment(&self.metadata).expect("checked when the header was made"))
    }
}

fn check_name(name: &str) -> Result<()> {
    match name.len() {
        ..=LONGEST_NAME if !name.contains('\0') => Ok(()),
        ..=LONGEST_NAME => Err(fault!("the tensor name {name:?} holds a NUL, where ggml ends it")),
        bytes => Err(fault!(
            "the tensor name `{name}` has {bytes} bytes, and ggml loads at most {LONGEST_NAME}"
        )),
    }
}

struct Writer(Vec<u8>);

impl Writer {
    fn number<T: Pod>(&mut self, number: T) {
        self.0.extend_from_slice(bytemuck::bytes_of(&number));
    }

    fn size(&mut self, size: usize) {
        self.number(size as u64);
    }

    fn string(&mut self, bytes: &[u8]) {
        self.size(bytes.len());
        self.0.extend_from_slice(bytes);
    }

    fn typed<T: Pod>(&mut self, id: u32, number: T) {
        self.number(id);
        self.number(number);
    }

    fn value(&mut self, value: &Value) {
        match *value {
            Value::U8(number) => self.typed(0, number),
            Value::I8(number) => self.typed(1, number),
            Value::U16(number) => self.typed(2, number),
            Value::I16(number) => self.typed(3, number),
            Value::U32(number) => self.typed(4, number),
            Value::I32(number) => self.typed(5, number),
            Value::F32(number) => self.typed(6, number),
            Value::Bool(flag) => self.typed(7, u8::from(flag)),
            Value::String(ref text) => {
                self.number(8u32);
                self.string(text.as_bytes());
            }
            Value::Array(ref array) => {
                self.number(9u32);
                self.array(array);
            }
            Value::U64(number) => self.typed(10, number),
            Value::I64(number) => self.typed(11, number),
            Value::F64(number) => self.typed(12, number),
        }
    }

    fn array(&mut self, array: &Array) {
        match array {
            Array::U8(numbers) => self.numbers(0, numbers),
            Array::I8(numbers) => self.numbers(1, numbers),
            Array::U16(numbers) => self.numbers(2, numbers),
            Array::I16(numbers) => self.numbers(3, numbers),
            Array::U32(numbers) => self.numbers(4, numbers),
            Array::I32(numbers) => self.numbers(5, numbers),
            Array::F32(numbers) => self.numbers(6, numbers),
            Array::Bool(flags) => self.numbers::<u8>(7, bytemuck::cast_slice(flags)),
            Array::String(strings) => {
                self.typed(8, strings.len() as u64);
                strings.iter().for_each(|string| self.string(string));
            }
            Array::Array(arrays) => {
                self.typed(9, arrays.len() as u64);
                arrays.iter().for_each(|array| self.array(array));
            }
            Array::U64(numbers) => self.numbers(10, numbers),
            Array::I64(numbers) => self.numbers(11, numbers),
            Array::F64(numbers) => self.numbers(12, numbers),
        }
    }

    fn numbers<T: Pod>(&mut self, id: u32, numbers: &[T]) {
        self.typed(id, numbers.len() as u64);
        self.0.extend_from_slice(bytemuck::cast_slice(numbers));
    }
}
