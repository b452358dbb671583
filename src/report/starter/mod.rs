//! `pipe init` and `pipe quantize`: the best recipe that pipe knows for a model. It runs as it is.

mod method;
mod outputs;
mod subject;
mod toml;

use std::collections::BTreeMap;

use self::toml::{comment, list, quoted, stage};
use indexmap::IndexSet;
use method::Method;
use subject::Subject;

use super::file_stem;
use crate::allocate::{Aim, Preset};
use crate::arch;
use crate::error::{Fault, Result, fault};
use crate::export;
use crate::model::{Model, Tensor};
use crate::quant::{Encoding, GgmlType, Loader};

/// What the user asks for.
#[derive(Clone, Debug, Default)]
pub(crate) struct Wishes {
    pub source: String,
    /// Presets and sizes.
    pub sizes: Vec<String>,
    pub texts: Vec<String>,
    pub imatrix: Option<String>,
    pub is_fast: bool,
    pub tunes: bool,
    pub name: Option<String>,
    pub repository: Option<String>,
}

pub(crate) struct Draft {
    pub text: String,
    /// What keeps the model from being written. The recipe then only measures the loss.
    pub obstacles: Vec<Fault>,
}

/// `place` turns a path from the working directory into one from the recipe's folder.
pub(crate) fn draft(wishes: &Wishes, place: &dyn Fn(&str) -> String) -> Result<Draft> {
    let sizes = Sizes::of(&wishes.sizes)?;
    let subject = Subject::open(&wishes.source, place)?;
    let (model, name) = (&subject.model, wishes.name.as_ref().unwrap_or(&subject.name));
    let (stem, kind) = (file_stem(name), model.architecture_name().map(|it| format!(", {it}")));
    let adapter = subject.adapter.as_ref().map(|it| format!("adapter = {}\n", quoted(it)));
    let loading = format!("source = \"${{model}}\"\n{}", adapter.unwrap_or_default());
    let naming = model.architecture_name().map(|_| format!("name = {}\n", quoted(name)));
    let loading = loading + &naming.unwrap_or_default();
    let mut sections = vec![
        comment(&format!(
            "Quantizes {stem} ({}{}).\n`pipe plan` shows what this recipe writes, and `pipe run` \
             writes it.",
            subject.format,
            kind.unwrap_or_default()
        )) + "version = 1\n",
        format!("[vars]\nmodel = {}\n", quoted(&subject.source)),
        stage("", ["model", "load", ""], &loading),
    ];
    let method = Method::of(model, wishes, &stem, place)?;
    let obstacles = if let Some(net) = &model.graph {
        if !wishes.sizes.is_empty() {
            return Err(fault!("presets and sizes are for GGUF, and this is an MNN model")
                .hint("leave them out, for files of 4 and 8 bits"));
        }
        let keys = "for_each = { bits = [4, 8] }\ntype = { bits = \"${bits}\", block = 64 }\n";
        let (stem, refusal) = (format!("{stem}-${{bits}}bit"), export::mnn::check_standalone(net));
        let (release, obstacles) =
            (outputs::plain(QUANTIZED, "mnn", &stem), Vec::from_iter(refusal.err()));
        sections.push(stage("", ["quantized", "quantize", "model"], keys));
        sections.push(outputs::unless_refused(release, QUANTIZED, &obstacles, &stem));
        obstacles
    } else {
        let (mut obstacles, mut plot) = (Vec::new(), false);
        let sizes = if wishes.sizes.is_empty() { Sizes::usual(model) } else { sizes };
        if !(sizes.mixed.is_empty() && sizes.folders.is_empty()) {
            sections.extend(method.stages.clone());
            plot = method.has_divergence;
        }
        if !sizes.mixed.is_empty() {
            let (quantize, variable) = mixed(model, &sizes.mixed, &method);
            let (release, refusals) =
                outputs::encode(model, QUANTIZED, &format!("{stem}-${{{variable}}}"));
            sections.extend([quantize, release]);
            sections.extend(method.evaluation("checked", QUANTIZED[1]));
            obstacles = refusals;
        }
        if !sizes.plain.is_empty() {
            let keys = format!(
                "for_each = {{ preset = {} }}\npreset = \"${{preset}}\"\n",
                list(&sizes.plain)
            );
            let (release, refusals) = outputs::encode(model, PLAIN, &format!("{stem}-${{preset}}"));
            sections.extend([stage("", [PLAIN[1], "quantize", "model"], &keys), release]);
            obstacles = refusals;
        }
        for (&loader, presets) in &sizes.folders {
            sections.extend(outputs::folders(model, loader, presets, &method, &stem)?);
        }
        if obstacles.is_empty() {
            if model.has_towers()
                && !(sizes.mixed.is_empty() && sizes.plain.is_empty())
                && arch::of(&model.metadata).is_some_and(|it| it.projector.is_some())
            {
                sections.extend(outputs::towers(&loading, &stem));
            }
            sections.push(outputs::card(&subject, wishes, plot));
        }
        obstacles
    };
    Ok(Draft { text: sections.join("\n"), obstacles })
}

