//! The `text` key of `calibrate` and `evaluate`.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Binder, Paths};
use crate::calibrate::text::{BuiltIn, Chunking, Chunks, Purpose, Reader};
use crate::error::{Result, fault};
use crate::format::InputFile;
use crate::runner::{Batch, Network, Sequence};

pub(super) const KEY: &str = "/text";

pub(super) struct Text {
    /// None for the built-in text.
    pub files: Vec<Arc<InputFile>>,
    pub chunks: Batch,
    /// The name of each text that has chunks, and how many it has. They follow each other.
    pub parts: Vec<(String, usize)>,
}

/// The chunks made so far, by fingerprint. A plan binds its stages several times, and tokenizes once.
#[derive(Clone, Default)]
pub(crate) struct Texts(Arc<Mutex<BTreeMap<String, Vec<Chunks>>>>);

impl Text {
    /// Takes `count` chunks from the starts of the files, or else all complete chunks.
    pub fn read(
        binder: &mut Binder<'_>,
        paths: Option<&Paths>,
        built_in: &BuiltIn,
        network: &Network,
        count: Option<u32>,
    ) -> Result<Self> {
        let purpose = match (network.is_pooled(), network.gives_scores()) {
            (false, _) => Purpose::Prediction,
            (true, false) => Purpose::Embedding,
            (true, true) => Purpose::Reranking,
        };
        let chunking =
            Chunking { context: network.context, count: count.map(|it| it as usize), purpose };
        chunking.check().map_err(|fault| fault.at("/chunks"))?;
        let paths = paths.map_or(Vec::new(), |paths| paths.by_key(KEY));
        let files = paths.iter().map(|(key, path)| binder.open(key, path));
        let files = files.collect::<Result<Vec<_>>>()?;
        let names: Vec<_> = match paths.is_empty() {
            true => built_in.texts.iter().map(|it| format!("built-in {}", stem(it.0))).collect(),
            false => paths.iter().map(|(_, path)| file_name(path)).collect(),
        };
        let request = json!([stamps(&files), names, count, chunking.context]);
        let name = binder.ancestors.source().whole_key(&request);
        let mut known = binder.texts.0.lock().expect("tokenizing does not panic");
        if !known.contains_key(&name) {
            let reader =
                Reader::new(&network.model, chunking).map_err(|fault| fault.at("/input"))?;
            let selected = if paths.is_empty() {
                reader.built_in(built_in).map_err(|fault| fault.at("/input"))?
            } else {
                let texts = (paths.iter().zip(&files))
                    .map(|((key, _), file)| reader.chunks(file).map_err(|fault| fault.at(key)))
                    .collect::<Result<_>>()?;
                chunking.select(texts).map_err(|fault| fault.at(KEY))?
            };
            known.insert(name.clone(), selected);
        }
        let (chunks, rows) = (known[&name].concat(), network.vocabulary());
        if let Some(token) = chunks.iter().flatten().find(|&&token| token as usize >= rows) {
            let fault =
                fault!("the tokenizer gives the token {token}, and the embedding has {rows} rows");
            return Err(fault.at(KEY));
        }
        let parts = names.into_iter().zip(known[&name].iter().map(Vec::len));
        let parts = parts.filter(|(_, count)| *count > 0).collect();
        Ok(Self { files, chunks: chunks.into_iter().map(Sequence::chunk).collect(), parts })
    }

    /// Fails if nearly all of a chunk is in the calibration's text, wherever that cuts its chunks.
    pub fn require_unseen(&self, calibration: &Batch) -> Result<()> {
        // Shorter runs are common idioms, and longer ones would miss a chunk that lies across two.
        let (own, theirs) = (self.chunks.longest(), calibration.longest());
        let length = (own / 11).clamp(16, 48).min(own / 2).min(theirs / 2);
        let seen: HashSet<_> =
            calibration.sequences().iter().flat_map(|it| it.tokens.windows(length)).collect();
        let names = self.parts.iter().flat_map(|(name, count)| std::iter::repeat_n(name, *count));
        for (name, chunk) in names.zip(self.chunks.sequences()) {
            let (runs, mut known) = (chunk.tokens.windows(length), vec![false; chunk.tokens.len()]);
            for (at, _) in runs.enumerate().filter(|(_, run)| seen.contains(run)) {
                known[at..at + length].fill(true);
            }
            if 10 * known.iter().filter(|it| **it).count() > 9 * known.len() {
                let fault =
                    fault!("calibration saw the text of {name}, so it would flatter the model");
                let hint = "name another `text` or none, or say `allow_calibration_text = true`";
                return Err(fault.hint(hint).at(KEY));
            }
        }
        Ok(())
    }

    /// What a fingerprint needs to tell these chunks from others.
    pub fn identity(&self) -> String {
        let mut sum = Sha256::new();
        for Sequence { tokens, .. } in self.chunks.sequences() {
            sum.update(bytemuck::cast_slice(&[&[tokens.len() as u32], &tokens[..]].concat()));
        }
        hex::encode(sum.finalize())
    }
}

fn stem(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

fn file_name(path: &str) -> String {
    Path::new(path).file_name().unwrap_or_default().to_string_lossy().into()
}

fn stamps(files: &[Arc<InputFile>]) -> Value {
    files.iter().map(|file| json!(file.stamp)).collect()
}
