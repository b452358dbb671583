//! The `text` key of `calibrate` and `evaluate`.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::{Binder, Paths};
use crate::calibrate::text::{Chunking, Purpose, Reader};
use crate::error::{Result, fault};
use crate::format::InputFile;
use crate::runner::{Batch, Network, Sequence};

pub(super) const KEY: &str = "/text";

pub(super) struct Text {
    pub files: Vec<Arc<InputFile>>,
    pub chunks: Batch,
}

/// The chunks made so far, by fingerprint. A plan binds its stages several times, and tokenizes once.
#[derive(Clone, Default)]
pub(crate) struct Texts(Arc<Mutex<BTreeMap<String, Vec<Vec<u32>>>>>);

impl Text {
    /// Takes `count` chunks from the starts of the files, or else all complete chunks.
    pub fn read(
        binder: &mut Binder<'_>,
        paths: &Paths,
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
        let paths = paths.by_key(KEY);
        let files = paths.iter().map(|(key, path)| binder.open(key, path));
        let files = files.collect::<Result<Vec<_>>>()?;
        let request = json!([stamps(&files), count, chunking.context]);
        let name = binder.ancestors.source().fingerprint(&request);
        let mut known = binder.texts.0.lock().expect("tokenizing does not panic");
        if !known.contains_key(&name) {
            let reader =
                Reader::new(&network.model, chunking).map_err(|fault| fault.at("/input"))?;
            let texts = (paths.iter().zip(&files))
                .map(|((key, _), file)| reader.chunks(file).map_err(|fault| fault.at(key)))
                .collect::<Result<_>>()?;
            known.insert(name.clone(), chunking.select(texts).map_err(|fault| fault.at(KEY))?);
        }
        let (chunks, rows) = (known[&name].clone(), network.vocabulary());
        if let Some(token) = chunks.iter().flatten().find(|&&token| token as usize >= rows) {
            let fault =
                fault!("the tokenizer gives the token {token}, and the embedding has {rows} rows");
            return Err(fault.at(KEY));
        }
        Ok(Self { files, chunks: chunks.into_iter().map(Sequence::chunk).collect() })
    }

    /// What a fingerprint needs to tell these chunks from others.
    pub fn identity(&self) -> Value {
        json!([stamps(&self.files), self.chunks.sequences().len(), self.chunks.longest()])
    }
}

fn stamps(files: &[Arc<InputFile>]) -> Value {
    files.iter().map(|file| json!(file.stamp)).collect()
}
