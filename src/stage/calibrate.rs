//! `calibrate`: runs the model on text, and attaches each matrix's input statistics.

use std::sync::Arc;

use super::imatrix_weight::{describe, refuse_transformed};
use super::text::{self, Text};
use super::{Binder, Edge, Paths, Stage};
use crate::calibrate::{Calibration, Measured};
use crate::error::{Fault, Result, fault};
use crate::flow::{Output, Provenance};
use crate::format::InputFile;
use crate::format::imatrix::{Measurements, to_gguf};
use crate::model::Model;
use crate::runner::Network;

/// Runs the model on text and attaches importance, the output head's included.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Calibrate {
    /// Plain text or JSON Lines, like what the model will read: a file or a list of files.
    #[schemars(extend("minItems" = 1))]
    text: Paths,
    /// How many chunks to take from the files' starts, in all. By default, all.
    #[schemars(range(min = 1))]
    chunks: Option<u32>,
    /// The tokens in a chunk.
    #[serde(default = "usual_context")]
    #[schemars(range(min = 4, max = 65536))]
    context: u32,
    /// Whether to measure each input's whole covariance, for error feedback. It loses less, takes
    /// longer and needs space under `--out`.
    #[serde(default)]
    covariance: bool,
    /// A file for the importance as a GGUF imatrix, relative to `--out`.
    save: Option<String>,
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
        let text = Text::read(binder, &self.text, &network, self.chunks)?;
        let name = binder.ancestors.fingerprint(&text.identity());
        let calibration = Arc::new(Calibration::new(network, text.chunks, name, self.covariance));
        if let Some(path) = &self.save {
            binder.faults.extend(refuse_transformed(&input.metadata).err());
            binder.outputs.push(imatrix(path, calibration.clone(), text.files));
        }
        if !self.covariance && input.tensors.iter().any(|tensor| tensor.rotations() > 0) {
            let warning = fault!(
                "a rotation has evened out the importance, so there is little left to measure"
            );
            binder.warnings.push(
                warning.hint("calibrate before `rotate`, or set `covariance = true`").at("/input"),
            );
        }
        let (mut model, mut entries) = (input.clone(), 0);
        for index in calibration.network.matrices() {
            let tensor = &mut model.tensors[index];
            tensor.importance =
                Some(calibration.moments.map(move |sums| sums.value[&index].importance()));
            tensor.measured = Some(Arc::new(Measured { calibration: calibration.clone(), index }));
            entries += 1;
        }
        describe(&mut model.metadata, &[], entries, calibration.batch.sequences().len());
        Ok(model)
    }

    fn reads(&self) -> Vec<(String, &str)> {
        self.text.by_key(text::KEY)
    }

    fn writes(&self) -> Vec<(&'static str, &str)> {
        self.save.iter().map(|path| ("/save", path.as_str())).collect()
    }
}

fn imatrix(path: &str, calibration: Arc<Calibration>, texts: Vec<Arc<InputFile>>) -> Output {
    Output::report(Some(path.into()), calibration.moments.needs(), move || {
        let Calibration { network, batch, moments, .. } = &*calibration;
        let entries = moments.get().value.iter().map(|(&index, sums)| Measurements {
            name: &network.model.tensors[index].name,
            squares: &sums.squares,
            counts: sums.counts.iter().map(|&count| count as f32).collect(),
        });
        to_gguf(
            &texts.iter().map(|text| Provenance::name_of(text)).collect::<Vec<_>>(),
            [batch.sequences().len(), batch.longest()],
            &entries.collect::<Vec<_>>(),
        )
    })
}
