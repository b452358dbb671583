//! Reads a model's name by GGUF's naming convention: `<basename>-<size>-<finetune>-<version>`.

use std::sync::LazyLock;

use fancy_regex::Regex;

use crate::format::gguf::{Metadata, Value};

pub(crate) struct Name<'a> {
    pub owner: Option<&'a str>,
    /// All but the owner.
    pub whole: &'a str,
    pub basename: Option<String>,
    pub finetune: Option<String>,
    pub version: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Word {
    Version,
    Encoding,
    Size,
    Finetune,
    Other,
}

fn kind_of(word: &str) -> Word {
    static PATTERNS: LazyLock<[(Word, Regex); 4]> = LazyLock::new(|| {
        [
            (Word::Version, r"(v|iter)?\d+(\.\d+)*"),
            (Word::Encoding, r"i?q\d(_\w)*|b?fp?(16|32)"),
            (Word::Size, r"(a|\d+x)?\d+([._]\d+)?[kmbt]\d?|small|mini|medium|large|x?xl"),
            (Word::Finetune, "chat|instruct|vision|lora"),
        ]
        .map(|(kind, it)| (kind, Regex::new(&format!("(?i)^({it})$")).expect("it is valid")))
    });
    let found = PATTERNS.iter().find(|(_, pattern)| pattern.is_match(word).unwrap_or(false));
    found.map_or(Word::Other, |it| it.0)
}

impl<'a> Name<'a> {
    /// Takes `name` or `owner/name`. A name with spaces is for people, and has no parts.
    pub fn of(id: &'a str) -> Self {
        let parted = id.split_once('/').filter(|_| !id.contains(' '));
        let (owner, whole) = parted.map_or((None, id), |(owner, name)| (Some(owner), name));
        let words = whole.split('-').filter(|word| !word.is_empty() && !id.contains(' '));
        let mut words: Vec<_> = words.map(|word| (word, kind_of(word))).collect();
        // The first word is never a size, and neither is `mini` beside a number of parameters.
        let is_count = |word: &str| word.contains(|it: char| it.is_ascii_digit());
        let has_count = words.iter().skip(1).any(|it| it.1 == Word::Size && is_count(it.0));
        for (at, (word, kind)) in words.iter_mut().enumerate() {
            let is_vague = *kind == Word::Size && has_count && !is_count(word);
            if is_vague || at == 0 && matches!(kind, Word::Size | Word::Finetune) {
                *kind = Word::Other;
            }
        }
        let is_plain =
            |it: &(&str, Word)| it.1 == Word::Other && it.0.starts_with(char::is_alphabetic);
        let opening = words.iter().take_while(|it| is_plain(it) || it.1 == Word::Version).count();
        // A version that ends the whole name is no part of the basename.
        let closing = words.iter().rev().take_while(|it| it.1 == Word::Version).count();
        let (base, rest) = words.split_at(opening.min(words.len() - closing));
        let joined = |words: &[(&str, Word)], kinds: &[Word]| {
            let words = words.iter().filter(|it| kinds.contains(&it.1)).map(|it| it.0);
            Some(Vec::from_iter(words).join("-")).filter(|it| !it.is_empty())
        };
        let is_parted = rest.iter().any(|it| it.1 != Word::Encoding);
        Self {
            owner: owner.filter(|it| !it.starts_with('.')),
            whole,
            basename: joined(base, &[Word::Other, Word::Version]).filter(|_| is_parted),
            finetune: joined(rest, &[Word::Finetune, Word::Other]),
            version: joined(rest, &[Word::Version]),
        }
    }

    /// Sets the keys for its parts, where they are missing.
    pub fn describe(self, metadata: &mut Metadata) {
        let parts =
            [("basename", self.basename), ("finetune", self.finetune), ("version", self.version)];
        for (key, text) in parts.into_iter().filter_map(|(key, text)| Some((key, text?))) {
            metadata.entry(format!("general.{key}")).or_insert(Value::String(text));
        }
    }
}

/// `my-model-v2` becomes `My Model v2`.
pub(crate) fn title(id: &str) -> String {
    let word = |word: &str| {
        let is_kept = word.contains(char::is_uppercase)
            || word.starts_with(|it: char| it.is_ascii_digit())
            || word.starts_with('v') && kind_of(word) == Word::Version;
        let mut starts = true;
        let letter = |letter: char| match std::mem::replace(&mut starts, !letter.is_alphabetic()) {
            true if !is_kept => letter.to_ascii_uppercase(),
            _ => letter,
        };
        word.chars().map(letter).collect::<String>()
    };
    Vec::from_iter(id.split(['-', ' ']).filter(|it| !it.is_empty()).map(word)).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_have_the_parts_that_llama_cpps_converter_finds() {
        for (id, expected) in [
            ("mistralai/Mixtral-8x7B-Instruct-v0.1", "Mixtral|Instruct|v0.1"),
            ("Meta-Llama-3-8B", "Meta-Llama-3||"),
            ("Qwen/Qwen3-30B-A3B-Thinking-2507", "Qwen3|Thinking|2507"),
            ("Phi-3-mini-4k-instruct", "Phi-3-mini|instruct|"),
            ("DeepSeek-V3", "DeepSeek||V3"),
            ("gpt2", "||"),
            ("A model 7B", "||"),
        ] {
            let Name { basename, finetune, version, .. } = Name::of(id);
            assert_eq!(
                [basename, finetune, version].map(Option::unwrap_or_default).join("|"),
                expected
            );
        }
        assert_eq!(title("my-SmolLM2-smol_talk-7b-v2"), "My SmolLM2 Smol_Talk 7b v2");
    }
}
