//! The graphs that valid recipes compile to.

use super::{START, compile_with, outline};
use crate::error::fault;
use crate::recipe::{Text, compile, compile_resolved};

const LOOPS: &str = r#"
version = 1
[vars]
folder = "models"
stem = "${folder}/small"
[stages.report]
kind = "stats"
input = "model"
for_each = { big = [0.5, 64] }
big = "${big}"
json = "$$${size}-${big}"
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
            "report[big=0.5, size=1] <- model[size=1] {'big':0.5,'json':'$1-0.5'}",
            "report[big=64, size=1] <- model[size=1] {'big':64,'json':'$1-64'}",
            "report[big=0.5, size=2] <- model[size=2] {'big':0.5,'json':'$2-0.5'}",
            "report[big=64, size=2] <- model[size=2] {'big':64,'json':'$2-64'}",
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

#[test]
fn loops_joined_by_a_reference_pair_up_on_the_names_they_share() {
    let text = format!(
        "{START}stages.a = {{ kind = 'stats', input = 'model', for_each = {{ n = [1, 2] }} }}
        stages.b = {{ kind = 'stats', input = 'model', for_each = {{ n = [2, 1], m = [7, 8] }} }}
        stages.c = {{ kind = 'stats', input = 'a', reference = 'b', big = '${{m}}' }}"
    );
    assert_eq!(
        outline(&compile_with(&text, &[]).unwrap())[7..],
        [
            "c[m=7, n=1] <- a[n=1] + b[m=7, n=1] {'big':7,'reference':'b'}",
            "c[m=8, n=1] <- a[n=1] + b[m=8, n=1] {'big':8,'reference':'b'}",
            "c[m=7, n=2] <- a[n=2] + b[m=7, n=2] {'big':7,'reference':'b'}",
            "c[m=8, n=2] <- a[n=2] + b[m=8, n=2] {'big':8,'reference':'b'}",
        ]
    );
}

#[test]
fn the_order_of_stages_and_keys_means_nothing() {
    let mut lines = [
        "version = 1",
        "stages.z = { kind = 'load', source = 'm' }",
        "stages.b.kind = 'stats'",
        "stages.b.input = 'z'",
        "stages.b.json = 'j'",
        "stages.b.html = 'h'",
        "stages.a = { kind = 'stats', input = 'z' }",
    ];
    let forwards = compile_with(&lines.join("\n"), &[]).unwrap();
    lines.reverse();
    let backwards = compile_with(&lines.join("\n"), &[]).unwrap();
    assert_eq!(outline(&forwards), outline(&backwards));
    assert_eq!(forwards.resolved().to_string(), backwards.resolved().to_string());
}

#[test]
fn a_recipe_means_the_same_however_an_editor_saves_it() {
    let text = LOOPS.replace("[vars]", "[vars]\nnote = \"\"\"\nnaïve\nlines\\r\\n\"\"\"");
    let windows = text.replace('\n', "\r\n");
    let marked = format!("\u{feff}{windows}");
    let utf16 = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    for bytes in [text.into_bytes(), windows.into_bytes(), marked.into_bytes(), utf16] {
        std::fs::write(&file, bytes).unwrap();
        let graph = compile(&Text::read(file.path()).unwrap(), &[]).unwrap();
        assert_eq!(graph.resolved()["vars"]["note"], "naïve\nlines\r\n");
        assert_eq!(outline(&graph), outline(&compile_with(LOOPS, &[]).unwrap()));
    }
    std::fs::write(&file, b"version = 1\n# na\xefve\n").unwrap();
    assert!(Text::read(file.path()).unwrap_err().message.starts_with("line 2 of"));
}

#[test]
fn the_version_1_sample_keeps_its_meaning() {
    let graph = compile_with(include_str!("../../../tests/samples/language-v1.toml"), &[]).unwrap();
    let lines = outline(&graph);
    assert_eq!(lines.len(), 5);
    assert_eq!(lines[0], "model <-  {'source':'models/small.gguf'}");
    assert_eq!(
        lines[1],
        "quantized[preset=Q4_K_M] <- model {'preset':'Q4_K_M','rules':[{'layers':'0-2',\
         'match':'*.ffn_down.*','optional':true,'type':'Q4_K'}]}"
    );
    assert_eq!(
        lines[4],
        "report[preset=q8_0] <- quantized[preset=q8_0] + model {'big':{'sigma':6.5},\
         'dump':'q8_0.safetensors','html':'q8_0.html','json':'$q8_0.json','match':['blk.*'],\
         'reference':'model'}"
    );
}
