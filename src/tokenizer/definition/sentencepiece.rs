//! tokenizer.model: SentencePiece's `ModelProto`, a protocol buffer.

use indexmap::IndexMap;

use super::Entry;
use crate::error::{Result, fault};
use crate::source::Folder;
use crate::tokenizer::TokenType::*;

pub const FILE: &str = "tokenizer.model";

#[derive(Debug, PartialEq)]
pub struct Proto {
    /// Of two pieces with one text the last counts, as in transformers.
    pub pieces: IndexMap<String, Entry>,
    pub model_type: &'static str,
    pub byte_fallback: bool,
    pub charsmap: Vec<u8>,
    pub add_dummy_prefix: bool,
    pub remove_extra_whitespaces: bool,
}

pub fn read(folder: &mut Folder, name: &str) -> Result<Proto> {
    let file = folder.open(name)?;
    parse(file.bytes()).ok_or_else(|| {
        let path = file.path().display();
        fault!("{path} is not a whole SentencePiece model: perhaps an incomplete download")
    })
}

/// The field numbers and defaults are those of sentencepiece_model.proto.
fn parse(model: &[u8]) -> Option<Proto> {
    let (mut pieces, mut trainer, mut normalizer) = (Vec::new(), None, Vec::new());
    for field in fields(model)? {
        match field {
            (1, Field::Bytes(bytes)) => pieces.push(piece(bytes, pieces.len() as u32)?),
            (2, Field::Bytes(bytes)) => trainer = Some(fields(bytes)?),
            (3, Field::Bytes(bytes)) => normalizer = fields(bytes)?,
            _ => {}
        }
    }
    // The trainer's settings follow the last piece, so a file without them was cut short.
    let trainer = trainer?;
    let charsmap = normalizer.iter().find_map(|field| match field {
        (2, Field::Bytes(bytes)) => Some(bytes.to_vec()),
        _ => None,
    });
    Some(Proto {
        pieces: pieces.into_iter().collect(),
        model_type: match number(&trainer, 3) {
            Some(2) => "BPE",
            Some(3) => "WordLevel",
            Some(4) => "character",
            _ => "Unigram",
        },
        byte_fallback: number(&trainer, 35) == Some(1),
        charsmap: charsmap.unwrap_or_default(),
        add_dummy_prefix: number(&normalizer, 3) != Some(0),
        remove_extra_whitespaces: number(&normalizer, 4) != Some(0),
    })
}

fn piece(message: &[u8], id: u32) -> Option<(String, Entry)> {
    let (mut text, mut entry) = (String::new(), Entry::from(id));
    for field in fields(message)? {
        match field {
            (1, Field::Bytes(bytes)) => text = String::from_utf8(bytes.into()).ok()?,
            (2, Field::Bytes(score)) => entry.score = f32::from_le_bytes(score.try_into().ok()?),
            (3, Field::Number(kind)) => {
                let marked = [Unknown, Control, UserDefined, Unused, Byte];
                entry.kind = marked.into_iter().find(|&one| one as u64 == kind).unwrap_or(Normal);
            }
            _ => {}
        }
    }
    Some((text, entry))
}

enum Field<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

fn number(fields: &[(u64, Field<'_>)], wanted: u64) -> Option<u64> {
    fields.iter().find_map(|field| match *field {
        (key, Field::Number(value)) if key == wanted => Some(value),
        _ => None,
    })
}

/// A message's fields, each with its number.
fn fields(mut message: &[u8]) -> Option<Vec<(u64, Field<'_>)>> {
    let mut fields = Vec::new();
    while !message.is_empty() {
        let tag = varint(&mut message)?;
        let length = match tag & 7 {
            0 => None,
            1 => Some(8),
            2 => Some(varint(&mut message)?.try_into().ok()?),
            5 => Some(4),
            _ => return None,
        };
        let field = match length {
            Some(length) => Field::Bytes(message.split_off(..length)?),
            None => Field::Number(varint(&mut message)?),
        };
        fields.push((tag >> 3, field));
    }
    Some(fields)
}

fn varint(message: &mut &[u8]) -> Option<u64> {
    let last = message.iter().take(10).position(|byte| byte & 0x80 == 0)?;
    let bytes = message.split_off(..=last)?;
    Some(bytes.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODEL: &[u8] =
        b"\x0a\x07\x0a\x03<s>\x18\x03\x0a\x08\x0a\x01a\x15\0\0\x80\xbf\x12\x02\x18\x02";

    #[test]
    fn pieces_have_their_text_score_and_type() {
        let expected = [("<s>", 0, 0.0, Control), ("a", 1, -1.0, Normal)]
            .map(|(text, id, score, kind)| (text.to_owned(), Entry { id, score, kind }));
        let proto = parse(MODEL).unwrap();
        assert_eq!((proto.pieces, proto.model_type), (expected.into(), "BPE"));
    }

    #[test]
    fn a_model_cut_anywhere_is_refused() {
        assert!((0..MODEL.len()).all(|length| parse(&MODEL[..length]).is_none()));
    }
}
