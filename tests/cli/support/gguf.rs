//! A small GGUF writer and reader.

use half::{bf16, f16};
use indexmap::IndexMap;

/// ggml's type ids.
#[allow(dead_code, reason = "the reader needs the whole table, and tests name only some types")]
pub mod kind {
    macro_rules! kinds {
        ($($name:ident = $id:literal, $block:literal in $bytes:literal;)*) => {
            $(pub const $name: u32 = $id;)*

            /// The bytes that this many values take.
            pub fn bytes(kind: u32, values: usize) -> usize {
                match kind {
                    $($id => values * $bytes / $block,)*
                    _ => panic!("the tests do not know type {kind}"),
                }
            }
        };
    }

    kinds! {
        F32 = 0, 1 in 4; F16 = 1, 1 in 2; BF16 = 30, 1 in 2; I32 = 26, 1 in 4;
        Q4_0 = 2, 32 in 18; Q4_1 = 3, 32 in 20; Q5_0 = 6, 32 in 22; Q5_1 = 7, 32 in 24;
        Q8_0 = 8, 32 in 34; Q2_K = 10, 256 in 84; Q3_K = 11, 256 in 110; Q4_K = 12, 256 in 144;
        Q5_K = 13, 256 in 176; Q6_K = 14, 256 in 210; IQ4_NL = 20, 32 in 18;
        IQ4_XS = 23, 256 in 136; IQ1_S = 19, 256 in 50; IQ1_M = 29, 256 in 56;
        IQ2_XXS = 16, 256 in 66; IQ2_XS = 17, 256 in 74; IQ2_S = 22, 256 in 82;
        IQ3_XXS = 18, 256 in 98; IQ3_S = 21, 256 in 110; TQ1_0 = 34, 256 in 54;
        TQ2_0 = 35, 256 in 66; MXFP4 = 39, 32 in 17; NVFP4 = 40, 64 in 36; Q1_0 = 41, 128 in 18;
        Q2_0 = 42, 64 in 18;
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gguf {
    pub metadata: IndexMap<String, Value>,
    pub tensors: Vec<Tensor>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub name: String,
    /// Outermost axis first.
    pub shape: Vec<usize>,
    pub kind: u32,
    pub data: Vec<u8>,
}

macro_rules! values {
    ($($name:ident($number:ty) = $id:literal),*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub enum Value {
            $($name($number),)*
            Bool(bool),
            String(String),
            /// An empty one is written as an array of strings.
            Array(Vec<Value>),
        }

        impl Value {
            fn id(&self) -> u32 {
                match self {
                    $(Self::$name(_) => $id,)*
                    Self::Bool(_) => 7,
                    Self::String(_) => 8,
                    Self::Array(_) => 9,
                }
            }

            fn to_bytes(&self) -> Vec<u8> {
                match self {
                    $(Self::$name(number) => number.to_le_bytes().into(),)*
                    Self::Bool(flag) => vec![u8::from(*flag)],
                    Self::String(text) => string(text),
                    Self::Array(items) => {
                        let id = items.first().map_or(8, Self::id);
                        let head = id.to_le_bytes().into_iter().chain(size(items.len()));
                        head.chain(items.iter().flat_map(Self::to_bytes)).collect()
                    }
                }
            }

            fn parse(id: u32, rest: &mut Rest<'_>) -> Self {
                match id {
                    $($id => Self::$name(<$number>::from_le_bytes(rest.take())),)*
                    7 => Self::Bool(rest.take() != [0]),
                    8 => Self::String(rest.string()),
                    9 => {
                        let id = rest.u32();
                        Self::Array((0..rest.size()).map(|_| Self::parse(id, rest)).collect())
                    }
                    _ => panic!("unknown value type {id}"),
                }
            }
        }
    };
}

values!(
    U8(u8) = 0,
    I8(i8) = 1,
    U16(u16) = 2,
    I16(i16) = 3,
    U32(u32) = 4,
    I32(i32) = 5,
    F32(f32) = 6,
    U64(u64) = 10,
    I64(i64) = 11,
    F64(f64) = 12
);

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

impl Tensor {
    /// `kind` is F32, F16 or BF16.
    pub fn new(name: &str, shape: &[usize], kind: u32, values: &[f32]) -> Self {
        assert_eq!(values.len(), shape.iter().product::<usize>());
        let values = values.iter().copied();
        let data = match kind {
            kind::F32 => values.flat_map(f32::to_le_bytes).collect(),
            kind::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
            kind::BF16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
            _ => panic!("the tests cannot encode type {kind}"),
        };
        Self { name: name.into(), shape: shape.into(), kind, data }
    }

    /// Decodes F32, F16, BF16, Q8_0, Q5_0, Q5_1, Q4_0 or Q4_1.
    pub fn values(&self) -> Vec<f32> {
        let half = |bytes: &[u8]| f16::from_le_bytes([bytes[0], bytes[1]]).to_f32();
        // In Q5, the four bytes before the nibbles hold the fifth bits.
        let nibbles = |bytes: &[u8], scale: f32, least: f32| -> Vec<f32> {
            let (fifths, bytes) = bytes.split_at(bytes.len() - 16);
            let fifth = |at: usize| fifths.get(at / 8).map_or(0, |byte| byte >> (at % 8) & 1);
            let code = |at: usize| bytes[at % 16] >> (at / 16 * 4) & 15 | fifth(at) << 4;
            (0..32).map(|at| f32::from(code(at)) * scale + least).collect()
        };
        let decode = |block: &[u8]| match self.kind {
            kind::F32 => vec![f32::from_le_bytes(block.try_into().unwrap())],
            kind::F16 => vec![half(block)],
            kind::BF16 => vec![bf16::from_le_bytes([block[0], block[1]]).to_f32()],
            kind::Q8_0 => block[2..].iter().map(|&q| f32::from(q as i8) * half(block)).collect(),
            kind::Q4_0 => nibbles(&block[2..], half(block), -8.0 * half(block)),
            kind::Q5_0 => nibbles(&block[2..], half(block), -16.0 * half(block)),
            kind::Q4_1 | kind::Q5_1 => nibbles(&block[4..], half(block), half(&block[2..])),
            other => panic!("the tests cannot decode type {other}"),
        };
        let block = if matches!(self.kind, kind::F32 | kind::F16 | kind::BF16) { 1 } else { 32 };
        self.data.chunks(kind::bytes(self.kind, block)).flat_map(decode).collect()
    }

    /// Changes the values of a float tensor.
    pub fn edit(&mut self, change: impl FnOnce(&mut [f32])) {
        let mut values = self.values();
        change(&mut values);
        *self = Self::new(&self.name, &self.shape, self.kind, &values);
    }
}

impl Gguf {
    pub fn set(&mut self, key: &str, value: impl Into<Value>) -> &mut Self {
        self.metadata.insert(key.into(), value.into());
        self
    }

    #[track_caller]
    fn index(&self, name: &str) -> usize {
        let found = self.tensors.iter().position(|tensor| tensor.name == name);
        found.unwrap_or_else(|| panic!("no tensor is named {name}"))
    }

    #[track_caller]
    pub fn tensor(&self, name: &str) -> &Tensor {
        &self.tensors[self.index(name)]
    }

    #[track_caller]
    pub fn tensor_mut(&mut self, name: &str) -> &mut Tensor {
        let index = self.index(name);
        &mut self.tensors[index]
    }

    fn padded(&self, bytes: usize) -> usize {
        match self.metadata.get("general.alignment") {
            Some(&Value::U32(alignment @ 1..)) => bytes.next_multiple_of(alignment as usize),
            _ => bytes.next_multiple_of(32),
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut file =
            [*b"GGUF\x03\0\0\0", size(self.tensors.len()), size(self.metadata.len())].concat();
        for (key, value) in &self.metadata {
            file.extend([string(key), value.id().to_le_bytes().into(), value.to_bytes()].concat());
        }
        let mut data = Vec::new();
        for tensor in &self.tensors {
            file.extend(string(&tensor.name));
            file.extend((tensor.shape.len() as u32).to_le_bytes());
            file.extend(tensor.shape.iter().rev().flat_map(|&extent| size(extent)));
            file.extend(tensor.kind.to_le_bytes());
            file.extend(size(data.len()));
            data.extend(&tensor.data);
            data.resize(self.padded(data.len()), 0);
        }
        file.resize(self.padded(file.len()), 0);
        [file, data].concat()
    }

    /// As strict as ggml: tensors lie back to back, each padded, and nothing follows them.
    pub fn parse(file: &[u8]) -> Self {
        let mut rest = Rest(file);
        assert_eq!(&rest.take(), b"GGUF\x03\0\0\0");
        let (tensors, keys) = (rest.size(), rest.size());
        let mut gguf = Self::default();
        for _ in 0..keys {
            let (key, value) = (rest.string(), Value::parse(rest.u32(), &mut rest));
            assert_eq!(gguf.metadata.insert(key, value), None, "a key is repeated");
        }
        let described: Vec<_> = (0..tensors).map(|_| rest.tensor()).collect();
        let data = &file[gguf.padded(file.len() - rest.0.len())..];
        let mut end = 0;
        for (tensor, offset) in described {
            assert_eq!(offset, end, "{} is misplaced", tensor.name);
            let bytes = kind::bytes(tensor.kind, tensor.shape.iter().product());
            gguf.tensors.push(Tensor { data: data[offset..][..bytes].into(), ..tensor });
            end += gguf.padded(bytes);
        }
        assert_eq!(data.len(), end, "the file has the wrong length");
        gguf
    }
}

fn size(size: usize) -> [u8; 8] {
    (size as u64).to_le_bytes()
}

fn string(text: &str) -> Vec<u8> {
    [&size(text.len()), text.as_bytes()].concat()
}

struct Rest<'a>(&'a [u8]);

impl Rest<'_> {
    fn take<const N: usize>(&mut self) -> [u8; N] {
        self.0.split_off(..N).unwrap().try_into().unwrap()
    }

    fn u32(&mut self) -> u32 {
        u32::from_le_bytes(self.take())
    }

    fn size(&mut self) -> usize {
        u64::from_le_bytes(self.take()) as usize
    }

    fn string(&mut self) -> String {
        let length = self.size();
        String::from_utf8(self.0.split_off(..length).unwrap().into()).unwrap()
    }

    /// A tensor with no data yet, and its offset.
    fn tensor(&mut self) -> (Tensor, usize) {
        let name = self.string();
        let mut shape: Vec<_> = (0..self.u32()).map(|_| self.size()).collect();
        shape.reverse();
        (Tensor { name, shape, kind: self.u32(), data: Vec::new() }, self.size())
    }
}
