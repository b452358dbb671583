//! `imatrix-weight`: attaches each matrix's per-channel importance.

use std::collections::BTreeSet;

use super::{Binder, Edge, Paths, Stage};
use crate::arch::role::Role;
use crate::calibrate::imatrix::{Gaps, Source};
use crate::error::{Fault, Result, fault};
use crate::flow::{Fact, Provenance};
use crate::format::gguf::{Metadata, Value};
use crate::format::imatrix::Imatrix;
use crate::model::{Model, Tensor};
use crate::quant::Importance;

/// Attaches per-channel importance, so that `quantize` protects the channels that matter most.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ImatrixWeight {
    /// An importance matrix (GGUF, legacy `.dat` or HExState's), or a list of them to merge.
    #[schemars(extend("minItems" = 1))]
    file: Paths,
    /// What to do when a matrix that is to be quantized has no entry.
    #[serde(default)]
    missing: Missing,
}

/// What becomes of a matrix with no entry. Embeddings and the output head never need one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Missing {
    /// Quantizing it is an error.
    #[default]
    Error,
    /// All its channels matter alike.
    Uniform,
}

impl Stage for ImatrixWeight {
    fn check(&self, input: Edge, faults: &mut Vec<Fault>) -> Edge {
        let misplaced = if input.quantized {
            Some(("importance after quantizing has no effect", "put this stage before `quantize`"))
        } else if input.transformed || input.rotated_online {
            Some((
                "an imatrix does not fit a model that has been equalized or rotated",
                "put this stage before `equalize` and `rotate`, which carry the importance along",
            ))
        } else if input.weighted {
            Some(("importance is already attached", "to merge files, list them in one `file`"))
        } else {
            None
        };
        faults.extend(misplaced.map(|(message, hint)| Fault::new(message).hint(hint).at("/input")));
        Edge { weighted: true, ..input }
    }

    fn reads(&self) -> Vec<(String, &str)> {
        self.file.by_key("/file")
    }

    fn bind(&self, input: &Model, binder: &mut Binder<'_>) -> Result<Model> {
        refuse_transformed(&input.metadata)?;
        let sources = self.open(input, binder)?;
        let mut model = input.clone();
        let mut gaps = Gaps::default();
        for tensor in &mut model.tensors {
            let entries: Vec<_> =
                sources.iter().filter_map(|source| source.entry(input, tensor)).collect();
            let importance = if !entries.is_empty() {
                gaps.measure(tensor, &entries)
            } else if self.missing == Missing::Uniform && is_matmul_weight(tensor) {
                Importance::uniform(tensor.shape())
            } else {
                // `quantize` reports the missing entry if it quantizes this tensor.
                continue;
            };
            tensor.importance = Some(Fact::known(importance));
        }
        binder.warnings.extend(gaps.warnings());
        let names = Vec::from_iter(binder.inputs.iter().map(|it| Provenance::name_now(&it.file)));
        describe_files(&sources, names.join(", "), &mut model.metadata);
        Ok(model)
    }
}

impl ImatrixWeight {
    /// Reads every file, and checks that it fits the model and the other files.
    fn open(&self, model: &Model, binder: &mut Binder<'_>) -> Result<Vec<Source>> {
        let (mut sources, mut faults) = (Vec::new(), Vec::new());
        for (key, path) in self.reads() {
            let opened = binder.open(&key, path).and_then(|file| {
                let source = Source { path: path.into(), imatrix: Imatrix::read(&file)? };
                source.check_unit(sources.first())?;
                binder.warnings.extend(source.check_fit(model)?.map(|note| note.at(&key)));
                Ok(source)
            });
            match opened {
                Ok(source) => sources.push(source),
                Err(fault) => faults.push(fault.at(key)),
            }
        }
        let mut faults = faults.into_iter();
        let first = faults.next();
        binder.faults.extend(faults);
        first.map_or(Ok(sources), Err)
    }
}

/// Refuses a model that was saved equalized or rotated. An imatrix does not record its model, so
/// the original's would be applied unnoticed.
pub(super) fn refuse_transformed(metadata: &Metadata) -> Result<()> {
    match metadata.keys().find(|key| {
        *key == crate::transform::basis::TRANSFORMS || crate::model::rotation::is_key(key)
    }) {
        Some(key) => Err(fault!(
            "the model was equalized or rotated before it was saved (it has `{key}`), so its \
             channels are not those that an imatrix of the original describes"
        )
        .hint("load the original, and attach the imatrix before `equalize` or `rotate`")
        .at("/input")),
        None => Ok(()),
    }
}

/// Embeddings are looked up, and llama-imatrix leaves the head out by default.
fn is_matmul_weight(tensor: &Tensor) -> bool {
    let shape = tensor.shape();
    let exempt = matches!(Role::of(&tensor.name), Role::Head | Role::Embedding);
    shape.rows() > 1 && shape.width() > 0 && !exempt
}

fn describe_files(sources: &[Source], names: String, metadata: &mut Metadata) {
    let imatrices = || sources.iter().map(|source| &source.imatrix);
    let datasets = imatrices().flat_map(|imatrix| &imatrix.datasets);
    let datasets: BTreeSet<_> =
        datasets.filter_map(|path| path.rsplit(['/', '\\']).next()).collect();
    let entries: BTreeSet<_> = imatrices().flat_map(|imatrix| imatrix.entries.keys()).collect();
    let chunks =
        imatrices().filter_map(|imatrix| imatrix.chunk_count).fold(0, usize::saturating_add);
    describe(metadata, [names, Vec::from_iter(datasets).join(", ")], entries.len(), chunks);
}

/// Sets llama-quantize's keys. Inputs go by their hashes, so that renaming an input changes no output byte.
pub(super) fn describe(
    metadata: &mut Metadata,
    [file, dataset]: [String; 2],
    entries: usize,
    chunks: usize,
) {
    metadata.retain(|key, _| !key.starts_with("quantize.imatrix."));
    let count =
        |count: usize| (count > 0).then(|| Value::U32(count.try_into().unwrap_or(u32::MAX)));
    let keys = [
        ("file", Some(Value::String(file))),
        ("dataset", (!dataset.is_empty()).then_some(Value::String(dataset))),
        ("entries_count", count(entries)),
        ("chunks_count", count(chunks)),
    ];
    for (key, value) in keys {
        metadata.extend(value.map(|value| (format!("quantize.imatrix.{key}"), value)));
    }
}
