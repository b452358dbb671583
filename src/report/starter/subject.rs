//! Finds the model that a user names.

use std::path::Path;

use crate::error::Result;
use crate::model::Model;
use crate::quant::GgmlType;
use crate::report::file_stem;
use crate::source::{self, Address};

pub(super) struct Subject {
    pub model: Model,
    pub format: &'static str,
    /// The keys of `load`: paths from the recipe's folder, or addresses at their commits.
    pub source: String,
    pub adapter: Option<String>,
    pub name: String,
    /// The repository of what the user named.
    pub repository: Option<String>,
}

impl Subject {
    pub fn open(given: &str, place: &dyn Fn(&str) -> String) -> Result<Self> {
        let named = Address::from_url(given).map_or_else(|| given.to_owned(), |it| it.to_string());
        let address = Address::parse(&named)?;
        let opened = source::base_of_adapter(&named).and_then(|base| {
            let adapter = base.is_some().then_some(&*named);
            Ok((source::open_source(base.as_deref().unwrap_or(&named), adapter)?, base))
        });
        let is_bare_id = Address::is_repository(given) && !Path::new(given).exists();
        let (opened, base) = opened.map_err(|fault| match is_bare_id {
            true => fault.hint(format!("for a model on the Hub, write hf:{given}")),
            false => fault,
        })?;
        let pinned = |text: &str, commit: Option<&String>| match (Address::parse(text), commit) {
            (Ok(Some(address)), Some(commit)) => {
                Address { revision: commit.clone(), ..address }.to_string()
            }
            _ => place(text),
        };
        let of_adapter = opened.files.last().and_then(|it| it.commit.as_ref());
        Ok(Self {
            source: pinned(base.as_ref().unwrap_or(&named), opened.commit.as_ref()),
            adapter: base.is_some().then(|| pinned(&named, of_adapter)),
            name: name_of(
                &address.as_ref().map_or(named, |it| format!("{}/{}", it.repository, it.path)),
            ),
            repository: address.map(|it| it.repository),
            model: opened.model,
            format: opened.format,
        })
    }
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
    file_stem(&words.join("-"))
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
