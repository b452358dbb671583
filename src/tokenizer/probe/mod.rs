//! Tokenizes the same texts as the folder defines it and as the keys tell llama.cpp to.

mod pruned;
mod reference;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::definition::{Added, Algorithm, Definition, Prefix};
use super::pre_tokenizer::PreTokenizer;
use super::runtime::{Tokenizer, byte_letter};
use crate::error::{Result, fault};
use crate::format::gguf::{Array, Value};
use crate::model::Model;

/// The texts are in NFC and have no capital beyond ASCII inside a word, since llama.cpp departs
/// from published tokenizers there.
const TEXTS: &[&str] = &[
    "The river isn't wide, but we'll need THEIR boat; it's been there since the spring.",
    " A space first,  two,   three and        eight, then\ta tab and two at the end  ",
    "one\ntwo\n\nthree \n\n\n  four\r\n\r\n\t\tfive\u{a0}six\u{3000}seven\n",
    "1 22 333 4444 1234567 3.14159 -0.5e-10 $1,000,000 2025-01-15 0x7F x2  42 ½ ٣٤٥",
    "def parseHTTP(self, n=10):\n    return {\"a\": [x**2 for x in range(n)]}  # ok\n",
    "if (i != 0 && p->next) { s += \"/usr/bin\"; } // https://example.org/a_b?c=d...",
    "Über die Straße, où l'été naît: ¿qué año? Tiếng Việt, İstanbul, łódź",
    "Привет, мир! Καλημέρα κόσμε. שלום עולם. مرحبا بالعالم",
    "今天天气很好，我们去公园。日本語のテキストです。안녕하세요 세계",
    "नमस्ते दुनिया สวัสดีชาวโลก “quoted” — ﬁn Ａ１ ™ 🦙 👍🏽",
];

/// How many added tokens of each sort are tried from each end of their list. Gemma 3 has 6,000.
const ADDED_OF_A_SORT: usize = 8;

/// How many tokens that no merge makes are tried.
const UNMERGED: usize = 32;

pub struct Probe(Vec<Sample>);

struct Sample {
    text: String,
    /// What to blame if llama.cpp's tokens differ from the expected ones.
    setting: &'static str,
    expected: Vec<u32>,
}

impl Probe {
    /// Tokenizes the samples as the folder defines it, if llama.cpp has its algorithm at all.
    pub fn new(definition: &Definition, pre: &PreTokenizer, rows: usize) -> Result<Option<Self>> {
        if definition.is_foreign {
            return Ok(None);
        }
        // Llama 4's own tokenizer has `ignore_merges`, and llama.cpp's `gpt-4o` has not.
        let ignores_otherwise =
            definition.ignore_merges != pre.ignores_merges && !pre.has_name("gpt-4o");
        let is_split =
            |step: &serde_json::Value| step["type"] != "Metaspace" || step["split"] != false;
        let setting = match definition.algorithm {
            Algorithm::ByteLevel if pre.is_approximate() => "pre_tokenizer",
            Algorithm::ByteLevel if ignores_otherwise => "ignore_merges",
            Algorithm::ByteLevel => "merges",
            Algorithm::WordPiece(_) => "normalizer",
            _ if definition.pre_tokenizers.iter().any(is_split) => "pre_tokenizer",
            _ => "merges",
        };
        let mut texts: Vec<_> = TEXTS.iter().map(|&text| (text.to_owned(), setting)).collect();
        if let Algorithm::WordPiece(it) = &definition.algorithm
            && it.strip_accents.unwrap_or(it.lowercase)
        {
            // llama.cpp strips more than accents from Hindi and Korean, as for uncased BERT's own.
            let is_spoilt = |letter| matches!(letter, '\u{900}'..='\u{97f}' | '가'..='힣');
            texts.iter_mut().for_each(|(text, _)| text.retain(|letter| !is_spoilt(letter)));
        }
        if ignores_otherwise || definition.prefix.is_some() {
            texts.extend(unmerged(definition).into_iter().map(|text| (text, setting)));
        }
        let mut added: Vec<_> = definition.added.values().collect();
        added.retain(|token| (token.id as usize) < rows);
        texts.extend(added_samples(definition, &added));

        let all: Vec<_> = texts.iter().map(|(text, _)| text.as_str()).collect();
        let joined = all.join("\0").replace('▁', " ");
        // A normalized token is matched after spaces are replaced and a prefix is added.
        added.retain(|token| joined.contains(token.content.replace('▁', " ").trim()));
        let expected = reference::tokenize(definition, &added, &all)
            .map_err(|cause| fault!("the folder's tokenizer is not valid: {cause}"))?;
        let sample = |((text, setting), expected)| Sample { text, setting, expected };
        Ok(Some(Self(texts.into_iter().zip(expected).map(sample).collect())))
    }

