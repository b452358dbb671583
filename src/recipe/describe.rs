//! Reads parts of the schema, and says in words what they admit.

use serde_json::Value;

/// The alternatives that a schema offers, without those that admit a variable.
pub(super) fn forms(schema: &Value) -> Vec<&Value> {
    match schema.get("anyOf").or_else(|| schema.get("oneOf")) {
        Some(Value::Array(branches)) if schema["type"] != "object" => {
            branches.iter().flat_map(forms).collect()
        }
        _ if schema.get("$ref").is_some() => Vec::new(),
        _ => vec![schema],
    }
}

pub(super) fn has_type(form: &Value, name: &str) -> bool {
    let implied = form.get("pattern").is_some() || choices(form).any(Value::is_string);
    form["type"] == name
        || items(&form["type"]).any(|listed| listed == name)
        || (name == "string" && implied)
}

pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub(super) fn choices(form: &Value) -> impl Iterator<Item = &Value> {
    items(&form["enum"]).chain(form.get("const"))
}

pub(super) fn has_choices(schema: &Value) -> bool {
    forms(schema).into_iter().any(|form| choices(form).next().is_some())
}

pub(super) fn keys(table: &Value) -> impl Iterator<Item = &str> {
    table.as_object().into_iter().flat_map(|table| table.keys().map(String::as_str))
}

pub(super) fn ticked(name: impl std::fmt::Display) -> String {
    format!("`{name}`")
}

/// `a, b or c`.
pub(super) fn join(words: impl Iterator<Item = String>, conjunction: &str) -> String {
    let words: Vec<_> = words.collect::<indexmap::IndexSet<_>>().into_iter().collect();
    match &words[..] {
        [most @ .., last] if !most.is_empty() => {
            format!("{} {conjunction} {last}", most.join(", "))
        }
        _ => words.concat(),
    }
}

pub(super) fn show(value: &Value) -> String {
    match value {
        Value::Array(items) if items.is_empty() => "an empty list".into(),
        Value::Array(_) => "this list".into(),
        Value::Object(keys) if keys.is_empty() => "an empty table".into(),
        Value::Object(_) => "this table".into(),
        Value::String(text) if text.len() > 80 => "this text".into(),
        _ => value.to_string(),
    }
}

/// What a schema admits, in words.
pub(super) fn describe(schema: &Value) -> String {
    let (forms, listed) = (forms(schema), has_choices(schema));
    // Beside a list of names, a pattern only admits their other spellings.
    let forms = forms.into_iter().filter(|form| !listed || form.get("pattern").is_none());
    join(forms.flat_map(describe_form), "or")
}

fn describe_form(form: &Value) -> Vec<String> {
    if choices(form).next().is_some() {
        return choices(form).map(Value::to_string).collect();
    }
    let examples = join(items(&form["examples"]).map(Value::to_string), "or");
    let text = match form["pattern"].as_str() {
        _ if !examples.is_empty() => format!("text such as {examples}"),
        Some(pattern) => format!("text that matches `{pattern}`"),
        None => "text in quotes".into(),
    };
    let list = match (form["minItems"].as_u64(), form["uniqueItems"] == true) {
        (_, true) => "a list without repeats".into(),
        (Some(least @ 1..), _) => format!("a list of {least} or more items"),
        _ => "a list".into(),
    };
    let required: Vec<_> = items(&form["required"]).filter_map(Value::as_str).collect();
    let table = match &required[..] {
        [] => "a table".into(),
        keys => format!("`{{ {} = … }}`", keys.join(" = …, ")),
    };
    let words = [
        ("string", text),
        ("integer", format!("an integer{}", describe_range(form))),
        ("number", format!("a number{}", describe_range(form))),
        ("boolean", "true".into()),
        ("boolean", "false".into()),
        ("array", list),
        ("object", table),
    ];
    words.into_iter().filter(|(name, _)| has_type(form, name)).map(|(_, words)| words).collect()
}

fn describe_range(form: &Value) -> String {
    let bounds = [
        ("minimum", "from"),
        ("exclusiveMinimum", "above"),
        ("maximum", "up to"),
        ("exclusiveMaximum", "below"),
    ];
    let bound = |&(keyword, words)| Some(format!(" {words} {}", form.get(keyword)?.as_f64()?));
    bounds.iter().filter_map(bound).collect()
}
