//! The JSON schema of a recipe, made from the stages' types. Editors and `check` use the same one.

use std::sync::LazyLock;

use jsonschema::Validator;
use schemars::generate::SchemaSettings;
use schemars::transform::transform_subschemas;
use schemars::{Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::{VERSION, describe, explain};
use crate::error::Fault;
use crate::stage::{KINDS, Kind};

/// Where the schema lists the kinds, in the order of [`KINDS`].
pub(super) const KINDS_POINTER: &str = "/properties/stages/additionalProperties/anyOf";

static SCHEMA: LazyLock<Value> = LazyLock::new(generate);

static VALIDATOR: LazyLock<Validator> =
    LazyLock::new(|| jsonschema::validator_for(&SCHEMA).expect("the generated schema is valid"));

pub(crate) fn schema() -> Value {
    SCHEMA.clone()
}

pub(super) fn validate(recipe: &Value) -> Vec<Fault> {
    explain::explain(&SCHEMA, &VALIDATOR.iter_errors(recipe).collect::<Vec<_>>())
}

fn generate() -> Value {
    // Inlined, so that every error leads straight to the part of the schema that describes it.
    let settings = SchemaSettings::draft2020_12().with(|them| them.inline_subschemas = true);
    let mut generator = settings.into_generator();
    let kinds: Vec<_> = KINDS.iter().map(|kind| of_kind(kind, &mut generator)).collect();
    json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "pipe recipe",
        "description": "A graph of stages that turns a model into quantized files.",
        "type": "object",
        "properties": {
            "version": { "description": "The version of the recipe language.", "const": VERSION },
            "vars": {
                "description": "Values for `${name}`, which `--set name=value` overrides.",
                "type": "object",
                "additionalProperties": scalar(),
            },
            "stages": {
                "description": "The stages by name. Their order means nothing.",
                "type": "object",
                "minProperties": 1,
                "additionalProperties": {
                    "type": "object",
                    "properties": {
                        "kind": {
                            "description": "What the stage does.",
                            "enum": KINDS.iter().map(|kind| kind.name).collect::<Vec<_>>(),
                        },
                    },
                    "required": ["kind"],
                    "anyOf": kinds,
                },
            },
        },
        "required": ["version", "stages"],
        "additionalProperties": false,
        "$defs": {
            "variable": { "type": "string", "pattern": r"^\$\{[^}]+\}$" },
            "template": { "type": "string", "pattern": r"\$\{[^}]+\}" },
        },
    })
}

fn scalar() -> Value {
    json!({ "type": ["string", "number", "boolean"] })
}

fn of_kind(kind: &Kind, generator: &mut SchemaGenerator) -> Value {
    let mut schema = (kind.schema)(generator);
    drop_null(&mut schema);
    admit_variables(&mut schema);
    let mut schema = schema.to_value();

    let mut properties = Map::new();
    let mut required = vec![json!("kind")];
    properties.insert("kind".into(), json!({ "const": kind.name }));
    if kind.takes_input {
        let input = json!({ "description": "The stage that feeds this one.", "type": "string" });
        properties.insert("input".into(), input);
        required.push(json!("input"));
    }
    let for_each = json!({
        "description": "Repeats this stage, and all that it feeds, once for each value, or for each table of values.",
        "type": ["object", "array"],
        "additionalProperties": { "type": "array", "items": scalar(), "minItems": 1 },
        "items": { "type": "object", "minProperties": 1 },
        "minItems": 1,
    });
    properties.insert("for_each".into(), for_each);
    properties.extend(schema["properties"].as_object().cloned().unwrap_or_default());
    required.extend(schema["required"].as_array().cloned().unwrap_or_default());
    schema["title"] = kind.name.into();
    schema["properties"] = properties.into();
    schema["required"] = required.into();
    schema
}

/// TOML has no null: an optional key is left out.
fn drop_null(schema: &mut Schema) {
    transform_subschemas(&mut drop_null, schema);
    let Some(schema) = schema.as_object_mut() else { return };
    schema.retain(|keyword, value| keyword != "default" || !value.is_null());
    if let Some(Value::Array(values)) = schema.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
    if let Some(Value::Array(types)) = schema.get_mut("type") {
        types.retain(|name| name != "null");
        if let [only] = &types[..] {
            schema["type"] = only.clone();
        }
    }
    if let Some(Value::Array(branches)) = schema.get_mut("anyOf") {
        branches.retain(|branch| branch["type"] != "null");
        if let [Value::Object(only)] = &branches[..] {
            let only = only.clone();
            schema.shift_remove("anyOf");
            for (keyword, value) in only {
                schema.entry(keyword).or_insert(value);
            }
        }
    }
}

/// Lets `${name}` stand wherever a table or a list holds a value.
fn admit_variables(schema: &mut Schema) {
    transform_subschemas(&mut admit_variables, schema);
    for (keyword, value) in schema.as_object_mut().into_iter().flatten() {
        match (keyword.as_str(), value) {
            ("properties", Value::Object(keys)) => keys.values_mut().for_each(or_variable),
            ("items" | "additionalProperties", value) => or_variable(value),
            _ => {}
        }
    }
}

fn or_variable(schema: &mut Value) {
    let forms = describe::forms(schema);
    let takes = |name| forms.iter().any(|form| describe::has_type(form, name));
    let free_text = forms.iter().any(|form| {
        let limits = ["enum", "const", "pattern", "maxLength"];
        describe::has_type(form, "string") && limits.iter().all(|limit| form.get(limit).is_none())
    });
    let definition = match () {
        () if free_text => return,
        () if takes("string") => "#/$defs/template",
        () if ["integer", "number", "boolean", "array", "object"].into_iter().any(takes) => {
            "#/$defs/variable"
        }
        () => return,
    };
    let Value::Object(mut inner) = schema.take() else { unreachable!("it has a type") };
    let mut outer: Map<_, _> = (["description", "default"].iter())
        .filter_map(|&keyword| inner.shift_remove_entry(keyword))
        .collect();
    outer.insert("anyOf".into(), json!([inner, { "$ref": definition }]));
    *schema = outer.into();
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_committed_schema_is_current() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/schema/recipe.schema.json");
        let generated = format!("{:#}\n", super::schema());
        if std::env::var_os("UPDATE_SCHEMA").is_some() {
            std::fs::write(path, &generated).unwrap();
        }
        let committed = std::fs::read_to_string(path).unwrap();
        assert!(
            committed.lines().eq(generated.lines()),
            "the schema has changed: run `UPDATE_SCHEMA=1 cargo test --lib schema`"
        );
    }
}