/// The names of an `encode` stage and of its input.
type Branch = [&'static str; 2];
const QUANTIZED: Branch = ["release", "quantized"];
const PLAIN: Branch = ["plain-release", "plain"];

#[derive(Default)]
struct Sizes {
    mixed: Vec<String>,
    /// Floats, and the types of models that were trained in them. Any transform would harm those.
    plain: Vec<String>,
    folders: BTreeMap<Loader, IndexSet<&'static str>>,
}

impl Sizes {
    fn of(given: &[String]) -> Result<Self> {
        let (mut mixed, mut plain) = (IndexSet::new(), IndexSet::new());
        let mut folders = BTreeMap::<_, IndexSet<_>>::new();
        for size in given {
            match Aim::parse(size)? {
                Aim::Preset(Preset { name, scheme: Some(scheme), .. }) => {
                    folders.entry(scheme.loader).or_default().insert(*name)
                }
                Aim::Preset(preset) if !preset.gains_by_transforms() => {
                    plain.insert(preset.name.into())
                }
                Aim::Preset(preset) => mixed.insert(preset.name.into()),
                Aim::Bytes(_) => mixed.insert(size.replace(' ', "")),
            };
        }
        Ok(Self { mixed: mixed.into_iter().collect(), plain: plain.into_iter().collect(), folders })
    }

    /// Every block type needs rows that are a multiple of 32 wide.
    fn usual(model: &Model) -> Self {
        match mostly(model, |tensor| tensor.shape().width() % 32 == 0) {
            true => Self { mixed: vec!["Q4_K_M".into()], ..Self::default() },
            false => Self { plain: vec!["F16".into()], ..Self::default() },
        }
    }
}

/// Whether most values of the matrices are in tensors of a kind.
fn mostly(model: &Model, is_wanted: impl Fn(&Tensor) -> bool) -> bool {
    let matrices = || model.tensors.iter().filter(|tensor| tensor.shape().extents().len() > 1);
    let values = |tensor: &Tensor| tensor.shape().elements();
    2 * matrices().filter(|it| is_wanted(it)).map(values).sum::<usize>()
        > matrices().map(values).sum()
}

/// The `quantize` stage, and the name of its loop variable.
fn mixed(model: &Model, sizes: &[String], method: &Method) -> (String, &'static str) {
    let are_presets = sizes.iter().all(|it| Preset::from_name(it).is_some());
    let (about, variable, key) = match method.last == "model" && are_presets {
        true => ("llama.cpp's mixes.", "preset", "preset = \"${preset}\""),
        false => (
            "Each tensor gets the type that loses least. A preset's name stands for its bytes.",
            "size",
            "target = { size = \"${size}\" }",
        ),
    };
    let floats = [GgmlType::F32, GgmlType::F16, GgmlType::BF16].map(Encoding::Ggml);
    let warning = match mostly(model, |tensor| !floats.contains(&tensor.node.encoding())) {
        true => {
            "\nThe source is already quantized, so the losses add up: start from floats if you can."
        }
        false => "",
    };
    let tuning = if method.tunes { "tune = true\n" } else { "" };
    let keys = format!("for_each = {{ {variable} = {} }}\n{key}\n{tuning}", list(sizes));
    (stage(&format!("{about}{warning}"), ["quantized", "quantize", method.last], &keys), variable)
}
