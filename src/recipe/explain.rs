//! Rewords the schema validator's errors in a recipe's terms.

use jsonschema::ValidationError;
use jsonschema::error::ValidationErrorKind as Broken;
use serde_json::Value;

use super::describe::{
    choices, describe, forms, has_choices, has_type, items, join, keys, show, ticked,
};
use super::document::{child, key_of};
use super::schema::KINDS_POINTER;
use crate::error::{Fault, fault, nearest};
use crate::stage::KINDS;

/// This is more faults than are ever shown.
const MOST: usize = 200;

const FIRST_STAGE: &str = r#"begin with `[stages.model]`, `kind = "load"` and a `source`"#;

pub(super) fn explain(schema: &Value, errors: &[ValidationError<'_>]) -> Vec<Fault> {
    let mut faults = Vec::new();
    for error in errors {
        if faults.len() < MOST {
            faults.extend(Site::of(schema, error).explain(error.kind()));
        }
    }
    faults
}

/// A value of the recipe, and the part of the schema that it breaks.
struct Site<'a> {
    root: &'a Value,
    schema: &'a Value,
    schema_path: &'a str,
    value: &'a Value,
    pointer: &'a str,
}

impl<'a> Site<'a> {
    fn of(root: &'a Value, error: &'a ValidationError<'_>) -> Self {
        let schema_path = error.schema_path().as_str();
        let parent = schema_path.rsplit_once('/').map_or("", |(parent, _)| parent);
        let schema = root.pointer(parent).unwrap_or(&Value::Null);
        let (value, pointer) = (&**error.instance(), error.instance_path().as_str());
        Self { root, schema, schema_path, value, pointer }
    }

    fn explain(&self, broken: &Broken) -> Vec<Fault> {
        match broken {
            Broken::AdditionalProperties { unexpected } => {
                let known: Vec<_> = keys(&self.schema["properties"]).collect();
                unexpected.iter().take(MOST).map(|key| self.unknown_key(key, &known)).collect()
            }
            Broken::Required { property } => {
                self.missing_key(property.as_str().unwrap_or_default()).into_iter().collect()
            }
            // A kind that is absent or unknown has its own error.
            Broken::AnyOf { context } if self.schema_path == KINDS_POINTER => (KINDS.iter())
                .position(|kind| self.value["kind"] == kind.name)
                .map_or_else(Vec::new, |kind| explain(self.root, &context[kind])),
            Broken::AnyOf { context } | Broken::OneOfNotValid { context } => self.no_form(context),
            Broken::OneOfMultipleValid { .. } if self.value.is_object() => vec![self.one_of_keys()],
            Broken::MinProperties { .. } if self.pointer == "/stages" => {
                vec![fault!("the recipe has no stages").hint(FIRST_STAGE).at(self.pointer)]
            }
            _ => vec![self.wrong_value()],
        }
    }

    /// The value's name in a message.
    fn subject(&self) -> String {
        let unescape = |part: &str| part.replace("~1", "/").replace("~0", "~");
        let parts: Vec<_> = self.pointer.split('/').skip(1).map(unescape).collect();
        match &parts[..] {
            [] => "the recipe".into(),
            [table, name] if table == "stages" => format!("stage `{name}`"),
            [table, name] if table == "vars" => format!("variable `{name}`"),
            [.., list, index] if index.parse::<usize>().is_ok() => format!("an item of `{list}`"),
            [.., key] => format!("`{key}`"),
        }
    }

    fn unknown_key(&self, key: &str, known: &[&str]) -> Fault {
        fault!("unknown key `{key}` in {}", self.subject())
            .hint(format!("the keys are {}", join(known.iter().map(ticked), "and")))
            .suggest(key, known.iter().copied())
            .at(key_of(&child(self.pointer, key)))
    }

