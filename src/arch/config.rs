//! A checkpoint's config.json, read as transformers reads it.

use serde_json::{Map, Value};

use crate::error::{Fault, Result, fault};

pub(crate) struct Config(Map<String, Value>);

impl Config {
    /// A nested text model's keys win over the outer ones, except for the class and token ids.
    pub fn new(mut keys: Map<String, Value>) -> Self {
        if let Some(Value::Object(mut text)) = keys.remove("text_config") {
            let is_outer = |key: &str| {
                key.ends_with("_token_id") && keys.get(key).is_some_and(|id| !id.is_null())
            };
            text.retain(|key, _| key != "architectures" && !is_outer(key));
            keys.extend(text);
        }
        Self(keys)
    }

    /// Gives absent keys the value of their alias, or else their default.
    pub(super) fn fill_in(&mut self, aliases: &[(&str, &str)], defaults: &str) {
        let aliased = aliases.iter().filter_map(|(key, alias)| {
            self.get(alias).map(|value| ((*key).to_owned(), value.clone()))
        });
        let defaults: Map<_, _> =
            serde_json::from_str(defaults).expect("defaults are a JSON object");
        for (key, value) in aliased.chain(defaults).collect::<Vec<_>>() {
            self.0.entry(key).or_insert(value);
        }
    }

    /// The class that saved the checkpoint, such as `LlamaForCausalLM`.
    pub fn class(&self) -> Option<&str> {
        self.get("architectures")?.get(0)?.as_str()
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.get(key)?.as_str()
    }

    /// A key's value, unless it is null.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    /// The same keys with those of the tables on top, each table over the one before.
    pub fn under<'a>(&'a self, tables: impl IntoIterator<Item = &'a Map<String, Value>>) -> Self {
        let stated = tables.into_iter().flatten().filter(|(_, value)| !value.is_null());
        Self(self.0.iter().chain(stated).map(|(key, value)| (key.clone(), value.clone())).collect())
    }

    pub fn count_if_stated(&self, key: &str) -> Result<Option<usize>> {
        self.parsed(key, "a whole number from 1 to 2^31", |value| {
            let whole = |number: &f64| number.fract() == 0.0;
            let count = value.as_f64().filter(whole)? as usize;
            (1..1 << 31).contains(&count).then_some(count)
        })
    }

    /// A count that may be 0, as an absent one is.
    pub fn count_or_zero(&self, key: &str) -> Result<usize> {
        match self.get(key).and_then(Value::as_f64) {
            Some(0.0) => Ok(0),
            _ => Ok(self.count_if_stated(key)?.unwrap_or(0)),
        }
    }

    pub fn count(&self, key: &str) -> Result<usize> {
        self.count_if_stated(key)?.ok_or_else(|| lacks(key))
    }

    pub fn number_if_stated(&self, key: &str) -> Result<Option<f64>> {
        self.parsed(key, "a number that is not negative", as_number)
    }

    pub fn number(&self, key: &str) -> Result<f64> {
        self.number_if_stated(key)?.ok_or_else(|| lacks(key))
    }

    pub fn numbers(&self, key: &str) -> Result<Vec<f64>> {
        let list = |value: &Value| value.as_array()?.iter().map(as_number).collect();
        self.parsed(key, "a list of numbers", list)?.ok_or_else(|| lacks(key))
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.parsed(key, "true or false", Value::as_bool)?.unwrap_or(false))
    }

    fn parsed<T>(
        &self,
        key: &str,
        wanted: &str,
        parse: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong = |value| fault!("config.json: `{key}` is {value}, and must be {wanted}");
        self.get(key).map(|value| parse(value).ok_or_else(|| wrong(value))).transpose()
    }

    pub fn head_dim(&self) -> Result<usize> {
        let shared_out = self.count("hidden_size")? / self.count("num_attention_heads")?;
        Ok(self.count_if_stated("head_dim")?.unwrap_or(shared_out))
    }

    /// For each layer, whether `layer_types` gives it a sliding window. Absent without that key.
    pub fn sliding_layers(&self) -> Result<Option<Vec<bool>>> {
        let layers = self.count("num_hidden_layers")?;
        let slides = |kind: &Value| match kind.as_str()? {
            "sliding_attention" => Some(true),
            "full_attention" => Some(false),
            _ => None,
        };
        self.parsed("layer_types", "full_attention or sliding_attention for each layer", |kinds| {
            kinds.as_array()?.get(..layers)?.iter().map(slides).collect()
        })
    }
}

fn as_number(value: &Value) -> Option<f64> {
    value.as_f64().filter(|number| (0.0..=f64::from(f32::MAX)).contains(number))
}

fn lacks(key: &str) -> Fault {
    fault!("config.json lacks `{key}`")
}
