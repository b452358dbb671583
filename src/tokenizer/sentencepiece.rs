//! The pieces of a SentencePiece model, which is a protocol buffer.

use super::vocabulary::{Kind, Token, Vocabulary};
use crate::error::{Result, fault};
use crate::format::InputFile;

pub(super) const FILE: &str = "tokenizer.model";

pub(super) fn read(file: &InputFile) -> Result<Vocabulary> {
    let pieces = pieces(file.bytes()).ok_or_else(|| {
        let path = file.path().display();
        fault!("{path} is not a whole SentencePiece model: perhaps an incomplete download")
    })?;
    Ok(Vocabulary { tokens: (0..).zip(pieces).collect(), scored: true })
}

fn pieces(mut model: &[u8]) -> Option<Vec<Token>> {
    let (mut pieces, mut whole) = (Vec::new(), false);
    while !model.is_empty() {
        match field(&mut model)? {
            (1, Field::Bytes(bytes)) => pieces.push(piece(bytes)?),
            // The trainer's settings follow the last piece.
            (2, _) => whole = true,
            _ => {}
        }
    }
    whole.then_some(pieces)
}

fn piece(mut message: &[u8]) -> Option<Token> {
    use Kind::*;
    let mut token = Token { text: String::new(), score: 0.0, kind: Normal };
    while !message.is_empty() {
        match field(&mut message)? {
            (1, Field::Bytes(text)) => token.text = String::from_utf8(text.into()).ok()?,
            (2, Field::Bytes(score)) => token.score = f32::from_le_bytes(score.try_into().ok()?),
            // A user-defined piece is normal until a JSON file lists it, as in llama.cpp's converter.
            (3, Field::Number(kind)) => {
                let marked = [Unknown, Control, Unused, Byte];
                token.kind = marked.into_iter().find(|&one| one as u64 == kind).unwrap_or(Normal);
            }
            _ => {}
        }
    }
    Some(token)
}

enum Field<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// Takes the next field of a message, and gives its number.
fn field<'a>(message: &mut &'a [u8]) -> Option<(u64, Field<'a>)> {
    let tag = varint(message)?;
    let length = match tag & 7 {
        0 => return Some((tag >> 3, Field::Number(varint(message)?))),
        1 => 8,
        2 => varint(message)?.try_into().ok()?,
        5 => 4,
        _ => return None,
    };
    Some((tag >> 3, Field::Bytes(message.split_off(..length)?)))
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
    fn pieces_have_their_text_score_and_kind() {
        let expected = [("<s>", 0.0, Kind::Control), ("a", -1.0, Kind::Normal)]
            .map(|(text, score, kind)| Token { text: text.into(), score, kind });
        assert_eq!(pieces(MODEL).unwrap(), expected);
    }

    #[test]
    fn a_model_cut_anywhere_is_refused() {
        assert!((0..MODEL.len()).all(|length| pieces(&MODEL[..length]).is_none()));
    }
}
