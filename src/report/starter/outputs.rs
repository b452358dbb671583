//! The stages that write.

use indexmap::IndexSet;

use super::method::Method;
use super::subject::Subject;
use super::toml::{comment, list, quoted, stage};
use super::{Branch, Wishes};
use crate::allocate::Limits;
use crate::error::{Fault, Result};
use crate::export;
use crate::format::gguf;
use crate::model::{self, Model};
use crate::quant::Loader;

/// Hugging Face takes no file above 50 GB.
const SPLIT: &str = "split = \"48GB\"\n";

pub(super) fn plain([name, input]: Branch, format: &str, stem: &str) -> String {
    let keys = format!("format = \"{format}\"\npath = \"{stem}.{format}\"\n");
    stage("", [name, "encode", input], &keys)
}

/// The `encode` stage, and why it would be refused.
pub(super) fn encode(model: &Model, branch: Branch, stem: &str) -> (String, Vec<Fault>) {
    let too_long = model.tensors.iter().find(|it| it.name.len() > gguf::LONGEST_NAME);
    let too_long = too_long.map(|it| format!("GGUF cannot hold a name as long as {}", it.name));
    let rotation = model::rotation::restate_for_gguf(model, &mut model.metadata.clone());
    if let Some(reason) = too_long.or(rotation.err().map(|fault| fault.message)) {
        let runtime = if model.is_rotated_online() { "runtime = \"hadamard\"\n" } else { "" };
        // Each checkpoint has a folder to itself, since a config.json may go with it.
        let stem = if model.config.is_some() { format!("{stem}/model") } else { stem.into() };
        let text = comment(&format!("{reason}.")) + &plain(branch, "safetensors", &stem) + runtime;
        let obstacles = Vec::from_iter(export::config::corrected(model).err());
        return (unless_refused(text, branch, &obstacles, &stem), obstacles);
    }
    let mut text = plain(branch, "gguf", stem) + SPLIT;
    if let Err(fault) = export::gguf::check_model_keys(model, &model.metadata) {
        text += &comment(&format!(
            "Only the tensors are written, as {fault}.\nFor a model that runs, load the folder that \
             holds its config.json."
        ));
        text += "bare = true\n";
    }
    let keys =
        Vec::from_iter(model.unsettled.iter().map(|(key, _)| format!("\"{key}\" = \"...\"")));
    if !keys.is_empty() {
        text += &format!("metadata = {{ {} }}\n", keys.join(", "));
    }
    if model.is_rotated_online() {
        text += &comment(
            "The source is rotated, and prints nonsense where the rotation is not applied.",
        );
        text += "runtime = \"hadamard\"\n";
    }
    let unsettled = model.unsettled.iter().map(|(_, fault)| fault.clone());
    let mut obstacles = Vec::from_iter(unsettled.chain(model.refusals()));
    obstacles.extend(export::gguf::check_chat(model).err());
    (unless_refused(text, branch, &obstacles, stem), obstacles)
}

/// The `encode` stage. If it would be refused, it is commented out and a report takes its place.
pub(super) fn unless_refused(
    text: String,
    [_, input]: Branch,
    obstacles: &[Fault],
    stem: &str,
) -> String {
    if obstacles.is_empty() {
        return text;
    }
    let explained = |fault: &Fault| match &fault.hint {
        Some(hint) => format!("- {fault}:\n  {hint}\n"),
        None => format!("- {fault}\n"),
    };
    let reasons: String = obstacles.iter().map(explained).collect();
    let report = stage(
        "",
        [&format!("{input}-report"), "stats", input],
        &format!("html = \"{stem}.html\"\n"),
    );
    comment(&format!(
        "No model can be written yet:\n{reasons}Settle that and uncomment the stage. Until then the \
         recipe only measures the loss.\n\n{text}"
    )) + "\n"
        + &report
}

/// The stages that make a folder for each preset. Fails if the loader could not load them.
pub(super) fn folders(
    model: &Model,
    loader: Loader,
    presets: &IndexSet<&str>,
    method: &Method,
    stem: &str,
) -> Result<Vec<String>> {
    Limits::of(model, loader).map_err(|fault| fault.about(presets[0]))?;
    let (name, about) =
        if loader == Loader::Mlx { ("mlx", "For mlx-lm.") } else { ("vllm", "For vLLM.") };
    let presets = list(&Vec::from_iter(presets));
    let choosing = format!("for_each = {{ preset = {presets} }}\npreset = \"${{preset}}\"\n");
    let writing = format!("format = \"{}\"\npath = \"{stem}-${{preset}}\"\n", loader.format());
    let stages = [
        stage(about, [name, "quantize", method.last], &choosing),
        stage("", [&format!("{name}-release"), "encode", name], &writing),
    ];
    Ok(stages.into_iter().chain(method.evaluation(&format!("{name}-checked"), name)).collect())
}

/// `loading` has the keys that load the text model.
pub(super) fn towers(loading: &str, stem: &str) -> [String; 3] {
    let (about, keys) = ("The vision and audio towers.", format!("{loading}part = \"mmproj\"\n"));
    [
        stage(about, ["towers", "load", ""], &keys),
        stage("", ["half", "quantize", "towers"], "type = \"F16\"\n"),
        plain(["mmproj", "half"], "gguf", &format!("mmproj-{stem}-F16")),
    ]
}

pub(super) fn card(subject: &Subject, wishes: &Wishes, has_plot: bool) -> String {
    let keys = [
        ("plot", has_plot.then_some("divergence.svg")),
        ("base_model", subject.repository.as_deref()),
        ("repository", wishes.repository.as_deref()),
    ];
    let line = |(key, value): (_, Option<&str>)| Some(format!("{key} = {}\n", quoted(value?)));
    stage("", ["card", "card", "model"], &keys.into_iter().filter_map(line).collect::<String>())
}
