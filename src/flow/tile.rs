//! Whole rows of one tensor, as bytes and as values, each made when first asked for.

use std::borrow::Cow;
use std::cell::{OnceCell, RefCell};

use crate::quant::Encoding;

pub(crate) struct Tile<'a> {
    encoding: Encoding,
    width: usize,
    /// Absent when the tile was computed as F32: the values are the bytes.
    bytes: Option<Cow<'a, [u8]>>,
    values: OnceCell<Values>,
}

/// A buffer that the thread's next tile decodes into, which saves clearing a new one.
struct Values(Vec<f32>);

/// A thread holds two tiles at a time: one, and its rounded form.
const MAX_SPARE: usize = 2;

thread_local! {
    static SPARE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

impl Drop for Values {
    fn drop(&mut self) {
        SPARE.with_borrow_mut(|spare| {
            if spare.len() < MAX_SPARE {
                spare.push(std::mem::take(&mut self.0));
            }
        });
    }
}

impl<'a> Tile<'a> {
    pub fn encoded(encoding: Encoding, width: usize, bytes: impl Into<Cow<'a, [u8]>>) -> Self {
        Self { encoding, width, bytes: Some(bytes.into()), values: OnceCell::new() }
    }

    pub fn computed(width: usize, values: Vec<f32>) -> Self {
        Self { encoding: Encoding::F32, width, bytes: None, values: Values(values).into() }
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
        let Values(values) = self.values.get_or_init(|| {
            let bytes = self.bytes();
            let rows = bytes.len().checked_div(self.encoding.row_bytes(self.width)).unwrap_or(0);
            let mut values = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
            values.resize(rows * self.width, 0.0);
            self.encoding.decode(bytes, self.width, &mut values);
            Values(values)
        });
        values
    }
}
