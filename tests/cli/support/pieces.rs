//! A tiny SentencePiece tokenizer with byte fallback, in both of its files.

use serde_json::{Value, json};

use super::Checkpoint;

/// SentencePiece's types of piece, which are also GGUF's types of token.
pub const NORMAL: i32 = 1;
pub const CONTROL: i32 = 3;
pub const USER_DEFINED: i32 = 4;

const MERGES: [[&str; 2]; 3] = [["h", "e"], ["▁", "t"], ["▁t", "he"]];

/// The extra pieces have the ids from [`Pieces::FIRST_EXTRA`] on.
pub struct Pieces(pub &'static [(&'static str, i32)]);

impl Pieces {
    pub const FIRST_EXTRA: usize = 266;
    const ROWS: usize = 288;

    fn all(&self) -> Vec<(String, i32)> {
        let named = |pieces: &[(&str, i32)]| -> Vec<_> {
            pieces.iter().map(|&(text, kind)| (text.to_owned(), kind)).collect()
        };
        let bytes = (0..256).map(|byte| (format!("<0x{byte:02X}>"), 6)).collect();
        let letters = ["he", "▁t", "▁the", "▁", "t", "h", "e"].map(|text| (text, NORMAL));
        let first = [("<unk>", 2), ("<s>", CONTROL), ("</s>", CONTROL)];
        [named(&first), bytes, named(&letters), named(self.0)].concat()
    }

    /// tokenizer.model. The arguments are the encoded `TrainerSpec` and `NormalizerSpec`.
    pub fn proto(&self, trainer: &[u8], normalizer: &[u8]) -> Vec<u8> {
        let field = |tag: u8, bytes: &[u8]| [&[tag, bytes.len() as u8], bytes].concat();
        let piece = |(id, (text, kind)): (usize, (String, i32))| {
            let score = [&[0x15][..], &(-(id as f32)).to_le_bytes()].concat();
            field(0x0a, &[field(0x0a, text.as_bytes()), score, vec![0x18, kind as u8]].concat())
        };
        let pieces = self.all().into_iter().enumerate().flat_map(piece);
        pieces.chain(field(0x12, trainer)).chain(field(0x1a, normalizer)).collect()
    }

    /// A Llama whose tokenizer.json has these pieces, a space prefix and a BOS.
    pub fn checkpoint(&self) -> Checkpoint {
        let (mut checkpoint, all) = (Checkpoint::llama(), self.all());
        checkpoint.add("model.embed_tokens.weight", &[Self::ROWS, 64]);
        checkpoint.add("lm_head.weight", &[Self::ROWS, 64]).config["vocab_size"] =
            json!(Self::ROWS);
        let vocab: Value = all.iter().map(|(text, _)| text.clone()).zip(0..).collect();
        let added = (0..).zip(&all).filter(|(_, (_, kind))| (2..=USER_DEFINED).contains(kind));
        let added = added.map(|(id, (text, kind))| {
            json!({ "id": id, "content": text, "special": *kind != USER_DEFINED, "normalized": false })
        });
        checkpoint.tokenizer = json!({
            "added_tokens": added.collect::<Value>(),
            "pre_tokenizer": { "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false },
            "post_processor": post_processor(&[Some(1), None]),
            "model": { "type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": MERGES },
        });
        checkpoint
    }
}

/// A `TemplateProcessing` of token ids, with `None` for the text.
pub fn post_processor(items: &[Option<usize>]) -> Value {
    let item = |item: &Option<usize>| match item {
        Some(id) => json!({ "SpecialToken": { "id": id.to_string() } }),
        None => json!({ "Sequence": { "id": "A" } }),
    };
    let tokens: Value =
        items.iter().flatten().map(|id| (id.to_string(), json!({ "ids": [id] }))).collect();
    json!({ "type": "TemplateProcessing", "single": items.iter().map(item).collect::<Value>(), "special_tokens": tokens })
}
