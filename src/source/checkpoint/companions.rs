//! The files that a runtime reads beside the weights and config.json, for a folder to copy.

use std::sync::Arc;

use crate::error::Result;
use crate::format::InputFile;
use crate::source::Folder;

/// Only known files are copied, since the folder is published. Its others may be private.
const FILES: &[&str] = &[
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "sentencepiece.bpe.model",
    "spiece.model",
    "tekken.json",
    "tiktoken.model",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
];

const TEMPLATES: &str = "additional_chat_templates";

/// Parts of the names of the Python files that an `auto_map` refers to.
const CODE: [&str; 5] =
    ["configuration_", "modeling_", "tokenization_", "processing_", "tool_declaration_"];

/// A file that cannot be read is a fault only for the stage that copies it.
pub(in crate::source) fn open(folder: &mut Folder) -> Vec<(String, Result<Arc<InputFile>>)> {
    let mut names =
        Vec::from_iter(FILES.iter().filter(|it| folder.has(it)).map(|it| it.to_string()));
    names.extend(folder.list(TEMPLATES, ".jinja").iter().map(|it| format!("{TEMPLATES}/{it}")));
    let is_code = |name: &String| CODE.iter().any(|part| name.contains(part));
    names.extend(folder.list("", ".py").into_iter().filter(is_code));
    names.retain(|name| !folder.is_empty(name));
    names.into_iter().map(|name| (name.clone(), folder.open_to_copy(&name))).collect()
}
