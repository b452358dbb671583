//! `calibrate`: runs the model on text, and attaches each matrix's input statistics.

use std::sync::Arc;

use super::imatrix_weight::{describe, refuse_transformed};
use super::text::{self, Text};
use super::{Binder, Edge, Paths, Stage};
use crate::calibrate::text::CALIBRATION;
use crate::calibrate::{Calibration, Method};
use crate::error::{Fault, Result, fault};
use crate::flow::{Output, Provenance};
use crate::format::imatrix::{Measurements, to_gguf};
use crate::model::Model;
use crate::report;
use crate::runner::Network;

/// What a file's metadata calls the built-in text.
const BUILT_IN: &str = "pipe's built-in text";

/// Runs the model on text and attaches importance, the output head's included.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Calibrate {
    /// Plain text or JSON Lines, like what the model will read: a file or a list of files. By
    /// default, a built-in text of conversations, prose, code, mathematics and other languages.
    #[schemars(extend("minItems" = 1))]
    text: Option<Paths>,
    /// How many chunks to take from the files' starts, in all. By default all, or 32,768 tokens of
    /// the built-in text.
    #[schemars(range(min = 1))]
    chunks: Option<u32>,
    /// The tokens in a chunk.
    #[serde(default = "usual_context")]
    #[schemars(range(min = 4, max = 65536))]
    context: u32,
    /// Whether to measure the covariances of each matrix's inputs and gradients, for error feedback.
    /// It loses less, takes longer and needs scratch space. By default, only without `text`.
    covariance: Option<bool>,
    /// Whether to measure this model's gradients. Without them it is quicker: a `target` goes by what
    /// each kind of tensor usually costs, and errors are fed back only along rows. By default true.
    gradients: Option<bool>,
    /// A file for the importance as a GGUF imatrix, relative to `--out`.
    save: Option<String>,
    /// A file for each expert's count of tokens and the chosen dampings, relative to `--out`.
    json: Option<String>,
}

fn usual_context() -> u32 {
    512
}

impl Stage for Calibrate {
    fn check(&self, input: Edge, faults: &mut Vec<Fault>) -> Edge {
        let misplaced = [
            (
                input.quantized,
                "/input",
                "importance after quantizing has no effect",
                "put this stage before `quantize`",
            ),
            (
                input.weighted,
                "/input",
                "importance is already attached",
                "keep one stage that attaches it",
            ),
            (
                input.transformed && self.save.is_some(),
                "/save",
                "an imatrix of an equalized or rotated model would not fit the original",
                "put this stage before `equalize` and `rotate`, which carry the importance along",
            ),
        ];
        let first = misplaced.into_iter().find(|(holds, ..)| *holds);
        faults.extend(first.map(|(_, key, message, hint)| Fault::new(message).hint(hint).at(key)));
        Edge { weighted: true, ..input }
    }

    fn bind(&self, input: &Model, binder: &mut Binder<'_>) -> Result<Model> {
        let network =
            Network::of(input, self.context as usize).map_err(|fault| fault.at("/input"))?;
        let text = Text::read(binder, self.text.as_ref(), &CALIBRATION, &network, self.chunks)?;
        let tokens = text.identity();
        binder.depends_on(&tokens);
        let name = binder.ancestors.fingerprint(&tokens.into());
        let gradients = self.gradients.unwrap_or(true);
        let covariance = self.covariance.unwrap_or(self.text.is_none() && gradients);
        let method = Method { has_covariance: covariance, has_gradients: gradients };
        let storage = (binder.division, binder.task_cache);
        let calibration = Arc::new(Calibration::new(network, text.chunks, name, method, storage));
        binder.surveys.extend(calibration.surveys());
        let report = |path| report::calibration::json(path, calibration.clone(), &text.parts);
        binder.outputs.extend(self.json.as_deref().map(report));
        let mut datasets = Vec::from_iter(text.files.iter().map(|it| Provenance::name_now(it)));
        datasets.extend(self.text.is_none().then(|| BUILT_IN.into()));
        if let Some(path) = &self.save {
            binder.faults.extend(refuse_transformed(&input.metadata).err());
            binder.outputs.push(imatrix(path, calibration.clone(), datasets.clone()));
        }
        if !covariance && input.tensors.iter().any(|tensor| tensor.rotations() > 0) {
            let warning = fault!(
                "a rotation has evened out the importance, so there is little left to measure"
            );
            binder.warnings.push(
                warning.hint("calibrate before `rotate`, or set `covariance = true`").at("/input"),
            );
        }
        let (mut model, mut entries) = (input.clone(), 0);
        for measured in calibration.measured() {
            let index = measured.index;
            let tensor = &mut model.tensors[index];
            tensor.importance =
                Some(calibration.moments.map(move |sums| sums.value[&index].importance()));
            tensor.measured = Some(Arc::new(measured));
            entries += 1;
        }
        let chunks = calibration.batch.sequences().len();
        describe(
            &mut model.metadata,
            ["measured by pipe".into(), datasets.join(", ")],
            entries,
            chunks,
        );
        Ok(model)
    }

    fn reads(&self) -> Vec<(String, &str)> {
        self.text.iter().flat_map(|paths| paths.by_key(text::KEY)).collect()
    }

    fn writes(&self) -> Vec<(&'static str, &str)> {
        let paths = [("/save", &self.save), ("/json", &self.json)];
        paths.into_iter().filter_map(|(key, path)| Some((key, path.as_deref()?))).collect()
    }
}

fn imatrix(path: &str, calibration: Arc<Calibration>, names: Vec<String>) -> Output {
    Output::report(Some(path.into()), calibration.moments.needs(), move || {
        let (network, batch) = (calibration.network(), &calibration.batch);
        let entries = calibration.moments.get().value.iter().map(|(&index, sums)| Measurements {
            name: &network.model.tensors[index].name,
            squares: &sums.squares,
            counts: sums.counts.iter().map(|&count| count as f32).collect(),
        });
        to_gguf(&names, [batch.sequences().len(), batch.longest()], &entries.collect::<Vec<_>>())
    })
}
