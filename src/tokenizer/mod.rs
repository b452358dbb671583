//! A folder's tokenizer as GGUF's `tokenizer.*` keys, and those keys as a tokenizer.

mod bpe;
mod chat;
mod cutting;
mod files;
mod sentencepiece;
mod special;
mod splitting;
mod vocabulary;

pub(crate) use cutting::Tokenizer;
use files::Files;
use vocabulary::Vocabulary;

use crate::arch::Architecture;
use crate::arch::config::Config;
use crate::error::{Result, fault};
use crate::format::gguf::{Array, Value};
use crate::model::Model;
use crate::source::Folder;

const MODEL: &str = "tokenizer.ggml.model";
const PRE: &str = "tokenizer.ggml.pre";

/// The config's vocabulary size has been checked against the embedding.
pub(crate) fn read(
    folder: &mut Folder,
    config: &Config,
    architecture: &Architecture,
    model: &mut Model,
) -> Result<()> {
    let files = Files::read(folder)?;
    let Some(mut vocabulary) = base_vocabulary(folder, &files, model)? else {
        let fault = fault!("the folder has no tokenizer.json, tokenizer.model or vocab.json");
        let hint =
            format!("copy the tokenizer into it, or set metadata = {{ \"{MODEL}\" = \"none\" }}");
        model.unsettled.push((MODEL.into(), fault.hint(hint)));
        return Ok(());
    };
    vocabulary.add(&files);
    let rows = config.count("vocab_size")?;
    vocabulary.write(rows, architecture.spare_tokens, &mut model.metadata)?;
    special::write(&files, config, rows, &mut model.metadata);
    // Only llama.cpp's SentencePiece tokenizer adds the space, but its converter writes the key.
    if let (Some("llama"), Some(add)) =
        (model.architecture_name(), files.settings["add_prefix_space"].as_bool())
    {
        model.metadata.insert("tokenizer.ggml.add_space_prefix".into(), Value::Bool(add));
    }
    chat::write(folder, &files.settings["chat_template"], &mut model.metadata)
}

/// The tokens before any were added. Sets the keys that say how text is cut into them.
fn base_vocabulary(
    folder: &mut Folder,
    files: &Files,
    model: &mut Model,
) -> Result<Option<Vocabulary>> {
    let byte_level = files.pipeline.as_ref().is_some_and(|pipeline| pipeline.is_byte_level());
    let pieces = if folder.has(sentencepiece::FILE) && !byte_level {
        sentencepiece::read(&*folder.open(sentencepiece::FILE)?)?
    } else {
        match bpe::read(folder, files)? {
            None => return Ok(None),
            Some(bpe) if bpe.byte_fallback && !byte_level => bpe.into_pieces(),
            Some(bpe) => {
                model.metadata.insert(MODEL.into(), "gpt2".into());
                match splitting::name(files, bpe.ignore_merges) {
                    Ok(name) => drop(model.metadata.insert(PRE.into(), name.into())),
                    Err(fault) => model.unsettled.push((PRE.into(), fault)),
                }
                let merges = Array::String(bpe.merges.iter().map(bpe::Merge::to_gguf).collect());
                model.metadata.insert("tokenizer.ggml.merges".into(), merges.into());
                return Ok(Some(bpe.into_tokens()));
            }
        }
    };
    model.metadata.extend([(MODEL.into(), "llama".into()), (PRE.into(), "default".into())]);
    Ok(Some(pieces))
}
