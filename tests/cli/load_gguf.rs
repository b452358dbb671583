//! GGUF files as sources.

use crate::support::{Gguf, Llama, Project, Tensor, Value, conversion, imatrix_for, kind};

const PARTS: [&str; 3] =
    ["m-00001-of-00003.gguf", "m-00002-of-00003.gguf", "m-00003-of-00003.gguf"];

/// The first part has the keys and no tensors.
fn parts(model: &Gguf) -> [Gguf; 3] {
    let (front, back) = model.tensors.split_at(5);
    let mut parts =
        [&[], front, back].map(|tensors| Gguf { tensors: tensors.into(), ..Gguf::default() });
    parts[0].metadata = model.metadata.clone();
    for (number, part) in (0..).zip(&mut parts) {
        part.set("split.no", Value::U16(number)).set("split.count", Value::U16(3));
        part.set("split.tensors.count", Value::I32(model.tensors.len() as i32));
    }
    parts
}

fn split_project(parts: &[Gguf]) -> Project {
    let project = Project::new();
    for (name, part) in PARTS.iter().zip(parts) {
        project.write(name, part.to_bytes());
    }
    project.recipe(conversion(PARTS[0]));
    project
}

fn project_with(file: impl AsRef<[u8]>) -> Project {
    let project = Project::new();
    project.write("model.gguf", file).recipe(conversion("model.gguf"));
    project
}

#[test]
fn any_part_opens_the_whole_model_without_split_keys() {
    let model = Llama::TINY.build();
    let project = split_project(&parts(&model));
    let outputs = PARTS.map(|name| {
        assert_eq!(project.recipe(conversion(name)).converted(), model);
        project.read("dist/out.gguf")
    });
    assert!(outputs.iter().all(|output| *output == outputs[0]));
}

#[test]
fn an_absent_part_is_named() {
    split_project(&parts(&Llama::TINY.build())).remove(PARTS[1]).is_refused(&["lacks", PARTS[1]]);
}

#[test]
fn parts_of_different_splits_are_refused() {
    let whole = parts(&Llama::TINY.build());
    let [first, second, third] = whole.clone();
    split_project(&[first, third, second]).is_refused(&[PARTS[1], "is not part 2 of 3"]);

    let mut repeated = whole.clone();
    repeated[2].tensors[0] = whole[1].tensors[0].clone();
    split_project(&repeated).is_refused(&[PARTS[2], "token_embd.weight", "an earlier part"]);

    let mut short = whole.clone();
    short[2].tensors.pop();
    split_project(&short).is_refused(&["counts 21 tensors", "hold 20"]);

    project_with(whole[0].to_bytes()).is_refused(&["one of 3 parts", "NAME-00001-of-00003.gguf"]);
}

#[test]
fn an_alignment_of_64_is_kept_and_one_of_0_is_refused() {
    let tensors = ["a", "b"].map(|name| Tensor::new(name, &[3, 7], kind::F32, &[0.5; 21]));
    let mut model = Gguf { tensors: tensors.into(), ..Gguf::default() };
    model.set("general.architecture", "test").set("general.alignment", Value::U32(64));
    // One of these headers pads differently to 32 and to 64.
    for name in ["", &"n".repeat(32)] {
        model.set("general.name", name);
        assert_eq!(project_with(model.to_bytes()).converted(), model);
    }
    model.set("general.alignment", Value::U32(0));
    project_with(model.to_bytes()).is_refused(&["model.gguf", "alignment"]);
}

#[test]
fn what_an_interrupted_writer_leaves_is_refused() {
    let mut file = Llama::TINY.build().to_bytes();
    project_with(&file[..file.len() - 100]).is_refused(&["model.gguf", "output.weight"]);
    project_with([]).is_refused(&["model.gguf is empty"]);
    file[..4096].fill(0);
    project_with(file).is_refused(&["model.gguf", "zeros"]);
}

#[test]
fn the_format_is_known_from_the_content() {
    let model = Llama::TINY.build();
    let project = Project::new();
    project.write("m.safetensors", model.to_bytes()).recipe(conversion("m.safetensors"));
    assert_eq!(project.converted(), model);

    project.write("model.bin", b"PK\x03\x04 a pickle").recipe(conversion("model.bin"));
    project.is_refused(&["model.bin is in none of the model formats"]);
    project_with(imatrix_for(&model).to_bytes()).is_refused(&["an importance matrix, not a model"]);
}

#[test]
fn a_folder_of_gguf_files_suggests_them() {
    let project = Project::new();
    project.write("models/a.gguf", "GGUF").recipe(conversion("models"));
    project.is_refused(&["has no config.json", "a.gguf"]);
}
