//! A safetensors file and its tensors. One on the Hub is downloaded when its data is first needed.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::store::Store;
use crate::error::{Fault, Result, fault};
use crate::flow::{Extent, Node, Read, Tile};
use crate::format::safetensors::{self, Dtype, Header, TensorInfo};
use crate::format::{ByteRanges, InputFile};
use crate::quant::{Encoding, GgmlType};
use crate::tensor::Shape;

pub(super) struct WeightFile {
    pub name: String,
    pub header: Header,
    store: Arc<dyn Store>,
    mapped: OnceLock<Result<Arc<InputFile>>>,
}

/// A tensor as a file holds it.
#[derive(Clone)]
pub(super) struct Stored {
    pub file: Arc<WeightFile>,
    pub info: TensorInfo,
}

impl WeightFile {
    pub fn local(name: &str, file: Arc<InputFile>, store: Arc<dyn Store>) -> Result<Arc<Self>> {
        let header = Header::read(&*file)?;
        Ok(Arc::new(Self { name: name.into(), header, store, mapped: Ok(file).into() }))
    }

    pub fn remote(name: &str, file: &dyn ByteRanges, store: Arc<dyn Store>) -> Result<Arc<Self>> {
        let header = Header::read(file)?;
        Ok(Arc::new(Self { name: name.into(), header, store, mapped: OnceLock::new() }))
    }

    pub fn mapped(&self) -> Result<&Arc<InputFile>> {
        self.mapped.get_or_init(|| self.download()).as_ref().map_err(Fault::clone)
    }

    /// Whether its data can be read without a download.
    pub fn is_local(&self) -> bool {
        self.mapped.get().is_some()
    }

    fn download(&self) -> Result<Arc<InputFile>> {
        let file = InputFile::open(&self.store.fetch(&self.name)?)?;
        // The download was checked against its hash, and the ranged request was not.
        if Header::read(&*file)? != self.header {
            let fault =
                fault!("{} arrived with a different header than the Hub first sent", self.name);
            return Err(fault.hint("run again"));
        }
        Ok(file)
    }

    /// The tensors in the file's order.
    pub fn tensors(self: &Arc<Self>) -> impl Iterator<Item = Stored> {
        self.header.tensors.iter().map(|info| Stored { file: self.clone(), info: info.clone() })
    }
}

impl Stored {
    /// The same bytes under another type and shape.
    pub fn viewed(&self, dtype: Dtype, extents: Vec<usize>) -> Result<Self> {
        let info = TensorInfo { dtype, shape: Shape::new(extents)?, ..self.info.clone() };
        assert_eq!(info.bytes(), self.info.bytes(), "a view covers its tensor");
        Ok(Self { file: self.file.clone(), info })
    }

    /// A plain read of the tensor, if ggml has its type.
    pub fn node(&self) -> Option<Node> {
        Some(self.node_as(safetensors::ggml_type(self.info.dtype)?))
    }

    /// A plain read of the tensor's bytes as another type of the same size.
    pub fn node_as(&self, kind: GgmlType) -> Node {
        let encoding = Encoding::Ggml(kind);
        Node::read(self.info.shape.clone(), encoding, Rows { tensor: self.clone(), encoding })
    }
}

struct Rows {
    tensor: Stored,
    encoding: Encoding,
}

impl Rows {
    fn byte_range(&self, rows: Range<usize>) -> Range<usize> {
        let TensorInfo { offset, shape, .. } = &self.tensor.info;
        let start_of = |row| offset + row * self.encoding.row_bytes(shape.width());
        start_of(rows.start)..start_of(rows.end)
    }
}

impl Read for Rows {
    fn tile(&self, rows: Range<usize>) -> Result<Tile<'_>> {
        let bytes = self.tensor.file.mapped()?.read(self.byte_range(rows))?;
        Ok(Tile::encoded(self.encoding, self.tensor.info.shape.width(), bytes))
    }

    fn extents(&self, rows: Range<usize>) -> Vec<Extent> {
        let file = self.tensor.file.mapped.get().cloned().and_then(Result::ok);
        Vec::from_iter(file.map(|file| Extent { file, range: self.byte_range(rows) }))
    }
}
