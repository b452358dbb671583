//! What sound recipes come to.

use super::{START, compile_with, outline};
use crate::error::fault;
use crate::recipe::compile_resolved;

const LOOPS: &str = r#"
version = 1
[vars]
folder = "models"
stem = "${folder}/small"
[stages.release]
kind = "encode"
input = "model"
for_each = { format = ["gguf", "safetensors"] }
format = "${format}"
path = "$$${size}.${format}"
[stages.model]
kind = "load"
for_each = { size = [1, 2] }
source = "${stem}-${size}.gguf"
"#;

#[test]
fn loops_multiply_and_repeat_what_is_downstream() {
    assert_eq!(
        outline(&compile_with(LOOPS, &[]).unwrap()),
        [
            "model[size=1] <-  {'source':'models/small-1.gguf'}",
            "model[size=2] <-  {'source':'models/small-2.gguf'}",
            "release[format=gguf, size=1] <- model[size=1] {'format':'gguf','path':'$1.gguf'}",
            "release[format=safetensors, size=1] <- model[size=1] {'format':'safetensors','path':'$1.safetensors'}",
            "release[format=gguf, size=2] <- model[size=2] {'format':'gguf','path':'$2.gguf'}",
            "release[format=safetensors, size=2] <- model[size=2] {'format':'safetensors','path':'$2.safetensors'}",
        ]
    );
}

#[test]
fn a_set_value_is_literal_and_marks_the_keys_that_begin_with_it() {
    let graph = compile_with(LOOPS, &[("folder", "lost"), ("folder", "${stem}$$")]).unwrap();
    let model = &graph.instances()[0];
    assert_eq!(model.keys["source"], "${stem}$$/small-1.gguf");
    assert_eq!(Vec::from_iter(&model.from_command_line), ["/source"]);
    assert!(compile_with(LOOPS, &[]).unwrap().instances()[0].from_command_line.is_empty());
}

#[test]
fn the_resolved_recipe_compiles_to_the_same_graph() {
    let graph = compile_with(LOOPS, &[("folder", "a$$b${c}")]).unwrap();
    let again = compile_resolved(&graph.resolved()).unwrap();
    assert_eq!(outline(&again), outline(&graph));
    assert_eq!(again.resolved().to_string(), graph.resolved().to_string());
}

#[test]
fn a_late_fault_points_at_its_key_or_else_at_the_header() {
    let graph = compile_with(LOOPS, &[]).unwrap();
    let blamed = |fault| {
        let span = graph.locate(&graph.instances()[0], fault).span.unwrap();
        &LOOPS[span.offset()..][..span.len()]
    };
    assert_eq!(blamed(fault!("").at("/source")), r#""${stem}-${size}.gguf""#);
    assert_eq!(blamed(fault!("").at("/absent/0")), "[stages.model]");
    assert_eq!(blamed(fault!("")), "[stages.model]");
}

#[test]
fn a_set_value_takes_the_type_of_the_default() {
    let text = format!(
        "{START}vars = {{ text = 'a', whole = 1, real = 0.5, flag = false }}
        stages.out = {{ kind = 'encode', input = 'model', format = 'gguf', path = 'a' }}"
    );
    let set = [("text", "007"), ("whole", "-3"), ("real", "2"), ("flag", "true")];
    assert_eq!(
        compile_with(&text, &set).unwrap().resolved()["vars"].to_string(),
        r#"{"flag":true,"real":2.0,"text":"007","whole":-3}"#
    );
}
