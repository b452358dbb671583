//! Renders a conversation with a model's chat template, as transformers' `apply_chat_template` does.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};
use serde_json::{Value as Json, json};

use super::Keys;
use crate::error::{Result, fault};
use crate::model::Model;
use crate::tokenizer::{CHAT_TEMPLATE, check_template_size};

/// The work allowed for one conversation: about one unit for an instruction or for 64 bytes of text.
const FUEL: u64 = 5_000_000;

const DEFAULT: &str = "chat_template";
const TOOL_USE: &str = "chat_template.tool_use";

pub(crate) struct ChatTemplate {
    environment: Environment<'static>,
    /// `bos_token` and the like.
    variables: Json,
}

impl ChatTemplate {
    pub fn of(model: &Model) -> Result<Self> {
        if !model.metadata.contains_key(CHAT_TEMPLATE) {
            let fault = fault!("it holds a conversation, and the model has no chat template");
            return Err(fault.hint("use plain text, or records with `text`"));
        }
        let mut environment = environment();
        // transformers' `generation` block only marks the assistant's part, and renders as it is.
        let generation = fancy_regex::Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})");
        let generation = generation.expect("the pattern is valid");
        for name in [DEFAULT, TOOL_USE] {
            if let Some(source) =
                model.metadata.get(&format!("tokenizer.{name}")).and_then(|it| it.as_str())
            {
                check_template_size(&format!("`{name}`"), source.len())?;
                let source = generation.replace_all(source, "${1}with${2}").replace("\r\n", "\n");
                let added = environment.add_template_owned(name, source);
                added.map_err(|cause| fault!("the model's chat template is not valid: {cause}"))?;
            }
        }
        let keys = Keys(&model.metadata);
        let tokens = keys.texts("tokens")?;
        let roles = [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")];
        let variable = |(role, key): (&str, &str)| {
            let text = String::from_utf8_lossy(tokens.get(keys.id(key)? as usize)?);
            Some((format!("{role}_token"), text))
        };
        Ok(Self { environment, variables: roles.into_iter().filter_map(variable).collect() })
    }

    /// `tools` is a list of their schemas, or null.
    pub fn render(&self, messages: &[Json], tools: Json) -> Result<String> {
        let for_tools = self.environment.get_template(TOOL_USE).ok().filter(|_| !tools.is_null());
        let mut context = self.variables.clone();
        context["messages"] = messages.into();
        (context["tools"], context["documents"]) = (tools, Json::Null);
        context["add_generation_prompt"] = json!(false);
        let template = for_tools.map_or_else(|| self.environment.get_template(DEFAULT), Ok);
        let text = template.and_then(|template| template.render(Serde(&context)));
        text.map_err(|cause| fault!("the model's chat template fails on it: {cause}"))
    }
}

/// The Jinja environment that transformers sets up.
fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the default ones"));
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    // In Python, none is not iterable, and a string or a mapping is a sequence too.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
    environment.add_filter("tojson", tojson);
    environment.add_function("strftime_now", strftime_now);
    environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
        Err(Error::new(ErrorKind::InvalidOperation, message))
    });
    environment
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
