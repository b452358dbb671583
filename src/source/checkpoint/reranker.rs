//! Qwen3's rerankers, which are language models that answer "yes" or "no".

use crate::arch::Architecture;
use crate::arch::config::Config;
use crate::arch::role::{EMBEDDING, HEAD_NAMES};
use crate::error::{Result, fault};
use crate::format::gguf::{Array, Value};
use crate::model::{Model, Origin, Part, Tensor};
use crate::nn::{CLASSIFIER, Edit, Pooling};
use crate::source::Folder;
use crate::tensor::{Pieces, Shape};

const LABELS: [&str; 2] = ["yes", "no"];

/// The prompt that the model was trained on. llama.cpp's server fills in the two fields.
const PROMPT: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on \
    the Query and the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n\
    <|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that answer the \
    query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";

/// The weights do not tell: only its name, its card's title, or sentence-transformers' module does.
pub(super) fn detect(
    folder: &mut Folder,
    config: &Config,
    architecture: &Architecture,
) -> Result<bool> {
    if !["qwen3", "qwen3vl"].contains(&architecture.name) {
        return Ok(false);
    }
    let is_named = |text: &str| {
        ["qwen3-reranker", "qwen3-vl-reranker"]
            .iter()
            .any(|name| text.to_lowercase().contains(name))
    };
    let (card, modules) =
        (folder.text_if_present("README.md")?, folder.text_if_present("modules.json")?);
    Ok(config.text("_name_or_path").is_some_and(is_named)
        || card.lines().find(|line| line.starts_with("# ")).is_some_and(is_named)
        || modules.contains("LogitScore"))
}

/// Puts the head's rows for the two answers in its place.
pub(super) fn add_classifier(model: &mut Model) -> Result<()> {
    let head = model.origins.get(HEAD_NAMES[0]).or(model.origins.get(EMBEDDING));
    let head = head.expect("the embedding was converted").loaded.clone();
    let (width, mut rows) = (head.shape().width(), Vec::new());
    for label in LABELS {
        let id = model.tokens().iter().position(|token| token == label.as_bytes());
        let id =
            id.ok_or_else(|| fault!("it is a reranker, and its tokenizer has no token `{label}`"))?;
        rows.push((0, (id * width..(id + 1) * width).into()));
    }
    let parts = vec![Part { name: String::new(), node: head }];
    let rows = Origin::new(Shape::new(vec![2, width])?, parts, Pieces::new(rows, 1), Edit::None);
    model.tensors.retain(|tensor| tensor.name != HEAD_NAMES[0]);
    model.tensors.push(Tensor::new(CLASSIFIER, rows.loaded));
    let name = model.architecture_name().unwrap_or_default().to_owned();
    let mut templates =
        match model.metadata.get("tokenizer.chat_templates").and_then(Value::as_array) {
            Some(Array::String(names)) => names.clone(),
            _ => Vec::new(),
        };
    templates.retain(|name| name != b"rerank");
    templates.push(b"rerank".into());
    model.metadata.extend([
        (format!("{name}.pooling_type"), Value::U32(Pooling::RANK as u32)),
        (format!("{name}.classifier.output_labels"), Array::strings(LABELS).into()),
        ("tokenizer.chat_template.rerank".into(), PROMPT.into()),
        ("tokenizer.chat_templates".into(), Array::String(templates).into()),
    ]);
    Ok(())
}
