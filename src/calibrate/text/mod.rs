//! The texts that `calibrate` and `evaluate` run a model on, as chunks of tokens.

mod built_in;
mod framing;
mod records;

pub(crate) use built_in::{BuiltIn, CALIBRATION, EVALUATION};
pub(crate) use framing::Purpose;
use records::Record;

use crate::error::{Result, fault};
use crate::format::InputFile;
use crate::model::Model;
use crate::tokenizer::{ChatTemplate, Tokenizer};

const MAX_BYTES: usize = 16 << 20;

/// The limit on tokens, since the runner holds every token's hidden state in memory.
const MAX_TOKENS: usize = 1 << 20;

/// Truncating a text changes its last few tokens, so this many extra are tokenized.
const MARGIN: usize = 1024;

/// The chunks of one text.
pub(crate) type Chunks = Vec<Vec<u32>>;

/// How to chunk a text.
#[derive(Clone, Copy)]
pub(crate) struct Chunking {
    /// The tokens in a chunk.
    pub context: usize,
    /// The number of chunks from all texts together. By default, all complete chunks.
    pub count: Option<usize>,
    pub purpose: Purpose,
}

/// Reads texts for one model.
pub(crate) struct Reader<'a> {
    model: &'a Model,
    tokenizer: Tokenizer<'a>,
    chunking: Chunking,
}

impl Chunking {
    pub fn check(self) -> Result<()> {
        match self.count.unwrap_or(1).saturating_mul(self.context) {
            wanted if wanted > MAX_TOKENS => {
                Err(fault!("{wanted} tokens are more than the limit of {MAX_TOKENS}")
                    .hint("take fewer with `chunks`"))
            }
            _ => Ok(()),
        }
    }

    /// Takes a chunk from each text in turn, so that all count equally.
    pub fn select(self, mut texts: Vec<Chunks>) -> Result<Vec<Chunks>> {
        let (whole, context) = (texts.iter().map(Vec::len).sum::<usize>(), self.context);
        let count = self.count.unwrap_or(whole);
        if count > whole {
            let wanted = count * context;
            return Err(fault!(
                "the text is too short: it has {} tokens in whole chunks of {context}, and {wanted} are needed",
                whole * context
            )
            .hint(format!("use a longer text, or `chunks = {whole}`")));
        }
        if count * context > MAX_TOKENS {
            return Err(fault!("the text has more tokens than the limit of {MAX_TOKENS}")
                .hint("take fewer with `chunks`"));
        }
        let turns = texts.iter().enumerate();
        let mut turns: Vec<_> =
            turns.flat_map(|(text, chunks)| (0..chunks.len()).map(move |it| (it, text))).collect();
        turns.sort();
        turns[count..].iter().for_each(|&(turn, text)| texts[text].truncate(turn));
        Ok(texts)
    }
}

impl<'a> Reader<'a> {
    pub fn new(model: &'a Model, chunking: Chunking) -> Result<Self> {
        Ok(Self { model, tokenizer: Tokenizer::of(model)?, chunking })
    }

    /// A file's first complete chunks, as many as could be used. The rest is not tokenized.
    pub fn chunks(&self, file: &InputFile) -> Result<Chunks> {
        let Chunking { context, count, .. } = self.chunking;
        // One chunk past the limit shows that a text is too long.
        let count = count.unwrap_or(MAX_TOKENS / context + 1);
        let (text, name) = (decode(file)?, file.path().display());
        let tokens = match records::are_in(file.path(), &text) {
            true => self
                .of_records(&text, count * context, false)
                .map_err(|fault| fault.about(&name))?,
            false => self.tokenize(&text, false, count * context)?,
        };
        file.release(0..file.bytes().len());
        if tokens.len() < context {
            let found = tokens.len();
            let fault =
                fault!("{name} is too short: it has {found} tokens, and a chunk has {context}");
            return Err(fault.hint("use a longer text"));
        }
        self.cut(&tokens)
    }

