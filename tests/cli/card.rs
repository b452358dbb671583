//! What a release takes from the source's model card, and its own card.

use crate::support::{Checkpoint, Project, Value, conversion};

const CARD: &str = "---
license: other
license_name: mine
language:
- en
- no
tags: [safetensors, story]
pipeline_tag: text-generation
base_model: some-one/big-model-7B-v0.2
datasets:
- https://example.com/set
---
# Text
";

fn carded(card: &str) -> Project {
    let project = Checkpoint::llama().project();
    project.write("hf/README.md", card).write("hf/LICENSE.txt", "Be kind.\n");
    project
}

#[test]
fn the_front_matter_becomes_keys_however_it_was_saved() {
    let keys = carded(CARD).converted().metadata;
    for (key, text) in [
        ("license", "other"),
        ("license.name", "mine"),
        ("base_model.0.name", "Big Model 7B v0.2"),
        ("base_model.0.organization", "Some One"),
        ("base_model.0.repo_url", "https://huggingface.co/some-one/big-model-7B-v0.2"),
        ("dataset.0.repo_url", "https://example.com/set"),
    ] {
        assert_eq!(keys[&format!("general.{key}")], text.into());
    }
    assert_eq!(keys["general.languages"], Value::Array(vec!["en".into(), "no".into()]));
    assert!(
        carded(&format!("\u{feff}{}", CARD.replace('\n', "\r\n"))).converted().metadata == keys
    );
    carded("---\nlicense: [\n---\n").run(&[]).succeeds().says(&["front matter of README.md"]);
}

#[test]
fn the_card_has_the_licence_the_files_and_the_commands() {
    let project = carded(CARD);
    let name = "<script>a</script> *b* [c](d) | #";
    project.pipe(&["quantize", "hf", "Q8_0", "--name", name, "--repository", "me/it"]).succeeds();
    assert_eq!(project.read("dist/LICENSE.txt"), b"Be kind.\n");
    let card = String::from_utf8(project.read("dist/README.md")).unwrap();
    let file = project.files("dist").into_iter().find(|it| it.ends_with(".gguf")).unwrap();
    let bytes = project.read(&format!("dist/{file}")).len() as f64;
    for part in [
        "---\nlicense: \"other\"\nlicense_name: \"mine\"\npipeline_tag: \"text-generation\"\n",
        "language: [\"en\",\"no\"]\ntags: [\"story\",\"gguf\"]\n---\n",
        r"# \<script\>a\</script\> \*b\* \[c\](d) \| \#, quantized",
        &format!("| Q8_0 | {:.2} kB |", bytes / 1000.0),
        &format!("llama-server --hf-repo me/it --hf-file {file}\n"),
        &format!("ollama run hf.co/me/it:{file}\n"),
    ] {
        assert!(card.contains(part), "{part} is not in:\n{card}");
    }
}

#[test]
fn reports_give_the_files_their_names_and_true_sizes_whatever_else_runs() {
    let project = carded(CARD);
    let stats = "[stages.report]\nkind = 'stats'\ninput = 'load'\nhtml = 'r.html'";
    project.recipe(conversion("hf") + "metadata = { 'general.name' = 'Mine' }\n" + stats);
    project.run(&[]).succeeds();
    project.run(&["--only", "report", "--out", "alone"]).succeeds();
    let page = String::from_utf8(project.read("dist/r.html")).unwrap();
    let size = project.read("dist/out.gguf").len() as f64 / 1000.0;
    assert!(page.contains("<h1>Mine</h1>") && page.contains(&format!("out.gguf ({size:.2} kB)")));
    assert!(project.read("alone/r.html") == page.as_bytes());
}
