//! The types and values that llama.cpp requires of the keys that it reads. It refuses a file that
//! has others.

use super::Value;

const TABLE: &str = include_str!("known_keys.txt");

/// A key as the table spells it, with `*` for the architecture's name.
pub(crate) struct KnownKey(String);

impl KnownKey {
    pub fn new(key: &str, architecture: Option<&str>) -> Self {
        let rest = architecture.and_then(|name| key.strip_prefix(name)?.strip_prefix('.'));
        Self(rest.map_or_else(|| key.to_owned(), |rest| format!("*.{rest}")))
    }

    pub fn is_token_id(&self) -> bool {
        self.0.starts_with("tokenizer.ggml.") && self.0.ends_with("_token_id")
    }

    /// A value of the type that llama.cpp reads the key as, if it reads it.
    pub fn typed_value(&self) -> Option<Value> {
        let is_under = |heading| section(heading).is_some_and(|keys| keys.contains(&&*self.0));
        let types = [
            (is_under("u32") || self.is_token_id(), Value::U32(0)),
            (is_under("f32"), Value::F32(0.0)),
            (is_under("bool"), Value::Bool(false)),
            (is_under("string"), "".into()),
        ];
        types.into_iter().find_map(|(has_it, value)| has_it.then_some(value))
    }

    /// The allowed values, for a key that holds one of a fixed set of names.
    pub fn choices(&self) -> Option<Vec<&'static str>> {
        section(&self.0).filter(|_| self.0.contains('.'))
    }
}

fn section(heading: &str) -> Option<Vec<&'static str>> {
    let body = TABLE.split('[').find_map(|text| text.strip_prefix(heading)?.strip_prefix(']'))?;
    Some(body.split_whitespace().collect())
}
