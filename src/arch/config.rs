//! A checkpoint's config.json, read as transformers reads it.

use serde_json::{Map, Value};

use crate::error::{Fault, Result, fault};

/// A size that a config states or implies.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Size {
    Layers,
    Positions,
    Vocabulary,
    Hidden,
    /// Of the feed-forward layer.
    Inner,
    GateUp,
    Heads,
    KeyValueHeads,
    Head,
    /// The part of a head that rope turns.
    Rotated,
    /// Of all heads together.
    Queries,
    Keys,
    QueriesKeysValues,
    Experts,
    ExpertInner,
}

pub(crate) struct Config(Map<String, Value>);

impl Config {
    /// A nested text model's keys come before the outer ones.
    pub fn new(mut keys: Map<String, Value>) -> Self {
        if let Some(Value::Object(text)) = keys.remove("text_config") {
            keys.extend(text.into_iter().filter(|(key, _)| key != "architectures"));
        }
        Self(keys)
    }

    pub fn fill_in(&mut self, defaults: &str) {
        for (key, value) in table(defaults) {
            self.0.entry(key).or_insert(value);
        }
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

    /// The count under the first key, or else under its other name.
    fn either(&self, key: &str, other: &str) -> Result<usize> {
        self.count_if_stated(key)?.or(self.count_if_stated(other)?).ok_or_else(|| lacks(key))
    }

    pub fn size(&self, size: Size) -> Result<usize> {
        use Size::*;
        Ok(match size {
            Layers => self.either("num_hidden_layers", "n_layer")?,
            Positions => self.either("max_position_embeddings", "n_positions")?,
            Vocabulary => self.count("vocab_size")?,
            Hidden => self.either("hidden_size", "n_embd")?,
            Inner => match self.count_if_stated("n_embd")? {
                Some(hidden) => self.count_if_stated("n_inner")?.unwrap_or(4 * hidden),
                None => self.count("intermediate_size")?,
            },
            GateUp => 2 * self.size(Inner)?,
            Heads => self.either("num_attention_heads", "n_head")?,
            KeyValueHeads => {
                self.count_if_stated("num_key_value_heads")?.unwrap_or(self.size(Heads)?)
            }
            Head => {
                self.count_if_stated("head_dim")?.unwrap_or(self.size(Hidden)? / self.size(Heads)?)
            }
            Rotated => {
                let part = self.rope().number_if_stated("partial_rotary_factor")?.unwrap_or(1.0);
                (self.size(Head)? as f64 * part.min(1.0)) as usize
            }
            Queries => self.size(Heads)? * self.size(Head)?,
            Keys => self.size(KeyValueHeads)? * self.size(Head)?,
            QueriesKeysValues => self.size(Queries)? + 2 * self.size(Keys)?,
            Experts => self.either("num_local_experts", "num_experts")?,
            ExpertInner => self.count("moe_intermediate_size")?,
        })
    }

    /// The rope keys of the full-attention layers, at the top and under their newest names,
    /// wherever and however the config spells them.
    pub fn rope(&self) -> Self {
        let tables = ["rope_parameters", "rope_scaling"].map(|key| {
            let table = self.get(key)?;
            let mut table = table.get("full_attention").unwrap_or(table).as_object()?.clone();
            if let Some(kind) = table.remove("type") {
                table.entry("rope_type").or_insert(kind);
            }
            Some(table)
        });
        self.under(tables.iter().flatten())
    }

    /// Warnings for the keys that differ from what llama.cpp assumes.
    pub fn unless_all_are(&self, assumed: &str) -> Vec<(String, Fault)> {
        let differing =
            |(key, value): (String, Value)| Some((key.clone(), self.unless_it_is(&key, &value)?));
        table(assumed).into_iter().filter_map(differing).collect()
    }

    pub fn unless_it_is(&self, key: &str, assumed: &Value) -> Option<Fault> {
        let stated = self.get(key)?;
        let same = stated == assumed || stated.is_number() && stated.as_f64() == assumed.as_f64();
        (!same).then(|| {
            fault!("config.json: `{key}` is {stated}, but GGUF cannot say so: llama.cpp takes {assumed}")
        })
    }
}

fn as_number(value: &Value) -> Option<f64> {
    value.as_f64().filter(|number| (0.0..=f64::from(f32::MAX)).contains(number))
}

fn lacks(key: &str) -> Fault {
    fault!("config.json lacks `{key}`")
}

fn table(json: &str) -> Map<String, Value> {
    serde_json::from_str(json).expect("an architecture's tables are JSON objects")
}
