//! Converts a folder's tokenizer to GGUF's `tokenizer.*` keys, and runs those keys on text.
//!
//! `definition` is the tokenizer as transformers reads it, `keys` states it in GGUF, `runtime`
//! tokenizes by those keys as llama.cpp does, and `probe` checks that the first and last agree.

mod definition;
mod family;
mod keys;
mod phi3;
mod pre_tokenizer;
mod probe;
mod runtime;
#[cfg(test)]
mod tests;

use definition::{Definition, Files};
use family::Family;
pub(crate) use phi3::keep_stripping;
use probe::Probe;
pub(crate) use runtime::{ChatTemplate, Tokenizer, check_chat, check_ids};

use crate::arch::config::Config;
use crate::error::{Result, fault};
use crate::format::gguf::Metadata;
use crate::model::Model;
use crate::source::Folder;

const MODEL: &str = "tokenizer.ggml.model";
const PRE: &str = "tokenizer.ggml.pre";
const CHAT_TEMPLATE: &str = "tokenizer.chat_template";

/// What the tokenizer must know of the model's weights.
#[derive(Clone, Copy)]
pub(crate) struct Embedding<'a> {
    pub rows: usize,
    /// Tokens that the family's own tokenizer has and its embedding has no row for.
    pub spare_tokens: &'a [&'a str],
    /// Whether the model pools its states into one vector, and so generates no text.
    pub is_pooled: bool,
}

/// llama.cpp's `llama_token_type`. SentencePiece uses the same numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum TokenType {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

/// Adds the `tokenizer.*` keys to a model, and records where llama.cpp would tokenize otherwise.
/// It may change `general.name`, which llama.cpp's tokenizer reads.
pub(crate) fn read(
    folder: &mut Folder,
    config: &Config,
    model: &mut Model,
    embedding: Embedding<'_>,
) -> Result<()> {
    let files = Files::read(folder, config)?;
    let templates = keys::chat_templates(folder, &files)?;
    let Some(definition) = Definition::read(folder, &files, model)? else {
        let fault = fault!(
            "the folder has no tokenizer.json, tokenizer.model, vocab.json or other vocabulary \
             that pipe reads"
        );
        let hint =
            format!("copy the tokenizer into it, or set metadata = {{ \"{MODEL}\" = \"none\" }}");
        model.unsettled.push((MODEL.into(), fault.hint(hint)));
        return Ok(());
    };
    folder.warnings.extend(keys::stray_stop(&files, embedding.rows));
    write(definition, &files, templates, model, embedding)
}

/// States a definition as the model's keys, and probes them.
fn write(
    mut definition: Definition,
    files: &Files,
    mut templates: Metadata,
    model: &mut Model,
    mut embedding: Embedding<'_>,
) -> Result<()> {
    keys::supply_template(&mut templates, model);
    definition.has_chat_template = !templates.is_empty();
    definition.add_tokens(files, &templates, embedding.rows, model)?;
    let family = Family::of(model, &definition);
    embedding.is_pooled |= family.is_encoder;
    definition.roles.extend(family.roles.iter().map(|&(role, text)| (role, text.into())));
    // RoBERTa's mask swallows the space before it, but no text to embed holds a mask.
    if let Some(mask) = definition.added.get_mut("<mask>").filter(|_| embedding.is_pooled) {
        mask.lstrip = false;
    }
    phi3::adapt(&mut definition, model);
    let pre = keys::write_names(&definition, family, model);
    keys::write_settings(&definition, files, family, model);
    let special = keys::special_tokens(&definition, files, pre, embedding, model);
    keys::check_bos(&templates, &definition, files, model);
    // The probe takes its part of the vocabulary first, so that the rest can move into the keys.
    let probe = pre.map(|pre| Probe::new(&definition, pre, embedding.rows)).transpose()?.flatten();
    // Only a padded batch needs a row for the padding token, and llama.cpp makes none.
    let pad = files
        .token("pad")
        .filter(|pad| ["bos", "eos"].iter().all(|it| files.token(it) != Some(pad)));
    let spare_tokens = &[embedding.spare_tokens, pad.as_slice()].concat();
    keys::write_vocabulary(
        definition,
        Embedding { spare_tokens, ..embedding },
        &mut model.metadata,
    )?;
    model.metadata.extend(special.into_iter().chain(templates));
    probe.map_or(Ok(()), |probe| probe.check(model))
}

/// Published chat templates have a few tens of kB at most.
fn check_template_size(name: &str, bytes: usize) -> Result<()> {
    match bytes > 1 << 20 {
        true => Err(fault!("{name} has {bytes} bytes, and the limit for a chat template is 1 MiB")),
        false => Ok(()),
    }
}
