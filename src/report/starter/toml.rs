//! The pieces of a recipe's text.

use crate::report::printable;

/// A TOML string in which no variable is replaced.
pub(super) fn quoted(text: &str) -> String {
    toml::Value::from(text.replace('$', "$$")).to_string()
}

pub(super) fn list<T: AsRef<str>>(items: &[T]) -> String {
    format!("[{}]", Vec::from_iter(items.iter().map(|it| quoted(it.as_ref()))).join(", "))
}

pub(super) fn comment(text: &str) -> String {
    printable(text).lines().map(|line| format!("# {line}").trim_end().to_owned() + "\n").collect()
}

/// A stage's table, under a comment. `keys` is whole lines.
pub(super) fn stage(about: &str, [name, kind, input]: [&str; 3], keys: &str) -> String {
    let input = if input.is_empty() { String::new() } else { format!("input = \"{input}\"\n") };
    format!("{}[stages.{name}]\nkind = \"{kind}\"\n{input}{keys}", comment(about))
}
