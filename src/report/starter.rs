//! `pipe init`: a commented recipe that suits a model, and runs as it is.

use std::path::Path;

use super::printable;
use crate::arch;
use crate::error::{Fault, Result};
use crate::export;
use crate::format::gguf;
use crate::format::mnn::Net;
use crate::model::{self, Model};
use crate::quant::{Encoding, GgmlType};
use crate::source::{self, Address};

/// Hugging Face takes no file above 50 GB.
const PART_BYTES: usize = 48_000_000_000;

pub(crate) fn recipe(source: &str) -> Result<String> {
    let opened = source::open_source(source, Path::new(source))?;
    let model = &opened.model;
    let (pinned, name) = match (Address::parse(source)?, opened.commit) {
        (Some(address), Some(revision)) => {
            let name = name_of(&format!("{}/{}", address.repository, address.path));
            (Address { revision, ..address }.to_string(), name)
        }
        _ => (source.to_owned(), name_of(source)),
    };
    let kind = model.architecture_name().map_or(String::new(), |name| format!(", {name}"));
    let mut sections = vec![
        comment(&format!(
            "Quantizes {name} ({}{kind}).\nSave this as recipe.toml in the folder where it was \
             made. `pipe plan recipe.toml` shows what it\nwill write, and `pipe run recipe.toml` \
             writes it into dist/.",
            opened.format
        )) + "version = 1\n",
        format!("[vars]\nmodel = {}\n", quoted(&pinned)),
        "[stages.model]\nkind = \"load\"\nsource = \"${model}\"\n".to_owned(),
    ];
    if let Some(net) = &model.graph {
        sections.push(for_mnn(net, &name));
        return Ok(sections.join("\n"));
    }
    sections.extend(better_quality(model));
    let (quantize, variable) = quantize(model);
    sections.extend([quantize, encode(model, &name, variable)]);
    Ok(sections.join("\n"))
}

/// What to call the outputs: the source's last name, without its suffixes.
fn name_of(source: &str) -> String {
    let path = std::path::absolute(source).unwrap_or_default();
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = [".gguf", ".safetensors", ".mnn"]
        .iter()
        .fold(&*name, |name, end| name.trim_end_matches(end));
    let is_detail = |word: &&str| {
        *word == "of"
            || word.len() == 5 && word.starts_with('0')
            || GgmlType::from_name(word).is_some()
    };
    let mut words: Vec<_> = name.split('-').collect();
    while words.pop_if(|word| is_detail(word)).is_some() {}
    let name = words
        .join("-")
        .replace(|letter: char| !letter.is_alphanumeric() && !"-_.".contains(letter), "_");
    match name.trim_matches('.') {
        "" => "model".into(),
        name => name.into(),
    }
}

/// A TOML string in which no variable is replaced.
fn quoted(text: &str) -> String {
    toml::Value::from(text.replace('$', "$$")).to_string()
}

fn comment(text: &str) -> String {
    printable(text).lines().map(|line| format!("# {line}").trim_end().to_owned() + "\n").collect()
}

fn for_mnn(net: &Net, name: &str) -> String {
    let quantize = "[stages.quantized]\nkind = \"quantize\"\ninput = \"model\"\n\
                    for_each = { bits = [4, 8] }\ntype = { bits = \"${bits}\", block = 64 }\n";
    let stem = format!("{name}-${{bits}}bit");
    let obstacles = Vec::from_iter(export::mnn::check_standalone(net).err());
    format!("{quantize}\n{}", unless_refused(release("mnn", &stem), &obstacles, &stem))
}

fn release(format: &str, stem: &str) -> String {
    format!(
        "[stages.release]\nkind = \"encode\"\ninput = \"quantized\"\nformat = \"{format}\"\n\
         path = \"{stem}.{format}\"\n"
    )
}

/// The `encode` stage. If it would be refused, it is commented out and a report takes its place.
fn unless_refused(stage: String, obstacles: &[Fault], stem: &str) -> String {
    if obstacles.is_empty() {
        return stage;
    }
    let explained = |fault: &Fault| match &fault.hint {
        Some(hint) => format!("- {fault}:\n  {hint}\n"),
        None => format!("- {fault}\n"),
    };
    let reasons: String = obstacles.iter().map(explained).collect();
    comment(&format!(
        "No model can be written yet:\n{reasons}Settle that and uncomment the stage. Until then the \
         recipe only measures the loss.\n\n{stage}"
    )) + &format!(
        "\n[stages.report]\nkind = \"stats\"\ninput = \"quantized\"\nhtml = \"{stem}.html\"\n"
    )
}

/// The stages that need a text or an imatrix, switched off.
fn better_quality(model: &Model) -> Option<String> {
    model.architecture_name().filter(|_| !model.is_rotated_online())?;
    let (needed, last, stages) = match arch::of(&model.metadata) {
        Some(_) => (
            "a text to calibrate on",
            "equalized",
            "[stages.calibrated]\nkind = \"calibrate\"\ninput = \"model\"\ntext = \"calibration.txt\"\n\
             covariance = true\n\n[stages.equalized]\nkind = \"equalize\"\ninput = \"calibrated\"",
        ),
        None => (
            "an importance matrix from llama-imatrix",
            "weighted",
            "[stages.weighted]\nkind = \"imatrix-weight\"\ninput = \"model\"\nfile = \"imatrix.gguf\"",
        ),
    };
    Some(comment(&format!(
        "With {needed}, the same sizes lose less. To use one, uncomment\n\
         what follows and give `quantized` the input \"{last}\".\n\n{stages}"
    )))
}

