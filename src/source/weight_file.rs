//! A safetensors file and its tensors.

use std::sync::Arc;

use crate::error::Result;
use crate::flow::Node;
use crate::format::InputFile;
use crate::format::safetensors::{self, Dtype, Header, TensorInfo};
use crate::quant::{Encoding, GgmlType};
use crate::tensor::Shape;

pub(super) struct WeightFile {
    pub name: String,
    pub header: Header,
    file: Arc<InputFile>,
}

/// A tensor as a file holds it.
#[derive(Clone)]
pub(super) struct Stored {
    pub file: Arc<WeightFile>,
    pub info: TensorInfo,
}

impl WeightFile {
    pub fn read(name: &str, file: Arc<InputFile>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { name: name.into(), header: Header::read(&*file)?, file }))
    }

    /// Whether its data can be read without a download.
    pub fn is_local(&self) -> bool {
        self.file.remote().is_none()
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
        let TensorInfo { shape, offset, .. } = &self.info;
        Node::stored(shape.clone(), Encoding::Ggml(kind), self.file.file.clone(), *offset)
    }
}