    /// Records the first difference for each setting.
    pub fn check(self, model: &mut Model) -> Result<()> {
        let (tokenizer, mut differences) = (Tokenizer::of(model)?, BTreeMap::new());
        for Sample { text, setting, expected } in self.0 {
            let found = tokenizer.tokenize(&text, true)?;
            // What already differs in plain text would differ around any added token too.
            let is_explained = setting == "added_tokens"
                && ["merges", "ignore_merges", "pre_tokenizer", "normalizer"]
                    .iter()
                    .any(|it| differences.contains_key(it));
            if found != expected && !is_explained {
                let same = found.iter().zip(&expected).take_while(|(a, b)| a == b).count();
                let [found, expected] = [found, expected].map(|ids| show(model, &ids[same..]));
                differences.entry(setting).or_insert(fault!(
                    "llama.cpp cannot follow the tokenizer's `{setting}`: in {text:?} it would \
                     give {found:?} where the folder gives {expected:?}"
                ));
            }
        }
        differences.into_iter().for_each(|(setting, fault)| model.differ(setting, fault));
        Ok(())
    }
}

/// The texts of the first few tokens.
fn show(model: &Model, ids: &[u32]) -> Vec<String> {
    let tokens = match model.metadata.get("tokenizer.ggml.tokens").and_then(Value::as_array) {
        Some(Array::String(tokens)) => &tokens[..],
        _ => &[],
    };
    let texts = ids.iter().take(3).filter_map(|&id| tokens.get(id as usize));
    texts.map(|text| String::from_utf8_lossy(text).into()).collect()
}

/// Puts added tokens of every sort between letters, spaces and newlines.
fn added_samples(definition: &Definition, added: &[&Added]) -> Vec<(String, &'static str)> {
    let mut sorts = BTreeMap::<_, Vec<_>>::new();
    for &token in added {
        let flags =
            [token.special, token.lstrip, token.rstrip, token.single_word, token.is_marker()];
        let is_plain = token.content.bytes().all(|byte| byte.is_ascii_graphic());
        sorts.entry((flags, token.normalized, is_plain)).or_default().push(token);
    }
    let strips = added.iter().any(|token| token.rstrip);
    let sample = |token: &Added| {
        let is_normalized = token.normalized.unwrap_or(!token.special);
        let prepends = definition.normalizers.iter().any(|step| step["type"] == "Prepend");
        let setting = match () {
            () if token.lstrip => "lstrip",
            () if token.single_word => "single_word",
            () if is_normalized && prepends => "normalized",
            () if strips => "rstrip",
            () if !token.is_marker() && definition.prefix.is_some_and(|it| it != Prefix::Never) => {
                "prepend_scheme"
            }
            () => "added_tokens",
        };
        let text = match definition.is_left_to_merges(token) {
            true => token.content.replace('▁', " "),
            false => definition.raw_text(token),
        };
        (format!("one{text}two {text} three.\n{text}\nfour"), setting)
    };
    let ends = sorts.values().flat_map(|tokens| {
        let (first, rest) = tokens.split_at(tokens.len().min(ADDED_OF_A_SORT));
        first.iter().chain(rest.iter().rev().take(ADDED_OF_A_SORT))
    });
    ends.copied().map(sample).collect()
}

/// The texts of the last tokens that no merge makes, as in a vocabulary that was extended by hand.
/// Whether text becomes such a token depends on the algorithm's details.
fn unmerged(definition: &Definition) -> Vec<String> {
    let Some(merges) = &definition.merges else { return Vec::new() };
    let id = |text: String| Some(definition.vocab.get(&text)?.id);
    let made: BTreeSet<_> = merges.iter().filter_map(|it| id(it.halves().concat())).collect();
    let bytes: HashMap<_, _> = (0..=u8::MAX).map(|byte| (byte_letter(byte), byte)).collect();
    let decode = |text: &String| match definition.prefix {
        Some(_) => Some(text.replace('▁', " ")),
        None => {
            let bytes = text.chars().map(|letter| bytes.get(&letter).copied());
            String::from_utf8(bytes.collect::<Option<_>>()?).ok()
        }
    };
    let tokens = definition.vocab.iter().rev().filter(|(text, entry)| {
        entry.kind == super::TokenType::Normal
            && !made.contains(&entry.id)
            && text.chars().nth(1).is_some()
            && !text.starts_with(['<', '['])
            && !definition.added.contains_key(*text)
    });
    tokens.filter_map(|(text, _)| decode(text)).take(UNMERGED).collect()
}
