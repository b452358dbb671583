//! Models: what flows along a recipe's edges, and how one is opened.

pub(crate) mod architecture;
pub(crate) mod calibration;
pub(crate) mod checkpoint;
mod config;
pub(crate) mod forward;
pub(crate) mod rotation;
mod source;
mod tensor;
mod tokenizer;
mod wiring;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) use source::{Address, Folder, Opened, open, open_source};
pub(crate) use tensor::{Change, Rounding, Tensor};
pub(crate) use tokenizer::Tokenizer;
pub(crate) use wiring::{Link, Space, Wires};

use crate::error::Fault;
use crate::format::gguf::{Metadata, Value};
use crate::format::mnn::Net;

/// A model as some stage has it. It holds no weights, so a stage clones its input and edits that.
#[derive(Clone, Default)]
pub(crate) struct Model {
    /// GGUF's keys, whatever the source.
    pub metadata: Metadata,
    pub tensors: Vec<Tensor>,
    /// GGUF keys that the source leaves open, each with the fault to raise unless `metadata` sets it.
    pub unsettled: Vec<(String, Fault)>,
    /// How `load` made each tensor from a checkpoint, by GGUF name. Empty for other sources.
    pub origins: Arc<BTreeMap<String, checkpoint::Origin>>,
    /// The MNN model that the tensors came from, and that they stay in the order of.
    pub graph: Option<Arc<Net>>,
}

impl Model {
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors.iter().find(|tensor| tensor.name == name)
    }

    pub fn architecture_name(&self) -> Option<&str> {
        self.metadata.get("general.architecture")?.as_str()
    }

    pub fn is_rotated_online(&self) -> bool {
        self.metadata.keys().any(|key| rotation::is_key(key))
    }

    /// A key under the architecture's name, such as `attention.head_count`.
    pub fn setting(&self, key: &str) -> Option<&Value> {
        self.metadata.get(&format!("{}.{key}", self.architecture_name()?))
    }

    pub fn hyperparameter(&self, key: &str) -> Option<usize> {
        self.setting(key)?.as_usize()
    }

    pub fn number(&self, key: &str) -> Option<f32> {
        match *self.setting(key)? {
            Value::F32(number) => Some(number),
            _ => None,
        }
    }
}
