//! The text that `calibrate` and `evaluate` run a model on.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::Binder;
use crate::error::{Result, fault};
use crate::format::InputFile;
use crate::model::Model;
use crate::runner::{Batch, Network, Sequence};
use crate::tokenizer::Tokenizer;

const KEY: &str = "/text";
const MOST_BYTES: usize = 16 << 20;

/// Every token's state is held in memory.
const MOST_TOKENS: usize = 1 << 20;

pub(super) struct Text {
    pub file: Arc<InputFile>,
    pub chunks: Batch,
}

/// Texts that have been cut into tokens, which is slow enough to do once for all of a plan's bindings.
#[derive(Clone, Default)]
pub(crate) struct Texts(Arc<Mutex<BTreeMap<String, Arc<Tokens>>>>);

struct Tokens {
    all: Vec<u32>,
    opening: Option<u32>,
}

impl Text {
    /// Takes `count` chunks from its start, or else all that are whole.
    pub fn read(
        binder: &mut Binder<'_>,
        path: &str,
        network: &Network,
        count: Option<u32>,
    ) -> Result<Self> {
        let file = binder.open(KEY, path)?;
        let name = binder.ancestors.source().fingerprint(&json!(file.stamp));
        let mut known = binder.texts.0.lock().expect("cutting a text does not panic");
        if !known.contains_key(&name) {
            known.insert(name.clone(), Tokens::of(&file, &network.model)?.into());
        }
        let chunks =
            known[&name].chunks(network, count).map_err(|fault| fault.about(path).at(KEY))?;
        Ok(Self { file, chunks })
    }

    /// For a fingerprint.
    pub fn identity(&self) -> Value {
        json!([self.file.stamp, self.chunks.sequences().len(), self.chunks.longest()])
    }
}

impl Tokens {
    fn of(file: &InputFile, model: &Model) -> Result<Self> {
        let name = file.path().display();
        if file.bytes().len() > MOST_BYTES {
            let fault =
                fault!("{name} is larger than {} MiB, the limit for a text", MOST_BYTES >> 20);
            return Err(fault.hint("use a part of it: 100 kB is plenty").at(KEY));
        }
        let (text, encoding, malformed) = encoding_rs::UTF_8.decode(file.bytes());
        if malformed || text.contains('\0') {
            let line =
                text.lines().take_while(|line| !line.contains(['\u{fffd}', '\0'])).count() + 1;
            let fault = fault!("line {line} of {name} is not {} text", encoding.name());
            return Err(fault.hint("save it as UTF-8").at(KEY));
        }
        if text.trim().is_empty() {
            return Err(fault!("{name} is empty")
                .hint("give a text like those that the model will read")
                .at(KEY));
        }
        let tokenizer = Tokenizer::of(model).map_err(|fault| fault.at("/input"))?;
        Ok(Self { all: tokenizer.tokens(&text.replace("\r\n", "\n"))?, opening: tokenizer.opening })
    }

    /// As in llama.cpp, the opening token takes the place of each chunk's first.
    fn chunks(&self, network: &Network, count: Option<u32>) -> Result<Batch> {
        let (context, found) = (network.context, self.all.len());
        let wanted =
            count.map_or((found / context).max(1), |count| count as usize).saturating_mul(context);
        if wanted > MOST_TOKENS {
            return Err(fault!("{wanted} tokens are more than the limit of {MOST_TOKENS}")
                .hint("take fewer with `chunks`"));
        }
        let Some(tokens) = self.all.get(..wanted) else {
            let hint = match found / context {
                0 => "use a longer text".into(),
                whole => format!("use a longer text, or `chunks = {whole}`"),
            };
            return Err(fault!("the text is too short: it has {found} tokens, and {wanted} are needed in chunks of {context}").hint(hint));
        };
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= network.vocabulary()) {
            return Err(fault!(
                "the tokenizer gives the token {token}, and the embedding has {} rows",
                network.vocabulary()
            ));
        }
        let opened = |chunk: &[u32]| [&[self.opening.unwrap_or(chunk[0])], &chunk[1..]].concat();
        Ok(tokens.chunks(context).map(opened).map(Sequence::chunk).collect())
    }
}
