//! The non-finite numbers that Python writes into JSON, which has none.

use std::borrow::Cow;

pub(crate) const NON_FINITE: [&str; 3] = ["Infinity", "-Infinity", "NaN"];

/// Turns Python's bare `Infinity` and transformers' `{"__float__": "Infinity"}` into the string
/// `"Infinity"`, and the same for `-Infinity` and `NaN`. Unlike null, a string cannot pass for a
/// default: a key that needs a number refuses it.
pub(crate) fn quote_non_finite(text: &[u8]) -> Cow<'_, [u8]> {
    let (mut quoted, mut copied, mut at) = (Vec::new(), 0, 0);
    while at < text.len() {
        if text[at] == b'"' {
            at += string_length(&text[at..]);
        } else if let Some((word, rest)) = non_finite(&text[at..]) {
            quoted.extend([&text[copied..at], b"\"", word.as_bytes(), b"\""].concat());
            copied = text.len() - rest.len();
            at = copied;
        } else {
            at += 1;
        }
    }
    if copied == 0 { text.into() } else { [&quoted, &text[copied..]].concat().into() }
}

/// The bytes of the string that `text` starts with, both quotes included.
fn string_length(text: &[u8]) -> usize {
    let mut at = 1;
    while let Some(&byte) = text.get(at).filter(|&&byte| byte != b'"') {
        at += if byte == b'\\' { 2 } else { 1 };
    }
    at + 1
}

/// The non-finite number that `text` starts with, and the text after it.
fn non_finite(text: &[u8]) -> Option<(&'static str, &[u8])> {
    NON_FINITE.into_iter().find_map(|word| match text[0] {
        b'{' => Some((word, after(text, &["{", "\"__float__\"", ":", "\"", word, "\"", "}"])?)),
        _ => Some((word, text.strip_prefix(word.as_bytes())?)),
    })
}

fn after<'a>(text: &'a [u8], tokens: &[&str]) -> Option<&'a [u8]> {
    tokens.iter().try_fold(text, |rest, it| rest.trim_ascii_start().strip_prefix(it.as_bytes()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn both_spellings_become_strings_and_strings_stay_as_they_are() {
        let text = br#"{"a": [-1, -Infinity,NaN], "NaN \" NaN\\": Infinity,
            "b": { "__float__" : "-Infinity" }, "c": {"__float__": "NaN", "d": 1}}"#;
        let expected = json!({
            "a": [-1, "-Infinity", "NaN"], "NaN \" NaN\\": "Infinity",
            "b": "-Infinity", "c": { "__float__": "NaN", "d": 1 },
        });
        assert_eq!(serde_json::from_slice::<Value>(&quote_non_finite(text)).unwrap(), expected);
        assert_eq!(&*quote_non_finite(br#"["cut \"#), br#"["cut \"#);
    }
}
