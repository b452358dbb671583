//! Makes MiniJinja behave as the Jinja that chat templates are written for.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};
use serde_json::Value as Json;

/// The work allowed for one conversation: about one unit for an instruction or for 64 bytes of text.
const FUEL: u64 = 5_000_000;

/// What MiniJinja lacks, each with what does the same.
const REWRITES: [(&str, &str); 3] = [
    // transformers' `generation` block only marks the assistant's part, and renders as it is.
    (r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", "${1}with${2}"),
    // Kimi's templates in GGUF files keep a queue in a namespace, and a list here cannot change.
    (r"(\{%-? *set) _ = (\w+\.\w+)\.append\((\w+)\)", "${1} ${2} = ${2} + [${3}]"),
    (r"(\{%-? *set \w+ =) (\w+\.\w+)\.pop\(0\)", "${1} ${2}[0] %}{% set ${2} = ${2}[1:]"),
];

pub fn rewrite(source: &str) -> String {
    REWRITES.iter().fold(source.replace("\r\n", "\n"), |source, (pattern, replacement)| {
        let pattern = fancy_regex::Regex::new(pattern).expect("the patterns are valid");
        pattern.replace_all(&source, *replacement).into()
    })
}

/// The Jinja environment that transformers sets up.
pub fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the default ones"));
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    // In Python, none is not iterable, and a string or a mapping is a sequence too.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
    environment.add_filter("tojson", tojson);
    environment.add_filter("indent", indent);
    environment.add_filter("from_json", |text: &str| match serde_json::from_str::<Json>(text) {
        Ok(json) => Ok(Value::from(Serde(&json))),
        Err(cause) => Err(Error::new(ErrorKind::InvalidOperation, cause.to_string())),
    });
    environment.add_function("strftime_now", strftime_now);
    environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
        Err(Error::new(ErrorKind::InvalidOperation, message))
    });
    environment
}

/// MiniJinja's own drops a newline at the end.
fn indent(
    text: &str,
    width: Option<usize>,
    first: Option<bool>,
    named: Kwargs,
) -> Result<String, Error> {
    let spaces = " ".repeat(width.or(named.get("width")?).unwrap_or(4).min(64));
    let first = first.or(named.get("first")?).unwrap_or_default();
    let blank = named.get::<Option<bool>>("blank")?.unwrap_or_default();
    let line = |(at, line): (usize, &str)| {
        let is_indented = if at == 0 { first } else { blank || !line.is_empty() };
        [if is_indented { &spaces } else { "" }, line].concat()
    };
    Ok(text.split('\n').enumerate().map(line).collect::<Vec<_>>().join("\n"))
}

/// Formats noon on 15 January 2025, since output bytes may not depend on the day of the run.
fn strftime_now(format: &str) -> String {
    let fields = "Y=2025 y=25 m=01 -m=1 d=15 -d=15 e=15 B=January b=Jan A=Wednesday a=Wed j=015 \
                  H=12 I=12 M=00 S=00 p=PM F=2025-01-15 T=12:00:00 Z= z=";
    let fields = fields.split(' ').filter_map(|field| field.split_once('='));
    fields.fold(format.into(), |text, (code, value)| text.replace(&format!("%{code}"), value))
}

/// The arguments of Python's `json.dumps`, whose spacing a model saw in training.
struct Dumps {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<usize>,
    separators: Vec<String>,
}

fn tojson(value: &Value, arguments: Kwargs) -> Result<String, Error> {
    let flag = |name| arguments.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let indent: Option<usize> = arguments.get("indent")?;
    let usual = || vec![if indent.is_some() { "," } else { ", " }.into(), ": ".into()];
    let separators: Option<Vec<String>> = arguments.get("separators")?;
    let dumps = Dumps {
        ensure_ascii: flag("ensure_ascii")?,
        sort_keys: flag("sort_keys")?,
        indent: indent.map(|spaces| spaces.min(64)),
        separators: separators.filter(|pair| pair.len() == 2).unwrap_or_else(usual),
    };
    dumps.text(value, 0)
}

impl Dumps {
    fn text(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let invalid = |reason: String| Error::new(ErrorKind::InvalidOperation, reason);
        let is_map = match value.kind() {
            _ if depth > 128 => return Err(invalid("the value is nested too deep".into())),
            ValueKind::Map => true,
            ValueKind::Seq | ValueKind::Iterable => false,
            _ => {
                let text = serde_json::to_string(value).map_err(|it| invalid(it.to_string()))?;
                return Ok(if self.ensure_ascii { escape(&text) } else { text });
            }
        };
        let mut items: Vec<_> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        let line = |depth: usize| match self.indent.filter(|_| !items.is_empty()) {
            Some(spaces) => format!("\n{}", " ".repeat(spaces * depth)),
            None => String::new(),
        };
        let mut texts = Vec::new();
        for item in &items {
            let mut text = line(depth + 1);
            if is_map {
                text += &(self.text(&item.to_string().into(), depth)? + &self.separators[1]);
            }
            let inner = if is_map { value.get_item(item)? } else { item.clone() };
            texts.push(text + &self.text(&inner, depth + 1)?);
        }
        let [open, close] = if is_map { ['{', '}'] } else { ['[', ']'] };
        Ok(format!("{open}{}{}{close}", texts.join(&self.separators[0]), line(depth)))
    }
}

fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for unit in text.encode_utf16() {
        match unit {
            0..0x7f => escaped.push(char::from(unit as u8)),
            _ => write!(escaped, "\\u{unit:04x}").expect("a string takes any text"),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn iterables_and_sequences_are_pythons() {
        let template = "{% for it in [none, 1, 'a', [], {}] %}\
                        {{ 'i' if it is iterable }}{{ 's' if it is sequence }},{% endfor %}";
        assert_eq!(environment().render_str(template, ()).unwrap(), ",,is,is,is,");
    }

    #[test]
    fn tojson_spaces_and_escapes_as_python_does() {
        let value = json!({ "value": { "b": [1, 2.5, null], "a": "<é🦙>", "c": {} } });
        for (arguments, expected) in [
            ("", r#"{"b": [1, 2.5, null], "a": "<é🦙>", "c": {}}"#),
            (
                "sort_keys=true, ensure_ascii=true, separators=(',', ':')",
                r#"{"a":"<\u00e9\ud83e\udd99>","b":[1,2.5,null],"c":{}}"#,
            ),
            (
                "indent=1",
                "{\n \"b\": [\n  1,\n  2.5,\n  null\n ],\n \"a\": \"<é🦙>\",\n \"c\": {}\n}",
            ),
        ] {
            let template = format!("{{{{ value | tojson({arguments}) }}}}");
            assert_eq!(environment().render_str(&template, Serde(&value)).unwrap(), expected);
        }
    }
}
