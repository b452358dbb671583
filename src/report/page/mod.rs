//! The frame of every HTML report. A report is one file that loads nothing else.

pub(crate) mod plot;

use minijinja::{Environment, Value, context};

pub(crate) fn render(title: &str, template: &str, values: Value) -> String {
    // The `.html` name turns minijinja's escaping on.
    let fill = |template, values| {
        Environment::new()
            .render_named_str("page.html", template, values)
            .expect("the template is sound")
    };
    let style = Value::from_safe_string(include_str!("style.css").into());
    let body = Value::from_safe_string(fill(template, values));
    // A checkout with Windows line endings must give the same bytes.
    fill(include_str!("frame.html"), context! { title, style, body }).replace("\r\n", "\n")
}
