//! A checkpoint's config.json, read as transformers reads it.

use serde_json::{Map, Value};

use crate::error::{Fault, Result, fault};

/// llama.cpp aborts on more.
const MAX_LAYERS: usize = 512;

pub(crate) const TIED: &str = "tie_word_embeddings";

/// The text model's own flag, where the outer config has one too.
pub(crate) const TEXT_TIED: &str = "text_config.tie_word_embeddings";

#[derive(Clone)]
pub(crate) struct Config(Map<String, Value>);

impl Config {
    /// A nested text model's keys win over the outer ones, except for the class, the tying and
    /// token ids.
    pub fn new(mut keys: Map<String, Value>) -> Self {
        if let Some(Value::Object(mut text)) = keys.remove("text_config") {
            let is_outer = |key: &str| {
                (key.ends_with("_token_id") || key == TIED)
                    && keys.get(key).is_some_and(|value| !value.is_null())
            };
            text.extend(text.get(TIED).cloned().map(|tied| (TEXT_TIED.into(), tied)));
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

    pub(super) fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.0.insert(key.into(), value.into());
    }

    /// Lets each key take the value of another name for it, which wins in transformers.
    pub(super) fn prefer(&mut self, pairs: &[(&str, &str)]) {
        for (key, other) in pairs {
            self.get(other).cloned().into_iter().for_each(|value| self.set(key, value));
        }
    }

    /// A nested config, such as `vision_config`.
    pub fn table(&self, key: &str) -> Option<Self> {
        self.get(key)?.as_object().cloned().map(Self)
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

    /// A list of whole numbers. An absent one is empty.
    pub fn indices(&self, key: &str) -> Result<Vec<usize>> {
        let index = |value: &Value| value.as_u64().filter(|&it| it < 1 << 31).map(|it| it as usize);
        let list = |value: &Value| value.as_array()?.iter().map(index).collect();
        Ok(self.parsed(key, "a list of whole numbers", list)?.unwrap_or_default())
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

    pub fn layers(&self) -> Result<usize> {
        match self.count("num_hidden_layers")? {
            layers @ ..=MAX_LAYERS => Ok(layers),
            layers => {
                Err(fault!("config.json has {layers} layers; llama.cpp loads {MAX_LAYERS} at most"))
            }
        }
    }

    /// What a list of names under `key` says of each layer. Absent without that key.
    pub fn layer_kinds<T: Copy>(&self, key: &str, kinds: &[(&str, T)]) -> Result<Option<Vec<T>>> {
        let (layers, names) = (self.layers()?, Vec::from_iter(kinds.iter().map(|kind| kind.0)));
        let kind = |name: &Value| Some(kinds.iter().find(|kind| name == kind.0)?.1);
        self.parsed(key, &format!("{} for each layer", names.join(" or ")), |list| {
            list.as_array()?.get(..layers)?.iter().map(kind).collect()
        })
    }

    /// For each layer, whether `layer_types` gives it a sliding window. Absent without that key.
    pub fn sliding_layers(&self) -> Result<Option<Vec<bool>>> {
        self.layer_kinds("layer_types", &[("full_attention", false), ("sliding_attention", true)])
    }

    /// False for the last of each `period` layers.
    pub fn all_but_every(&self, period: usize) -> Result<Vec<bool>> {
        Ok((1..=self.layers()?).map(|layer| layer % period != 0).collect())
    }
}

fn as_number(value: &Value) -> Option<f64> {
    value.as_f64().filter(|number| (0.0..=f64::from(f32::MAX)).contains(number))
}

fn lacks(key: &str) -> Fault {
    fault!("config.json lacks `{key}`")
}
