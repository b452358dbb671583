//! Phi-3's special tokens swallow the whitespace after them (`rstrip`). GGUF has no key for that:
//! llama.cpp does it for any model with `phi-3` or `phi3` in its `general.name`.

use super::definition::Definition;
use crate::error::{Fault, fault};
use crate::format::gguf::{Array, Metadata, Value};
use crate::model::Model;

const NAME: &str = "general.name";

/// Under such a name these three do not strip, and llama.cpp fails to load a model that lacks one.
pub const UNSTRIPPED: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

/// It fails without this one too, which strips.
const EOS: &str = "</s>";

/// Whether llama.cpp strips whitespace after the special tokens of a model with these keys.
pub fn strips(metadata: &Metadata) -> bool {
    let name = metadata.get(NAME).and_then(Value::as_str).unwrap_or_default().to_ascii_lowercase();
    name.contains("phi-3") || name.contains("phi3")
}

/// Makes the name tell llama.cpp what the tokenizer does. Where llama.cpp departs from Phi's own
/// tokenizers whatever the name, the definition follows it, so that the probe passes over that.
pub fn adapt(definition: &mut Definition, model: &mut Model) {
    let is_fixed = |text: &str| text == EOS || UNSTRIPPED.contains(&text);
    let can_strip = UNSTRIPPED.iter().chain([&EOS]).all(|text| definition.id(text).is_some());
    let should_strip =
        can_strip && definition.added.values().any(|it| it.rstrip && !is_fixed(&it.content));
    let is_phi_4 = definition.prefix.is_none()
        && !should_strip
        && (model.architecture_name() == Some("phi3") || definition.id("<|im_sep|>").is_some());
    for token in definition.added.values_mut() {
        if is_phi_4 {
            (token.lstrip, token.rstrip) = (false, false);
        } else if should_strip && is_fixed(&token.content) {
            token.rstrip = token.content == EOS;
        }
    }
    rename(&mut model.metadata, should_strip);
}

/// Mends a `general.name` that a recipe has set, so that llama.cpp tokenizes as it would have
/// under the model's own. Returns a warning if that changed the name.
pub(crate) fn keep_stripping(model: &Model, metadata: &mut Metadata) -> Option<Fault> {
    let Array::String(tokens) = metadata.get("tokenizer.ggml.tokens")?.as_array()? else {
        return None;
    };
    // A GGUF of a Phi-3 may have lost its name, and only its publisher can say so.
    let is_restored = model.config.is_none()
        && model.architecture_name() == Some("phi3")
        && strips(metadata)
        && UNSTRIPPED
            .iter()
            .chain([&EOS])
            .all(|text| tokens.iter().any(|it| it == text.as_bytes()));
    let name = rename(metadata, strips(&model.metadata) || is_restored)?;
    Some(fault!(
        "it is written as {name:?}: llama.cpp strips the whitespace after special tokens \
         exactly when the name holds `phi-3` or `phi3`"
    ))
}

/// Returns the new name, if the old one would not do.
fn rename(metadata: &mut Metadata, should_strip: bool) -> Option<String> {
    if strips(metadata) == should_strip {
        return None;
    }
    let mut name = metadata.get(NAME).and_then(Value::as_str).unwrap_or_default().to_owned();
    if should_strip {
        name += if name.is_empty() { "Phi-3" } else { " (Phi-3)" };
    } else {
        for spelling in ["phi-3", "phi3"] {
            while let Some(at) = name.to_ascii_lowercase().find(spelling) {
                name.replace_range(at + 3..at + spelling.len(), " 3");
            }
        }
    }
    metadata.insert(NAME.into(), name.as_str().into());
    Some(name)
}