/// The stage, and the name of its loop variable.
fn quantize(model: &Model) -> (String, &'static str) {
    let values = |wanted: &dyn Fn(&model::Tensor) -> bool| -> usize {
        let matrices = model.tensors.iter().filter(|tensor| tensor.shape().extents().len() > 1);
        matrices.filter(|tensor| wanted(tensor)).map(|tensor| tensor.shape().elements()).sum()
    };
    let mostly = |wanted: &dyn Fn(&model::Tensor) -> bool| 2 * values(wanted) > values(&|_| true);
    let rows_take = |block| mostly(&|tensor| tensor.shape().width() % block == 0);
    let has_keys = model.architecture_name().is_some();
    let (why, ladder) = match (rows_take(256), rows_take(32), has_keys) {
        (true, _, true) => {
            ("llama.cpp's usual mixes, smallest first.", r#""Q4_K_M", "Q5_K_M", "Q8_0""#)
        }
        (true, _, false) => (
            "With no model keys there is no mix, so all matrices get one type.",
            r#""Q4_K", "Q8_0""#,
        ),
        (_, true, _) => (
            "Most rows are not a multiple of 256 wide, which the K types need.",
            r#""IQ4_NL", "Q5_0", "Q8_0""#,
        ),
        _ => ("Most rows are not a multiple of 32 wide, which every block type needs.", r#""F16""#),
    };
    let mut text = comment(&format!("{why}\nThe source is read once for all of them."));
    let floats = [GgmlType::F32, GgmlType::F16, GgmlType::BF16].map(Encoding::Ggml);
    if mostly(&|tensor| !floats.contains(&tensor.node.encoding())) {
        text += &comment(
            "The source is already quantized, so the losses add up: start from floats if you can.",
        );
    }
    let key = if has_keys { "preset" } else { "type" };
    text += &format!(
        "[stages.quantized]\nkind = \"quantize\"\ninput = \"model\"\n\
         for_each = {{ {key} = [{ladder}] }}\n{key} = \"${{{key}}}\"\n"
    );
    (text, key)
}

fn encode(model: &Model, name: &str, variable: &str) -> String {
    let stem = format!("{name}-${{{variable}}}");
    let too_long = model
        .tensors
        .iter()
        .find(|it| it.name.len() > gguf::LONGEST_NAME)
        .map(|it| format!("GGUF cannot hold a name as long as {}", it.name));
    let rotation = model::rotation::restate_for_gguf(model, &mut model.metadata.clone());
    if let Some(reason) = too_long.or(rotation.err().map(|fault| fault.message)) {
        let runtime = if model.is_rotated_online() { "runtime = \"hadamard\"\n" } else { "" };
        // Each checkpoint has a folder to itself, since a config.json may go with it.
        let stem = if model.config.is_some() { format!("{stem}/model") } else { stem };
        let stage = comment(&format!("{reason}.")) + &release("safetensors", &stem) + runtime;
        return unless_refused(
            stage,
            &Vec::from_iter(export::config::corrected(model).err()),
            &stem,
        );
    }
    let mut text = release("gguf", &stem);
    if let Err(fault) = export::gguf::check_model_keys(model, &model.metadata) {
        text += &comment(&format!(
            "Only the tensors are written, as {fault}.\nFor a model that runs, load the folder that \
             holds its config.json."
        ));
        text += "bare = true\n";
    }
    let mut keys: Vec<_> =
        model.unsettled.iter().map(|(key, _)| format!("\"{key}\" = \"...\"")).collect();
    if !model.metadata.contains_key("general.name") {
        keys.push(format!("\"general.name\" = \"{name}\""));
    }
    if !keys.is_empty() {
        text += &format!("metadata = {{ {} }}\n", keys.join(", "));
    }
    // Q8_0, the largest type in a starter recipe, takes 17 bytes for 16 values.
    let values: usize = model.tensors.iter().map(|tensor| tensor.shape().elements()).sum();
    if values / 16 * 17 > PART_BYTES {
        text += &format!("split = \"{}GB\"\n", PART_BYTES / 1_000_000_000);
    }
    if model.is_rotated_online() {
        text += &comment(
            "The source is rotated, and prints nonsense where the rotation is not applied.",
        );
        text += "runtime = \"hadamard\"\n";
    }
    let unsettled = model.unsettled.iter().map(|(_, fault)| fault.clone());
    unless_refused(text, &Vec::from_iter(unsettled.chain(model.refusals())), &stem)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outputs_are_named_after_the_model_and_not_its_file() {
        for (source, name) in [
            ("owner/Qwen2.5-7B/", "Qwen2.5-7B"),
            ("big-70B-BF16-00002-of-00003.gguf", "big-70B"),
            ("bf16.gguf", "model"),
            ("a \"$b\".safetensors", "a___b_"),
        ] {
            assert_eq!(name_of(source), name);
        }
    }
}
