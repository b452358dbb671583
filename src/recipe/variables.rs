//! `[vars]`, `--set`, and the replacing of `${name}`.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Number, Value};

use super::describe::items;
use super::document::child;
use super::faults::Faults;
use crate::error::{Fault, Result, fault};

/// The limit on the bytes of all strings and keys, over all repeats.
const MAX_EXPANDED_BYTES: usize = 16 << 20;

/// A value with its variables filled in.
#[derive(Clone, Debug)]
pub(super) struct Binding {
    pub value: Value,
    /// The JSON pointers, from the value, of the texts that begin with a `--set` value.
    pub from_command_line: Vec<String>,
}

impl Binding {
    fn written(value: Value) -> Self {
        Self { value, from_command_line: Vec::new() }
    }
}

pub(super) type Scope = BTreeMap<String, Binding>;

/// A scalar as it reads inside a string.
pub(super) fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

pub(super) fn is_scalar(value: &Value) -> bool {
    value.is_string() || value.is_number() || value.is_boolean()
}

pub(super) fn entries(table: &Value) -> impl Iterator<Item = (&String, &Value)> {
    table.as_object().into_iter().flatten()
}

/// The `for_each` values that a string can use.
#[derive(Clone, Copy)]
pub(super) enum Loops<'a> {
    /// None: the string is a variable or shapes the graph, so it is expanded before any loop.
    Barred,
    Known(&'a Scope),
    /// These loops are known, and a fault upstream may hide others.
    AtLeast(&'a Scope),
}

pub(super) struct Expander {
    /// `None` marks a variable that has a fault of its own, so its uses are not reported again.
    vars: BTreeMap<String, Option<Binding>>,
    declared: BTreeSet<String>,
    /// Each `for_each` name, and a stage that has it.
    loop_names: BTreeMap<String, String>,
    bytes: usize,
}

impl Expander {
    pub fn new(recipe: &Value, set: &[(String, String)], faults: &mut Faults) -> Self {
        let loop_names = entries(&recipe["stages"]).flat_map(|(stage, table)| {
            let loops = &table["for_each"];
            let names = items(loops).chain([loops]).flat_map(entries);
            names.map(|(name, _)| (name.clone(), stage.clone()))
        });
        let mut this = Self {
            vars: BTreeMap::new(),
            declared: entries(&recipe["vars"]).map(|(name, _)| name.clone()).collect(),
            loop_names: loop_names.collect(),
            bytes: 0,
        };
        for (name, _) in set.iter().filter(|(name, _)| !this.declared.contains(name)) {
            let fault = fault!("`--set` names `{name}`, which is not a variable of this recipe")
                .hint("declare it under `[vars]`, with its default value")
                .suggest(name, this.declared.iter().map(String::as_str));
            faults.push(fault.at("/vars"));
        }
        for (name, value) in entries(&recipe["vars"]) {
            let pointer = child("/vars", name);
            let mut binding = this.scalar(value, &pointer, Loops::Barred, faults);
            if let Some((_, text)) = set.iter().rfind(|(given, _)| given == name) {
                binding = binding.and_then(|default| {
                    let typed = typed_like(&default.value, name, text);
                    let value = typed.map_err(|fault| faults.push(fault.at(pointer))).ok()?;
                    Some(Binding { value, from_command_line: vec![String::new()] })
                });
            }
            this.vars.insert(name.clone(), binding);
        }
        this
    }

    pub fn is_variable(&self, name: &str) -> bool {
        self.declared.contains(name)
    }

    /// `[vars]` after `--set`, written so that it expands to the same values.
    pub fn resolved(&self) -> Map<String, Value> {
        let escape = |value: &Value| match value {
            Value::String(text) => text.replace('$', "$$").into(),
            other => other.clone(),
        };
        (self.vars.iter())
            .filter_map(|(name, binding)| Some((name.clone(), escape(&binding.as_ref()?.value))))
            .collect()
    }

    /// Expands every string in place, and lists those that begin with a `--set` value.
    pub fn expand(
        &mut self,
        value: &mut Value,
        pointer: &str,
        loops: Loops<'_>,
        faults: &mut Faults,
    ) -> Option<Vec<String>> {
        self.spend(pointer.len(), pointer, faults)?;
        let children: Vec<_> = match value {
            Value::Array(items) => {
                items.iter_mut().enumerate().map(|(i, item)| (child(pointer, i), item)).collect()
            }
            Value::Object(keys) => {
                keys.iter_mut().map(|(key, item)| (child(pointer, key), item)).collect()
            }
            _ => {
                let binding = self.scalar(value, pointer, loops, faults)?;
                *value = binding.value;
                return Some(
                    binding.from_command_line.iter().map(|it| format!("{pointer}{it}")).collect(),
                );
            }
        };
        let expanded: Vec<_> = (children.into_iter())
            .map(|(pointer, item)| self.expand(item, &pointer, loops, faults))
            .collect();
        Some(expanded.into_iter().collect::<Option<Vec<_>>>()?.concat())
    }

    /// A loop's value, which may be a list or a table.
    pub fn any(&mut self, value: &Value, pointer: &str, faults: &mut Faults) -> Option<Binding> {
        let mut value = value.clone();
        let given = self.expand(&mut value, pointer, Loops::Barred, faults)?;
        Some(Binding {
            value,
            from_command_line: given.iter().map(|it| it[pointer.len()..].into()).collect(),
        })
    }

    /// Returns nothing when the value has a fault, or is written as no scalar.
    pub fn scalar(
        &mut self,
        value: &Value,
        pointer: &str,
        loops: Loops<'_>,
        faults: &mut Faults,
    ) -> Option<Binding> {
        let Some(text) = value.as_str() else {
            return is_scalar(value).then(|| Binding::written(value.clone()));
        };
        self.spend(text.len(), pointer, faults)?;
        let pieces = self.split(text).map_err(|fault| faults.push(fault.at(pointer))).ok()?;
        let mut parts = Vec::new();
        for piece in pieces {
            let part = match piece {
                Piece::Text(text) => Some(Binding::written(text.into())),
                Piece::Variable(_) if faults.is_full() => None,
                Piece::Variable(name) => self.look_up(name, loops).unwrap_or_else(|fault| {
                    faults.push(fault.at(pointer));
                    None
                }),
            };
            let bytes = part.as_ref().map_or(0, |part| plain(&part.value).len());
            self.spend(bytes, pointer, faults)?;
            parts.push(part);
        }
        let mut parts: Vec<_> = parts.into_iter().collect::<Option<_>>()?;
        if parts.len() == 1 {
            return parts.pop();
        }
        if !parts.iter().all(|part| is_scalar(&part.value)) {
            let fault = fault!("a list or a table cannot be part of a text");
            faults.push(fault.hint("its variable stands alone, as in \"${rules}\"").at(pointer));
            return None;
        }
        Some(Binding {
            value: parts.iter().map(|part| plain(&part.value)).collect::<String>().into(),
            from_command_line: parts
                .into_iter()
                .next()
                .map_or(Vec::new(), |it| it.from_command_line),
        })
    }

    /// Whether the recipe is past its limit, so that nothing more will expand.
    pub fn is_spent(&self) -> bool {
        self.bytes > MAX_EXPANDED_BYTES
    }

    fn spend(&mut self, bytes: usize, pointer: &str, faults: &mut Faults) -> Option<()> {
        if self.is_spent() {
            return None;
        }
        self.bytes += bytes;
        if self.is_spent() {
            let limit = MAX_EXPANDED_BYTES >> 20;
            let fault = fault!("with its variables and repeats, the recipe is over {limit} MiB");
            faults.push(fault.hint("split it into several recipes").at(pointer));
        }
        (!self.is_spent()).then_some(())
    }

    fn look_up(&self, name: &str, loops: Loops<'_>) -> Result<Option<Binding>> {
        let scope = match loops {
            Loops::Barred => &Scope::new(),
            Loops::Known(scope) | Loops::AtLeast(scope) => scope,
        };
        if let Some(binding) = scope.get(name) {
            return Ok(Some(binding.clone()));
        }
        if let Some(binding) = self.vars.get(name) {
            return Ok(binding.clone());
        }
        match (self.loop_names.get(name), loops) {
            (Some(_), Loops::AtLeast(_)) => Ok(None),
            (Some(_), Loops::Barred) => {
                Err(fault!("the loop variable `{name}` cannot be used here")
                    .hint("`vars`, `input`, `reference` and `for_each` see only the `[vars]`"))
            }
            (Some(stage), Loops::Known(_)) => Err(fault!("`{name}` has no value in this stage")
                .hint(format!("it belongs to the `for_each` of `{stage}`, which is not upstream"))),
            (None, _) if self.declared.contains(name) => {
                Err(fault!("`{name}` is used before it has a value")
                    .hint("a variable can use only the variables above it"))
            }
            (None, _) if name.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_') => {
                Err(fault!("unknown variable `{name}`").hint(
                    "the environment is never read: declare it under `[vars]`, and `--set` it",
                ))
            }
            (None, _) => Err(fault!("unknown variable `{name}`")
                .hint("declare it under `[vars]`, or write `$$` for a plain `$`")
                .suggest(name, self.declared.iter().chain(scope.keys()).map(String::as_str))),
        }
    }

    fn split<'a>(&self, mut text: &'a str) -> Result<Vec<Piece<'a>>> {
        let mut pieces = Vec::new();
        while let Some((before, after)) = text.split_once('$') {
            pieces.extend((!before.is_empty()).then_some(Piece::Text(before)));
            if let Some(after) = after.strip_prefix('{') {
                let (name, rest) = after.split_once('}').ok_or_else(|| {
                    fault!("`${{` is never closed").hint("write `${name}`, or `$$` for a `$`")
                })?;
                pieces.push(Piece::Variable(name));
                text = rest;
                continue;
            }
            let word = after.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or("");
            if self.declared.contains(word) || self.loop_names.contains_key(word) {
                return Err(fault!("`${word}` has no braces").hint(format!(
                    "write `${{{word}}}` for the variable, or `$${word}` for this very text"
                )));
            }
            pieces.push(Piece::Text("$"));
            text = after.strip_prefix('$').unwrap_or(after);
        }
        pieces.extend((!text.is_empty()).then_some(Piece::Text(text)));
        Ok(pieces)
    }
}

enum Piece<'a> {
    Text(&'a str),
    Variable(&'a str),
}

/// Reads a `--set` value as the type of the variable's default.
fn typed_like(default: &Value, name: &str, text: &str) -> Result<Value, Fault> {
    let (parsed, expected) = match default {
        Value::Bool(_) => (text.parse::<bool>().ok().map(Value::from), "true or false"),
        Value::Number(number) if number.is_f64() => {
            (text.parse().ok().and_then(Number::from_f64).map(Value::from), "a number")
        }
        Value::Number(_) => {
            (text.parse().ok().and_then(Number::from_i128).map(Value::from), "an integer")
        }
        _ => return Ok(text.into()),
    };
    parsed.ok_or_else(|| {
        fault!("`--set` gives `{name}` the value `{text}`, which is not {expected}")
            .hint("a variable keeps the type of its default value")
    })
}
