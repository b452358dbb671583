//! Parses TOML into JSON for the schema to validate, and records the span of each key and value.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;

use serde_json::{Map, Number, Value};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::faults::Faults;
use crate::error::{Fault, Result, fault};

const MAX_DEPTH: usize = 16;
const MAX_KEY_BYTES: usize = 256;

pub(super) struct Document {
    pub value: Value,
    pub spans: Spans,
}

/// Ranges of the text by JSON pointer.
#[derive(Default)]
pub(super) struct Spans(BTreeMap<String, Range<usize>>);

/// The JSON pointer of a key or an index under `parent`.
pub(super) fn child(parent: &str, key: impl Display) -> String {
    format!("{parent}/{}", key.to_string().replace('~', "~0").replace('/', "~1"))
}

/// A pointer to the key itself, where `pointer` points to its value. No real pointer ends in `~`.
pub(super) fn key_of(pointer: &str) -> String {
    format!("{pointer}/~")
}

impl Spans {
    /// Gives the fault the span of its key, which is a pointer from the root, or else of the
    /// nearest table that the text has.
    pub fn locate(&self, fault: Fault) -> Fault {
        let outwards = std::iter::successors(fault.key.as_deref(), |pointer| {
            pointer.rsplit_once('/').map(|(parent, _)| parent)
        });
        let found = outwards.filter_map(|pointer| self.0.get(pointer)).next();
        Fault { span: fault.span.or(found.cloned().map(Into::into)), key: None, ..fault }
    }
}

impl Document {
    /// Fails when the text is not TOML or is past a limit. Values that JSON lacks go to `faults`.
    pub fn parse(text: &str, faults: &mut Faults) -> Result<Self, Vec<Fault>> {
        super::text::check_size(text.len()).map_err(|fault| vec![fault])?;
        let (table, errors) = DeTable::parse_recoverable(text);
        if !errors.is_empty() {
            return Err(syntax_faults(text, &errors));
        }
        let mut converter = Converter { text, spans: Spans::default(), faults };
        let first_line = text.lines().next().unwrap_or_default();
        converter.spans.0.insert(String::new(), 0..first_line.len());
        let value = converter.table(table.get_ref(), "", 0).map_err(|fault| vec![fault])?;
        Ok(Self { value, spans: converter.spans })
    }
}

/// The first error of each of the first few bad lines. The rest usually follow from those.
fn syntax_faults(text: &str, errors: &[toml::de::Error]) -> Vec<Fault> {
    const MOST: usize = 5;
    let line_ends: Vec<_> = text.match_indices('\n').map(|(offset, _)| offset).collect();
    let mut by_line = BTreeMap::new();
    for error in errors {
        let offset = error.span().map_or(text.len(), |span| span.start);
        by_line.entry(line_ends.partition_point(|&end| end < offset)).or_insert(error);
    }
    let explain = |(line, error): (usize, &toml::de::Error)| {
        let fault = if error.message().contains("recursion") {
            too_deep()
        } else {
            let line = text.lines().nth(line).unwrap_or_default();
            fault!("this is not valid TOML: {}", error.message()).hint(syntax_hint(line))
        };
        Fault { span: error.span().map(Into::into), ..fault }
    };
    by_line.into_iter().take(MOST).map(explain).collect()
}

fn syntax_hint(line: &str) -> &'static str {
    if line.contains(['“', '”', '‘', '’']) {
        "use straight quotes, not typographic ones"
    } else if line.contains('\u{a0}') {
        "this line has a no-break space: type it again with plain spaces"
    } else if line.contains('\r') {
        "save the file with LF or CRLF line endings"
    } else if line.starts_with("```") {
        "remove the Markdown fence"
    } else if line.contains('\\') {
        r"between double quotes `\` starts an escape: write a path with `/`, or as 'C:\models'"
    } else {
        r#"a line is a `[table]` or a `key = value`, each given once, with text in "quotes""#
    }
}

fn too_deep() -> Fault {
    fault!("tables and lists are nested more than {MAX_DEPTH} deep")
        .hint("no key of a recipe needs that: look for a stray `[` or `{`")
}

struct Converter<'a> {
    text: &'a str,
    spans: Spans,
    faults: &'a mut Faults,
}

impl Converter<'_> {
    fn table(&mut self, table: &DeTable<'_>, pointer: &str, depth: usize) -> Result<Value> {
        let mut object = Map::new();
        for (key, value) in table {
            if key.get_ref().len() > MAX_KEY_BYTES {
                let fault = fault!("a key may be at most {MAX_KEY_BYTES} bytes long");
                return Err(Fault { span: Some(key.span().into()), ..fault.hint("shorten it") });
            }
            let pointer = child(pointer, key.get_ref());
            self.spans.0.insert(key_of(&pointer), key.span());
            object.insert(key.get_ref().to_string(), self.value(value, pointer, depth + 1)?);
        }
        Ok(object.into())
    }

    fn value(&mut self, value: &Spanned<DeValue<'_>>, at: String, depth: usize) -> Result<Value> {
        if depth > MAX_DEPTH {
            return Err(Fault { span: Some(value.span().into()), ..too_deep() });
        }
        let written = self.text.get(value.span()).unwrap_or_default();
        let converted = match value.get_ref() {
            DeValue::Table(table) => self.table(table, &at, depth)?,
            DeValue::Array(items) => (items.iter().enumerate())
                .map(|(index, item)| self.value(item, child(&at, index), depth + 1))
                .collect::<Result<_>>()?,
            other => scalar(other, written).unwrap_or_else(|fault| {
                self.faults.push(fault.at(&at));
                written.into()
            }),
        };
        self.spans.0.insert(at, value.span());
        Ok(converted)
    }
}

fn scalar(value: &DeValue<'_>, written: &str) -> Result<Value> {
    match value {
        // A multi-line string means the same whichever line endings the editor saved.
        DeValue::String(text) if written.contains("\r\n") => {
            let written = written.replace("\r\n", "\n");
            let again = DeValue::parse(&written).ok();
            Ok(again.as_ref().and_then(|again| again.get_ref().as_str()).unwrap_or(text).into())
        }
        DeValue::String(text) => Ok(text.as_ref().into()),
        DeValue::Boolean(truth) => Ok((*truth).into()),
        DeValue::Integer(integer) => i128::from_str_radix(integer.as_str(), integer.radix())
            .ok()
            .and_then(Number::from_i128)
            .map(Value::Number)
            .ok_or_else(|| fault!("this integer does not fit 64 bits").hint("use a smaller one")),
        DeValue::Float(float) => (float.as_str().parse().ok())
            .and_then(Number::from_f64)
            .map(Value::Number)
            .ok_or_else(|| fault!("this number is not finite").hint("use a finite one")),
        _ => Err(fault!("a recipe holds no dates or times")
            .hint(format!("for text, write \"{written}\""))),
    }
}
