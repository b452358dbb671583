//! Byte-level vocabularies that rank their tokens and list no merges: tekken.json and tiktoken.model.

use serde::Deserialize;
use serde_json::json;

use super::{Added, Definition, Entry, Files, Merge, base64, token_text};
use crate::error::{Result, fault};
use crate::source::Folder;
use crate::tokenizer::pre_tokenizer::{self, patterns};
use crate::tokenizer::runtime::byte_letter;

pub const TEKKEN: &str = "tekken.json";
pub const TIKTOKEN: &str = "tiktoken.model";

/// The control tokens of a tekken.json that is too old to list them.
const OLD_CONTROLS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] \
    [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] \
    [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]";

/// The ids that Kimi's class keeps for control tokens, after the ranked ones.
const KIMI_CONTROLS: u32 = 256;

#[derive(Deserialize)]
struct Tekken {
    config: Settings,
    vocab: Vec<Ranked>,
    special_tokens: Option<Vec<Control>>,
}

#[derive(Deserialize)]
struct Settings {
    pattern: String,
    default_vocab_size: u32,
    default_num_special_tokens: u16,
}

#[derive(Deserialize)]
struct Ranked {
    rank: u32,
    token_bytes: String,
}

#[derive(Deserialize)]
struct Control {
    rank: u32,
    token_str: String,
}

/// The control tokens come first, and the file may rank more tokens than the model has.
pub fn read_tekken(folder: &mut Folder) -> Result<Definition> {
    let Tekken { config, vocab, special_tokens } = folder.json(TEKKEN)?;
    let first = u32::from(config.default_num_special_tokens);
    let count = config.default_vocab_size.saturating_sub(first);
    let used = vocab.iter().filter(|token| token.rank < count);
    let mut definition = from_ranks(TEKKEN, used.map(|it| (&*it.token_bytes, first + it.rank)))?;
    let mut controls: Vec<_> = (0..first).map(|id| format!("<SPECIAL_{id}>")).collect();
    let old = (0..).zip(OLD_CONTROLS.split(' '));
    let old = || old.map(|(rank, text)| Control { rank, token_str: text.into() }).collect();
    for Control { rank, token_str } in special_tokens.unwrap_or_else(old) {
        *controls.get_mut(rank as usize).ok_or_else(|| {
            fault!("{TEKKEN} has {first} special tokens, but gives {token_str:?} the rank {rank}")
        })? = token_str.clone();
    }
    add_controls(&mut definition, (0..).zip(controls));
    definition.pre_tokenizers = pre_tokenizer::byte_level(&config.pattern);
    definition.post_processors = Some(vec![json!({ "cls": ["<s>", definition.id("<s>")] })]);
    definition.roles = vec![("unk", "<unk>".into()), ("pad", "<pad>".into())];
    Ok(definition)
}

/// The pattern is in the model's Python code, and pipe knows only Kimi's.
pub fn read_tiktoken(folder: &mut Folder, files: &Files) -> Result<Definition> {
    let text = folder.text(TIKTOKEN)?;
    let lines = text.lines().filter(|line| !line.is_empty()).map(|line| {
        let (bytes, rank) = line.split_once(' ')?;
        Some((bytes, rank.parse().ok()?))
    });
    let ranks: Vec<_> = (lines.collect::<Option<_>>())
        .ok_or_else(|| fault!("{TIKTOKEN} has a line that is not a token and its rank"))?;
    let first = ranks.len() as u32;
    let mut definition = from_ranks(TIKTOKEN, ranks.into_iter())?;
    let class = &files.settings["auto_map"]["AutoTokenizer"][0];
    if !class.as_str().is_some_and(|class| class.contains("tokenization_kimi.")) {
        definition.pre_tokenizers = vec![json!({ "tokenizer_class": files.stated_class() })];
        return Ok(definition);
    }
    let control = |id: u32| {
        let listed = token_text(&files.settings["added_tokens_decoder"][id.to_string()]);
        (id, listed.map_or_else(|| format!("<|reserved_token_{id}|>"), str::to_owned))
    };
    add_controls(&mut definition, (first..first + KIMI_CONTROLS).map(control));
    definition.pre_tokenizers = pre_tokenizer::byte_level(patterns::KIMI);
    Ok(definition)
}

/// Several tokenizer.json files of Mistral's have Llama 3's pattern by mistake. The models were
/// trained with Tekken's, which llama.cpp's converter names for them too.
pub fn mend_pattern(definition: &mut Definition) {
    let stated = definition.pre_tokenizers.iter().filter_map(pre_tokenizer::pattern);
    if [definition.id("[INST]"), definition.id("[TOOL_CALLS]")] == [Some(3), Some(9)]
        && stated.eq([patterns::LLAMA3])
    {
        definition.pre_tokenizers = pre_tokenizer::byte_level(patterns::TEKKEN);
    }
}

/// Any two tokens that make a third merge, and the third's rank says how soon.
fn from_ranks<'a>(file: &str, ranks: impl Iterator<Item = (&'a str, u32)>) -> Result<Definition> {
    let mut definition = Definition { ignore_merges: true, ..Definition::default() };
    for (encoded, id) in ranks {
        let bytes = base64::decode(encoded)
            .ok_or_else(|| fault!("{file} has the token {encoded:?}, which is not Base64"))?;
        definition.vocab.insert(bytes.into_iter().map(byte_letter).collect(), id.into());
    }
    let id = |text: &str| Some(definition.vocab.get(text)?.id);
    let mut merges = Vec::new();
    for (text, entry) in &definition.vocab {
        let halves = text.char_indices().skip(1).map(|(at, _)| text.split_at(at));
        let ranked = |(left, right)| Some(([entry.id, id(left)?, id(right)?], [left, right]));
        merges.extend(halves.filter_map(ranked));
    }
    merges.sort_unstable_by_key(|&(order, _)| order);
    definition.merges = Some(merges.into_iter().map(|(_, halves)| Merge::new(halves)).collect());
    Ok(definition)
}

fn add_controls(definition: &mut Definition, controls: impl Iterator<Item = (u32, String)>) {
    for (id, content) in controls {
        definition.vocab.insert(content.clone(), Entry::from(id));
        let token = Added { id, content: content.clone(), special: true, ..Added::default() };
        definition.added.insert(content, token);
    }
}
