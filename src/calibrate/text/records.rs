//! JSON Lines whose records hold a `text`, OpenAI's `messages` or ShareGPT's `conversations`.

use std::path::Path;

use serde_json::{Map, Value, json};

use crate::error::{Result, fault};
use crate::source::json::quote_non_finite;

const KEYS: [&str; 3] = ["messages", "conversations", "text"];

/// The roles that every chat template either renders or leaves out on purpose.
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

pub enum Record {
    /// A row of a dataset that has no text.
    Empty,
    Text(String),
    /// In the form that chat templates read. `tools` is a list of schemas, or null.
    Conversation {
        messages: Vec<Value>,
        tools: Value,
    },
}

/// Whether a file holds records: its first line is one, or its suffix says that it should be.
pub fn are_in(path: &Path, text: &str) -> bool {
    let suffixes = ["jsonl", "ndjson", "json"];
    let first = text.trim_start().lines().next().unwrap_or_default();
    path.extension().is_some_and(|it| suffixes.iter().any(|suffix| it.eq_ignore_ascii_case(suffix)))
        || object(first).is_ok_and(|record| KEYS.iter().any(|key| record.contains_key(*key)))
}

/// Python writes `NaN` for a missing number, and joining files leaves byte order marks inside.
fn object(line: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_slice(&quote_non_finite(line.trim_start_matches('\u{feff}').as_bytes()))
}

pub fn parse(line: &str) -> Result<Record> {
    let mut record = object(line).map_err(|cause| {
        let cause = cause.to_string().replace("line 1 column", "column");
        fault!("it is not a JSON object: {cause}")
            .hint("JSON Lines has one record on each line; `jq -c '.[]'` makes that of a list")
    })?;
    if !KEYS.iter().any(|key| record.contains_key(*key)) {
        let found: Vec<_> = record.keys().collect();
        return Err(fault!(
            "the record has no `text`, `messages` or `conversations`, only {found:?}"
        ));
    }
    // A dataset's export fills the columns that a record lacks with null or an empty list.
    record.retain(|_, value| !value.is_null() && *value != json!([]));
    let Some((key, value)) = KEYS.iter().find_map(|&key| Some((key, record.remove(key)?))) else {
        return Ok(Record::Empty);
    };
    let turns = match (key, value) {
        ("text", Value::String(text)) => return Ok(Record::Text(text)),
        ("text", _) => return Err(fault!("`text` is not a string")),
        (_, turns) => match unquoted(turns) {
            Value::Array(turns) if !turns.is_empty() => turns,
            _ => return Err(fault!("`{key}` is not a list of messages")),
        },
    };
    let mut messages = turns.into_iter().map(message).collect::<Result<Vec<_>>>()?;
    let system = record.get("system").and_then(Value::as_str).filter(|text| !text.is_empty());
    if let Some(system) = system.filter(|_| messages[0]["role"] != "system") {
        messages.insert(0, json!({ "role": "system", "content": system }));
    }
    let tools = record.remove("tools").map(unquoted);
    let tools = tools.filter(|tools| tools.as_array().is_some_and(|tools| !tools.is_empty()));
    Ok(Record::Conversation { messages, tools: tools.unwrap_or_default() })
}

fn message(turn: Value) -> Result<Value> {
    let Value::Object(mut turn) = turn else { return Err(fault!("a message is not an object")) };
    turn.retain(|_, value| !value.is_null());
    let mut take = |keys: [&str; 2]| keys.into_iter().find_map(|key| turn.shift_remove(key));
    let (speaker, mut content) = (take(["role", "from"]), take(["content", "value"]));
    let speaker = speaker.as_ref().and_then(Value::as_str);
    let speaker = speaker.ok_or_else(|| fault!("a message has no `role` or `from`"))?;
    let role = match speaker.to_lowercase().as_str() {
        "human" | "prompter" => "user",
        "gpt" | "chatgpt" | "bot" | "model" => "assistant",
        "observation" | "function_response" => "tool",
        "function_call" => {
            let call = json!({ "type": "function", "function": content.take().map(unquoted) });
            turn.insert("tool_calls".into(), json!([call]));
            "assistant"
        }
        other => ROLES.into_iter().find(|role| *role == other).unwrap_or(speaker),
    };
    let content = match content {
        Some(content) => joined(content),
        None if turn.contains_key("tool_calls") => "".into(),
        None => return Err(fault!("a message has no `content`, `value` or `tool_calls`")),
    };
    // OpenAI's API sends a call's arguments as a string, and templates expect an object.
    for call in turn.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(arguments) = call.pointer_mut("/function/arguments") {
            *arguments = unquoted(arguments.take());
        }
    }
    // transformers offers a message's reasoning to templates under two names.
    let names = ["reasoning_content", "thinking", "reasoning"];
    if let Some(reasoning) = names.iter().find_map(|name| turn.get(*name)).cloned() {
        turn.entry("thinking").or_insert(reasoning.clone());
        turn.insert("reasoning_content".into(), reasoning);
    }
    let first = [("role".to_owned(), role.into()), ("content".to_owned(), content)];
    Ok(first.into_iter().chain(turn).collect())
}

/// Many templates pass over a role that they do not know, which would leave nothing of the text.
pub fn check_rendered(messages: &[Value], text: &str) -> Result<()> {
    let is_lost = |message: &&Value| {
        !ROLES.iter().any(|role| message["role"] == *role)
            && message["content"].as_str().is_some_and(|content| !text.contains(content.trim()))
    };
    messages.iter().find(is_lost).map_or(Ok(()), |message| {
        Err(fault!("the model's chat template leaves out the role {}", message["role"])
            .hint(format!("use one of {}", ROLES.join(", "))))
    })
}

/// A conversation as plain text, for a model without a chat template.
pub fn transcript(messages: &[Value]) -> String {
    let turn = |message: &Value| {
        let [role, content] = ["role", "content"].map(|key| message[key].as_str().unwrap_or(""));
        let calls = message.get("tool_calls").map(Value::to_string).unwrap_or_default();
        format!("{role}: {content}{calls}\n\n")
    };
    messages.iter().map(turn).collect()
}

/// Parses JSON that was stored as a string.
fn unquoted(value: Value) -> Value {
    value.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or(value)
}

/// Makes one string of content that is a list of text parts, which most templates cannot read.
fn joined(content: Value) -> Value {
    let texts = |parts: &Vec<Value>| {
        Some(parts.iter().map(|part| part["text"].as_str()).collect::<Option<Vec<_>>>()?.join("\n"))
    };
    content.as_array().and_then(texts).map_or(content, Value::from)
}