    /// Returns nothing when the key is there but misspelt: that is one mistake, not two.
    fn missing_key(&self, key: &str) -> Option<Fault> {
        let known = &self.schema["properties"];
        let misspelt = self.schema["additionalProperties"] == false
            && keys(self.value)
                .filter(|given| known.get(given).is_none())
                .any(|given| nearest(given, keys(known)) == Some(key));
        let hint = match known[key]["description"].as_str() {
            _ if key == "version" => format!("begin it with `version = {}`", super::VERSION),
            _ if key == "stages" => FIRST_STAGE.into(),
            Some(about) if !has_choices(&known[key]) => {
                format!("add `{key}`. {}", about.replace('\n', " "))
            }
            _ => format!("add `{key}`, which is {}", describe(&known[key])),
        };
        (!misspelt).then(|| fault!("{} has no `{key}`", self.subject()).hint(hint).at(self.pointer))
    }

    /// Explains a value that fits no alternative of the schema by the one that it comes closest to.
    fn no_form(&self, context: &[Vec<ValidationError<'static>>]) -> Vec<Fault> {
        let branches: Vec<_> = self.branches().zip(context).collect();
        if self.value.is_object() && self.schema["type"] == "object" {
            return vec![self.one_of_keys()];
        }
        let shape = match self.value {
            Value::Object(_) => "object",
            Value::Array(_) => "array",
            _ => return vec![self.wrong_value()],
        };
        let alike = |branch| forms(branch).into_iter().filter(|form| has_type(form, shape));
        let known: Vec<_> = alike(self.schema).flat_map(|form| keys(&form["properties"])).collect();
        let shared = |branch| {
            let count = |form: &Value| {
                keys(self.value).filter(|key| form["properties"].get(key).is_some()).count()
            };
            alike(branch).map(count).max()
        };
        // A key that every form requires says which form is meant.
        let is_tag = |key: &&str| {
            alike(self.schema).all(|form| items(&form["required"]).any(|required| required == *key))
        };
        let tags: Vec<_> =
            keys(self.value).filter(is_tag).map(|key| format!("{}/{key}", self.pointer)).collect();
        let mistagged = |errors: &[ValidationError<'_>]| {
            errors.iter().any(|error| tags.iter().any(|tag| tag == error.instance_path().as_str()))
        };
        let closest = (branches.iter())
            .filter_map(|&(branch, errors)| Some((shared(branch)?, errors)))
            .min_by_key(|(shared, errors)| {
                (mistagged(errors), std::cmp::Reverse(*shared), errors.len())
            });
        match closest {
            Some((0, _)) if shape == "object" && alike(self.schema).count() > 1 => {
                let unknown = keys(self.value).take(MOST).map(|key| self.unknown_key(key, &known));
                let unknown: Vec<_> = unknown.collect();
                if unknown.is_empty() { vec![self.wrong_value()] } else { unknown }
            }
            Some((_, errors)) => explain(self.root, errors),
            None => vec![self.wrong_value()],
        }
    }

    fn branches(&self) -> impl Iterator<Item = &'a Value> {
        items(self.root.pointer(self.schema_path).unwrap_or(&Value::Null))
    }

    fn one_of_keys(&self) -> Fault {
        let required = self.branches().flat_map(|branch| items(&branch["required"]));
        let names = join(required.filter_map(Value::as_str).map(ticked), "or");
        fault!("{} needs exactly one of {names}", self.subject())
            .hint("give one of these keys and leave out the others")
            .at(self.pointer)
    }

    fn wrong_value(&self) -> Fault {
        let forms = forms(self.schema);
        let named = forms.iter().flat_map(|form| choices(form).chain(items(&form["examples"])));
        let message = match self.value {
            Value::String(_) if self.pointer.ends_with("/kind") => {
                format!("unknown kind of stage {}", show(self.value))
            }
            _ => format!("{} cannot be {}", self.subject(), show(self.value)),
        };
        let fault = Fault::new(message).hint(format!("use {}", describe(self.schema)));
        match self.value.as_str() {
            Some(text) => fault.suggest(text, named.filter_map(Value::as_str)),
            None => fault,
        }
        .at(self.pointer)
    }
}
