//! The stages that lower the loss and measure it, as far as the model allows them.

use super::Wishes;
use super::toml::{comment, list, quoted, stage};
use crate::error::{Result, fault};
use crate::format::InputFile;
use crate::model::{Model, ScaleGroups};
use crate::runner::Network;
use crate::tokenizer::Tokenizer;
use crate::transform::basis::TRANSFORMS;

/// Importance alone needs few tokens. Short chunks let every kind of text have its share of them.
const FAST_CHUNKS: usize = 10;
const FAST_CONTEXT: usize = 256;

pub(super) struct Method {
    /// Those between `load` and `quantize`.
    pub stages: Vec<String>,
    /// The input of `quantize`.
    pub last: &'static str,
    /// The keys of `evaluate`, if it is to run.
    evaluation: Option<String>,
    pub has_divergence: bool,
    pub tunes: bool,
}

/// The network at the longest chunks that it takes, if pipe can run it on text.
fn runnable(model: &Model) -> Result<Network> {
    let network = Network::of(model, 512).or_else(|fault| Network::of(model, 64).or(Err(fault)))?;
    match Tokenizer::of(model)?.tokenize("A line of text:\n\t1 é 中", false)?.len() {
        ..4 => Err(fault!("the model's vocabulary cannot spell ordinary text")),
        _ => Ok(network),
    }
}

impl Method {
    pub fn of(
        model: &Model,
        wishes: &Wishes,
        stem: &str,
        place: &dyn Fn(&str) -> String,
    ) -> Result<Self> {
        for path in wishes.texts.iter().chain(&wishes.imatrix) {
            InputFile::open(path.as_ref())?;
        }
        let network = match runnable(model) {
            Err(fault) if !wishes.texts.is_empty() => {
                return Err(fault.about("`--text` cannot be used"));
            }
            found => found.ok(),
        };
        if wishes.tunes
            && (wishes.imatrix.is_some() || network.as_ref().is_none_or(Network::is_pooled))
        {
            return Err(fault!("`--tune` needs a language model that pipe calibrates itself"));
        }
        let most = if wishes.is_fast { FAST_CONTEXT } else { 512 };
        let context = network.as_ref().map(|it| it.context.min(most)).filter(|&it| it != 512);
        let context = context.map_or(String::new(), |it| format!("context = {it}\n"));
        let is_original = !model.is_rotated_online() && !model.metadata.contains_key(TRANSFORMS);
        let (mut stages, mut last) = (Vec::new(), "model");
        let mut add = |about: &str, name, kind, keys: &str| {
            stages.push(stage(about, [name, kind, std::mem::replace(&mut last, name)], keys));
        };
        if let Some(file) = &wishes.imatrix {
            if !wishes.texts.is_empty() {
                return Err(fault!("an imatrix and a text exclude each other").hint("give one"));
            }
            add("", "weighted", "imatrix-weight", &format!("file = {}\n", quoted(&place(file))));
        } else if network.is_some() {
            let texts = Vec::from_iter(wishes.texts.iter().map(|it| place(it)));
            let mut keys = match (texts.is_empty(), wishes.is_fast) {
                (true, true) => format!("chunks = {FAST_CHUNKS}\n"),
                (true, false) => String::new(),
                (false, _) => format!("text = {}\n", list(&texts)),
            };
            keys += &context;
            keys += if wishes.is_fast { "gradients = false\n" } else { "covariance = true\n" };
            keys.extend(is_original.then(|| format!("save = \"{stem}.imatrix.gguf\"\n")));
            let about =
                if texts.is_empty() { "Runs the model on pipe's built-in text." } else { "" };
            add(about, "calibrated", "calibrate", &keys);
        }
        let is_weighted = wishes.imatrix.is_some() || network.is_some();
        if is_weighted && is_original && ScaleGroups::of(model).is_ok() {
            add("Gives the important channels a finer grid.", "equalized", "equalize", "");
        }
        if !is_weighted && is_original && model.architecture_name().is_some() {
            stages.push(comment(
                "pipe cannot run this model. With `--imatrix` and a file from llama-imatrix, the same \
                 sizes lose less.",
            ));
        }
        let network = network.filter(|_| !wishes.is_fast);
        Ok(Self {
            stages,
            last,
            tunes: wishes.tunes,
            evaluation: network.as_ref().map(|_| context),
            has_divergence: network.is_some_and(|it| !it.is_pooled()),
        })
    }

    pub fn evaluation(&self, name: &str, input: &str) -> Option<String> {
        let about = "Compares each size with the source, on another built-in text.";
        Some(stage(about, [name, "evaluate", input], self.evaluation.as_ref()?))
    }
}