    /// The chunks of each built-in text. Without a count, it takes as many as suit the purpose.
    pub fn built_in(&self, built_in: &BuiltIn) -> Result<Vec<Chunks>> {
        let Chunking { context, count, .. } = self.chunking;
        let wanted = count.unwrap_or(built_in.tokens.div_ceil(context));
        let read = |&(name, text): &(&str, &str)| match records::are_in(name.as_ref(), text) {
            true => self.cut(&self.of_records(text, wanted * context, true)?),
            false => self.cut(&self.tokenize(text, false, wanted * context)?),
        };
        let texts = built_in.texts.iter().map(read).collect::<Result<Vec<_>>>()?;
        let whole: usize = texts.iter().map(Vec::len).sum();
        if whole < count.unwrap_or(1) {
            let fault = fault!("the built-in text has only {whole} chunks of {context} tokens");
            return Err(fault.hint("take fewer or shorter chunks, or name a `text`"));
        }
        Chunking { count: Some(wanted.min(whole)), ..self.chunking }.select(texts)
    }

    fn cut(&self, tokens: &[u32]) -> Result<Chunks> {
        let framed = |chunk| self.chunking.purpose.frame(self.model, &self.tokenizer, chunk);
        tokens.chunks_exact(self.chunking.context).map(framed).collect()
    }

    /// Tokenizes the records one after another, until there are `wanted` tokens. The built-in
    /// conversations must suit any model, so those that its template cannot render become plain text.
    fn of_records(&self, text: &str, wanted: usize, is_built_in: bool) -> Result<Vec<u32>> {
        let (mut tokens, mut template) = (Vec::new(), None);
        for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
            let Some(lacking @ 1..) = wanted.checked_sub(tokens.len()) else { break };
            let mut of_record = || match records::parse(line)? {
                Record::Empty => Ok(Vec::new()),
                Record::Text(text) => {
                    // Without a BOS, an EOS keeps documents apart, as it did in pretraining.
                    let needs_eos = self.tokenizer.bos.is_none() && !tokens.is_empty();
                    let eos = self.tokenizer.eos.filter(|_| needs_eos);
                    Ok(eos.into_iter().chain(self.tokenize(&text, false, lacking)?).collect())
                }
                Record::Conversation { messages, tools } => {
                    let template = template.get_or_insert_with(|| ChatTemplate::of(self.model));
                    let template = template.as_ref().map_err(Clone::clone);
                    match template.and_then(|it| it.render(&messages, tools)) {
                        Err(_) if is_built_in => {
                            self.tokenize(&records::transcript(&messages), false, lacking)
                        }
                        text => {
                            let text = text?;
                            records::check_rendered(&messages, &text)?;
                            self.tokenize(&text, true, lacking)
                        }
                    }
                }
            };
            let more: Vec<_> =
                of_record().map_err(|fault| fault.about(format!("line {number}")))?;
            tokens.extend(more);
        }
        Ok(tokens)
    }

    /// A text's first `wanted` tokens, with the BOS if the model has one. It tokenizes longer and
    /// longer prefixes, so time and memory depend on `wanted` and not on the text's size.
    fn tokenize(&self, text: &str, parse_special: bool, wanted: usize) -> Result<Vec<u32>> {
        let mut length = wanted + MARGIN;
        let mut tokens = loop {
            let start = &text[..text.floor_char_boundary(length)];
            let tokens = self.tokenizer.tokenize(&start.replace("\r\n", "\n"), parse_special)?;
            if start.len() == text.len() || tokens.len() >= wanted + MARGIN {
                break tokens;
            }
            length *= 2;
        };
        // A chat template may have written the BOS itself.
        if let Some(bos) = self.tokenizer.bos.filter(|bos| tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        tokens.truncate(wanted);
        Ok(tokens)
    }
}

fn decode(file: &InputFile) -> Result<std::borrow::Cow<'_, str>> {
    let name = file.path().display();
    if file.bytes().len() > MAX_BYTES {
        let fault = fault!("{name} is larger than {} MiB, the limit for a text", MAX_BYTES >> 20);
        return Err(fault.hint("use a part of it: 100 kB is plenty"));
    }
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(file.bytes());
    if malformed || text.contains('\0') {
        let line = text.lines().take_while(|line| !line.contains(['\u{fffd}', '\0'])).count() + 1;
        let fault = fault!("line {line} of {name} is not {} text", encoding.name());
        return Err(fault.hint("save it as UTF-8"));
    }
    if text.trim().is_empty() {
        return Err(
            fault!("{name} is empty").hint("give a text like those that the model will read")
        );
    }
    Ok(text)
}
