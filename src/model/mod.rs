//! Models: what flows along a recipe's edges.

mod gather;
pub(crate) mod matching;
pub(crate) mod naming;
mod origin;
mod place;
pub(crate) mod rotation;
mod scale_groups;
mod tensor;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) use origin::{Origin, Part};
pub(crate) use place::Place;
pub(crate) use scale_groups::{Group, OpenGroup, ScaleGroups};
pub(crate) use tensor::{Calibrated, Change, Rounding, Tensor};

use crate::arch;
use crate::arch::role::{EMBEDDING, Role, block_of};
use crate::error::{Fault, Result, fault};
use crate::format::InputFile;
use crate::format::gguf::{Array, Metadata, Value};
use crate::format::mnn::Net;
use crate::nn::Tower;
use crate::quant::{Encoding, GgmlType, Loader};

/// A model as some stage has it. It holds no weights, so a stage clones its input and edits that.
#[derive(Clone, Default)]
pub(crate) struct Model {
    /// GGUF's keys, whatever the source.
    pub metadata: Metadata,
    pub tensors: Vec<Tensor>,
    /// GGUF keys that the source does not determine, each with the fault to raise unless the
    /// recipe's `metadata` sets it.
    pub unsettled: Vec<(String, Fault)>,
    /// The settings for which llama.cpp would compute something other than the checkpoint does.
    /// `load` removes those that the recipe accepts, and the rest are errors in any stage that
    /// writes a GGUF or runs the model.
    pub differences: Vec<Difference>,
    /// How `load` made each tensor from a checkpoint, by GGUF name. Empty for other sources.
    pub origins: Arc<BTreeMap<String, Origin>>,
    /// The checkpoint's tensors that its GGUF leaves out and transformers needs, such as the towers.
    pub unconverted: Vec<Tensor>,
    /// The config.json of a checkpoint, as it stands in the folder.
    pub config: Option<Arc<serde_json::Map<String, serde_json::Value>>>,
    /// The MNN model that the tensors came from. They stay in its order.
    pub graph: Option<Arc<Net>>,
    /// The groups whose strength `equalize` left for `quantize` to choose.
    pub open_groups: Vec<OpenGroup>,
    pub papers: Arc<Papers>,
}

/// What a checkpoint's folder has for a model card or another folder, and GGUF has no key for.
#[derive(Clone, Default)]
pub(crate) struct Papers {
    /// The Hub's `pipeline_tag`.
    pub task: Option<String>,
    /// The repository that it was loaded from.
    pub repository: Option<String>,
    /// The name and the text of each file.
    pub licences: Vec<(String, String)>,
    /// The tokenizer's files and the like, by name. They are opened only for a recipe that copies them.
    pub companions: Vec<(String, Result<Arc<InputFile>>)>,
}

/// A setting of the checkpoint that GGUF cannot state, or that llama.cpp ignores.
#[derive(Clone)]
pub(crate) struct Difference {
    /// Its name in the folder's files, which is also its name in `accept`.
    pub setting: String,
    pub fault: Fault,
}

impl Difference {
    pub fn refusal(&self) -> Fault {
        let Self { setting, fault } = self;
        let mend = fault.hint.as_ref().map_or(String::new(), |hint| format!("{hint}. Or, "));
        fault.clone().hint(format!(
            "{mend}to convert it all the same, say `accept = [{setting:?}]` in the `load` stage"
        ))
    }

    /// Whether `load` left out a head or biases for it, so that no format has the whole model.
    pub fn loses_tensors(&self) -> bool {
        self.setting == arch::config::TIED || self.setting.contains("bias")
    }
}

impl Model {
    /// Records a [`Difference`]. The fault says what would differ, and its hint how to fix that.
    pub fn differ(&mut self, setting: &str, fault: Fault) {
        self.differences.push(Difference { setting: setting.into(), fault });
    }

    /// The errors for the differences that the recipe has not accepted.
    pub fn refusals(&self) -> impl Iterator<Item = Fault> {
        self.differences.iter().map(Difference::refusal)
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors.iter().find(|tensor| tensor.name == name)
    }

    /// For reports: `general.name`, or else the architecture.
    pub fn name(&self) -> &str {
        let stated = self.metadata.get("general.name").and_then(Value::as_str);
        stated.or(self.architecture_name()).unwrap_or("model")
    }

    pub fn architecture_name(&self) -> Option<&str> {
        self.metadata.get("general.architecture")?.as_str()
    }

    /// The vocabulary, which is empty without a tokenizer.
    pub fn tokens(&self) -> &[Vec<u8>] {
        match self.metadata.get("tokenizer.ggml.tokens").and_then(Value::as_array) {
            Some(Array::String(tokens)) => tokens,
            _ => &[],
        }
    }

    /// Whether its checkpoint has vision or audio towers.
    pub fn has_towers(&self) -> bool {
        self.unconverted.iter().any(|tensor| arch::towers::holds(&tensor.name))
    }

    /// Whether the embedding is the output head too.
    pub fn is_tied(&self) -> bool {
        !self.tensors.iter().any(|tensor| Role::of(&tensor.name) == Role::Head)
    }

    pub fn is_draft(&self, tensor: &Tensor) -> bool {
        let [blocks, drafts] = ["block_count", "nextn_predict_layers"]
            .map(|key| self.hyperparameter(key).unwrap_or(0));
        drafts > 0 && block_of(&tensor.name).is_some_and(|it| it + drafts >= blocks)
    }

    /// Its config.json. Fails unless it is a whole model from a checkpoint, as a folder needs.
    pub fn checkpoint_config(
        &self,
        loader: Loader,
    ) -> Result<&serde_json::Map<String, serde_json::Value>> {
        let config = self.config.as_deref().filter(|_| self.tower().is_some_and(|it| it.is_ok()));
        config.ok_or_else(|| {
            let hint = match loader {
                Loader::Transformers => "for the tensors alone, end `path` in `.safetensors`",
                _ => "load the folder that holds config.json, and leave `part` out",
            };
            let format = loader.format();
            fault!("a folder of {format} needs a whole Hugging Face checkpoint as its source")
                .hint(hint)
        })
    }

    /// The type that runtimes compute in: the 16-bit one of config.json, or else the embedding's.
    pub fn float_type(&self) -> GgmlType {
        let tables = self
            .config
            .iter()
            .flat_map(|it| [Some(&**it), it.get("text_config").and_then(|it| it.as_object())]);
        let names = tables
            .flatten()
            .flat_map(|it| ["dtype", "torch_dtype"].map(|key| it.get(key)?.as_str()));
        let stored = self.origins.get(EMBEDDING).map(|origin| origin.parts[0].node.encoding());
        match (names.flatten().next(), stored) {
            (Some("bfloat16"), _) => GgmlType::BF16,
            (Some("float16"), _) => GgmlType::F16,
            (_, Some(Encoding::Ggml(kind @ (GgmlType::BF16 | GgmlType::F16)))) => kind,
            _ => GgmlType::F32,
        }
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

    /// The model's modules, which its tensors are checked against. `None` for an unknown
    /// architecture.
    pub fn tower(&self) -> Option<Result<Tower>> {
        let shapes = self.tensors.iter().map(|tensor| (tensor.name.as_str(), tensor.shape()));
        Some(arch::of(&self.metadata)?.tower(&self.metadata, shapes.collect()))
    }

    /// Each tensor's index, by name.
    pub fn indices(&self) -> BTreeMap<String, usize> {
        self.tensors.iter().map(|tensor| tensor.name.clone()).zip(0..).collect()
    }
}
