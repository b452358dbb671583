//! XLM-RoBERTa's Unigram, from tokenizer.json or sentencepiece.bpe.model.

use serde_json::{Value, json};

use super::{Algorithm, Definition, Entry, Files, base64, sentencepiece};
use crate::error::{Result, fault};
use crate::model::Model;
use crate::source::Folder;
use crate::tokenizer::TokenType;
use crate::tokenizer::runtime::Charsmap;

pub const FILE: &str = "sentencepiece.bpe.model";

const ROLES: [(&str, &str); 5] =
    [("unk", "<unk>"), ("sep", "</s>"), ("pad", "<pad>"), ("cls", "<s>"), ("mask", "<mask>")];

pub struct Unigram {
    /// SentencePiece's table of replacements. It may be empty.
    pub charsmap: Vec<u8>,
    pub space_prefix: bool,
    /// Whether a run of spaces counts as one, and as none at either end of a text.
    pub merges_spaces: bool,
}

pub fn has_class(files: &Files) -> bool {
    files.is_class(&["XLMRobertaTokenizer"], "xlm-roberta")
}

/// The class puts four tokens in place of the file's first three, and `<mask>` last.
pub fn read(folder: &mut Folder, files: &Files, model: &mut Model) -> Result<Definition> {
    let proto = sentencepiece::read(folder, FILE)?;
    if proto.model_type != "Unigram" {
        return Err(fault!("{FILE} holds a {} tokenizer, not a Unigram", proto.model_type));
    }
    let mut definition = Definition::default();
    let first = ["<s>", "<pad>", "</s>", "<unk>"].into_iter().zip(0..);
    definition.vocab.extend(first.map(|(text, id): (_, u32)| (text.into(), id.into())));
    let rest = proto.pieces.into_iter().filter(|(_, piece)| piece.id >= 3);
    definition.vocab.extend(rest.map(|(text, piece)| (text, Entry { id: piece.id + 1, ..piece })));
    let last = definition.vocab.values().map(|piece| piece.id).max().unwrap_or_default();
    definition.vocab.entry("<mask>".into()).or_insert((last + 1).into());
    adapt(&mut definition, Some(3), proto.charsmap, files, model)?;
    Ok(definition)
}

/// A character map in the definition's normalizers replaces `charsmap`.
pub fn adapt(
    definition: &mut Definition,
    unknown: Option<u32>,
    mut charsmap: Vec<u8>,
    files: &Files,
    model: &mut Model,
) -> Result<()> {
    let unknown = definition.vocab.iter_mut().find(|(_, piece)| Some(piece.id) == unknown);
    let (text, piece) =
        unknown.ok_or_else(|| fault!("the Unigram tokenizer lacks its `unk_id`"))?;
    (definition.unk_token, piece.kind) = (Some(text.clone()), TokenType::Unknown);
    definition.roles.push(("unk", text.clone()));

    if let Some(at) = definition.normalizers.iter().position(|step| step["type"] == "Precompiled") {
        let step = definition.normalizers.remove(at);
        charsmap = base64::decode(step["precompiled_charsmap"].as_str().unwrap_or_default())
            .ok_or_else(|| fault!("tokenizer.json's `precompiled_charsmap` is not Base64"))?;
    }
    Charsmap::new(&charsmap)?;
    if has_class(files) {
        use_class(definition, files);
    }
    let merges = |step: &Value| step["pattern"]["Regex"] == " {2,}";
    let has_merging = definition.normalizers.iter().any(merges);
    definition.normalizers.retain(|step| !(merges(step) || has_merging && step["type"] == "Strip"));
    definition.refuse_normalizers(|_| false, model);
    let is_probed = |step: &Value| step["type"] == "WhitespaceSplit" || step["type"] == "Metaspace";
    definition.refuse_pre_tokenizers(is_probed, model);

    let steps = &mut definition.pre_tokenizers;
    let merges_spaces = has_merging || steps.iter().any(|step| step["type"] == "WhitespaceSplit");
    let space_prefix = steps.iter().any(|step| {
        step["type"] == "Metaspace"
            && step["add_prefix_space"] != false
            && step["prepend_scheme"] != "never"
    });
    if has_merging {
        // These normalizers stand for SentencePiece's setting, which drops the spaces at the ends too.
        let split = json!({ "type": "Split", "pattern": { "String": " " }, "behavior": "Removed", "invert": false });
        steps.insert(0, split);
    }
    definition.algorithm = Algorithm::Unigram(Unigram { charsmap, space_prefix, merges_spaces });
    Ok(())
}

/// transformers keeps only the pieces and the character map of the files.
fn use_class(definition: &mut Definition, files: &Files) {
    let scheme = if files.settings["add_prefix_space"] == false { "never" } else { "always" };
    definition.normalizers.clear();
    definition.pre_tokenizers = vec![
        json!({ "type": "WhitespaceSplit" }),
        json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme }),
    ];
    definition.use_roles(&ROLES, files);
    definition.use_frame("RobertaProcessing");
}
