//! Whole rows of one tensor, as bytes and as values, each made when first asked for.

use std::borrow::Cow;
use std::cell::OnceCell;

use crate::quant::Encoding;

pub(crate) struct Tile<'a> {
    encoding: Encoding,
    width: usize,
    /// Absent when the tile was computed as F32: the values are the bytes.
    bytes: Option<Cow<'a, [u8]>>,
    values: OnceCell<Vec<f32>>,
}

impl<'a> Tile<'a> {
    pub fn encoded(encoding: Encoding, width: usize, bytes: impl Into<Cow<'a, [u8]>>) -> Self {
        Self { encoding, width, bytes: Some(bytes.into()), values: OnceCell::new() }
    }

    pub fn computed(width: usize, values: Vec<f32>) -> Self {
        Self { encoding: Encoding::F32, width, bytes: None, values: values.into() }
    }

    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn bytes(&self) -> &[u8] {
        self.bytes.as_deref().unwrap_or_else(|| bytemuck::cast_slice(self.values()))
    }

    pub fn values(&self) -> &[f32] {
        self.values.get_or_init(|| {
            let bytes = self.bytes();
            let rows = bytes.len().checked_div(self.encoding.row_bytes(self.width)).unwrap_or(0);
            let mut values = vec![0.0; rows * self.width];
            self.encoding.decode(bytes, self.width, &mut values);
            values
        })
    }
}
