//! The list of architectures, and which of them a model has.

use std::collections::BTreeSet;

use super::*;
use crate::format::gguf::Value;

/// Of those that share a GGUF name, the first builds the tower for a GGUF.
const ALL: &[Architecture] = &[
    llama::LLAMA,
    llama4::LLAMA4,
    mistral::MISTRAL,
    mixtral::MIXTRAL,
    mistral3::MINISTRAL3,
    mistral3::MISTRAL_SMALL,
    qwen2::QWEN2,
    qwen2_moe::QWEN2_MOE,
    qwen_vl::QWEN2_VL,
    qwen_vl::QWEN2_5_VL,
    qwen3::QWEN3,
    qwen3_moe::QWEN3_MOE,
    qwen_vl::QWEN3_VL,
    qwen_vl::QWEN3_VL_MOE,
    qwen3_next::QWEN3_NEXT,
    qwen35::QWEN35,
    qwen35::QWEN35_MOE,
    qwen4_exp::QWEN4_EXP,
    gemma2::GEMMA2,
    gemma3::GEMMA3,
    gemma4::GEMMA4,
    gpt2::GPT2,
    gpt_oss::GPT_OSS,
    deepseek_v3::DEEPSEEK_V3,
    deepseek_v4::DEEPSEEK_V4,
    glm4::GLM4,
    glm4_moe::GLM4_MOE,
    glm_dsa::GLM_DSA,
    glm5_next::GLM5_NEXT,
    nemotron_h::NEMOTRON_H,
    nemotron_h::NEMOTRON_H_MOE,
    lfm2::LFM2,
    lfm2::LFM2_MOE,
    granite::GRANITE,
    granite_hybrid::GRANITE_MOE,
    granite_hybrid::HYBRID,
    granite_hybrid::DENSE_WITHOUT_MAMBA,
    granite_hybrid::MOE_WITHOUT_MAMBA,
    minimax_m2::MINIMAX_M2,
    muse_glimmer::MUSE_GLIMMER,
    phi3::PHI3,
    olmo2::OLMO2,
    olmo2::OLMO3,
    olmoe::OLMOE,
    smollm3::SMOLLM3,
    cohere::COMMAND_R,
    cohere::COHERE2,
    seed_oss::SEED_OSS,
    bert::BERT,
    bert::XLM_ROBERTA,
];

/// The architecture that `general.architecture` names.
pub(crate) fn of(metadata: &Metadata) -> Option<&'static Architecture> {
    let name = metadata.get("general.architecture").and_then(Value::as_str)?;
    ALL.iter().find(|architecture| architecture.name == name)
}

/// Their GGUF names, for a hint.
pub(crate) fn names() -> String {
    Vec::from_iter(BTreeSet::from_iter(ALL.iter().map(|it| it.name))).join(", ")
}

/// Finds a checkpoint's architecture, and fills its defaults into the config.
pub(crate) fn recognise(config: &mut Config) -> Result<&'static Architecture> {
    let (class, model_type) = (config.class(), config.text("model_type"));
    let name = class.or(model_type);
    let name =
        name.ok_or_else(|| fault!("config.json has neither `architectures` nor `model_type`"))?;
    let has_class = |it: &&Architecture| class.is_none_or(|class| it.classes.contains(&class));
    let has_type = |it: &&Architecture| model_type.is_some_and(|name| it.has_type(name));
    let all = || ALL.iter().filter(|it| (it.applies)(config));
    // transformers goes by `model_type`. An unknown class may have another head, so it is refused.
    let found = all().filter(has_class).find(has_type).or_else(|| {
        let by_class = all().find(has_class).filter(|_| class.is_some())?;
        Some(all().find(has_type).unwrap_or(by_class))
    });
    let architecture = found.ok_or_else(|| unknown(name))?;
    config.fill_in(architecture.aliases, architecture.defaults);
    (architecture.prepare)(config).map(|()| architecture)
}

fn unknown(name: &str) -> crate::error::Fault {
    // Most classes end alike, so only what comes before that says which is near.
    let family = |name: &str| {
        let letters = name.split("For").next().unwrap_or(name).chars().take(64);
        letters.filter(char::is_ascii_alphanumeric).collect::<String>().to_lowercase()
    };
    let likeness = |it: &&Architecture| strsim::jaro_winkler(&family(name), &family(it.classes[0]));
    let nearest = ALL.iter().rev().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let nearest = nearest.expect("the list is not empty").classes[0];
    fault!("pipe cannot convert the architecture `{name}`; the nearest that it knows is `{nearest}`").hint(
        "make a GGUF with llama.cpp's `convert_hf_to_gguf.py FOLDER --outtype bf16`, and load that. \
         Presets work on any GGUF, and `imatrix-weight` takes what llama-imatrix measures",
    )
}

#[cfg(test)]
pub(crate) fn model_types() -> Vec<&'static str> {
    ALL.iter().map(|architecture| architecture.model_type).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = "| `model_type` | Class | GGUF | Other parts |\n|---|---|---|---|\n";

    #[test]
    fn the_manual_lists_every_architecture() {
        let row = |it: &Architecture| {
            let parts = [it.projector.map(|_| "`mmproj`"), it.draft.map(|_| "`mtp`")];
            let parts = Vec::from_iter(parts.into_iter().flatten()).join(", ");
            let model_type = it.model_type.trim_end_matches("_text");
            format!("| `{model_type}` | `{}` | `{}` | {parts} |\n", it.classes[0], it.name)
        };
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/models.md");
        let page = std::fs::read_to_string(path).unwrap();
        let (before, rest) = page.split_once(HEADER).unwrap();
        let after = rest.split_once("\n\n").unwrap().1;
        let fresh = format!("{before}{HEADER}{}\n{after}", String::from_iter(ALL.iter().map(row)));
        if std::env::var_os("UPDATE_SCHEMA").is_some() {
            return std::fs::write(path, fresh).unwrap();
        }
        assert!(page == fresh, "run `UPDATE_SCHEMA=1 cargo test --lib` to rewrite the table");
    }

    #[test]
    fn an_unknown_class_is_told_its_nearest() {
        for (name, nearest) in
            [("Gemma5ForCausalLM", "`Gemma"), ("MiniMaxM3ForCausalLM", "`MiniMaxM2")]
        {
            assert!(unknown(name).message.contains(&format!("knows is {nearest}")), "{name}");
        }
    }
}
