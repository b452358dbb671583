//! `card`: what a folder of models needs to be published.

use super::{Binder, Coverage, Edge, Stage};
use crate::error::{Fault, Result, fault};
use crate::flow::Output;
use crate::model::Model;
use crate::report::card;
use crate::source::Address;

/// Writes a model card that describes all the recipe's files, and copies the source's licence.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Card {
    /// The card, relative to `--out`.
    #[serde(default = "usual_path")]
    path: String,
    /// An SVG file for the plot of size against divergence, relative to `--out`.
    plot: Option<String>,
    /// The repository that the release is for, as `owner/name`. The card's commands then download from it.
    repository: Option<String>,
    /// The repository of the original model, as `owner/name`.
    base_model: Option<String>,
    /// Markdown of your own, which goes under the title.
    notes: Option<String>,
}

fn usual_path() -> String {
    card::NAME.into()
}

impl Stage for Card {
    fn check(&self, input: Edge, faults: &mut Vec<Fault>) -> Edge {
        for (key, name) in [("/repository", &self.repository), ("/base_model", &self.base_model)] {
            if let Some(name) = name.as_ref().filter(|it| !Address::is_repository(it)) {
                faults
                    .push(fault!("`{name}` is not a repository").hint("write owner/name").at(key));
            }
        }
        input
    }

    fn bind(&self, input: &Model, binder: &mut Binder<'_>) -> Result<Model> {
        let catalogue = binder.catalogue.clone();
        let usual = || format!("{}-GGUF", crate::report::file_stem(input.name()));
        catalogue.contents().repository = Some(self.repository.clone().unwrap_or_else(usual));
        let up =
            "../".repeat(self.path.split('/').filter(|it| !matches!(*it, "" | ".")).count() - 1);
        let card = card::Card {
            catalogue: catalogue.clone(),
            model: input.clone(),
            repository: self.repository.clone(),
            base_model: self.base_model.clone(),
            plot: self.plot.as_ref().map(|path| up + path),
            notes: self.notes.clone(),
        };
        let mut write = |path: &str, text: Box<dyn Fn() -> String + Send + Sync>| {
            let bytes = move || Ok(text().into());
            binder.outputs.push(Output::report(Some(path.into()), Vec::new(), bytes));
        };
        write(&self.path, Box::new(move || card.render()));
        if let Some(path) = &self.plot {
            write(path, Box::new(move || card::picture(&catalogue)));
        }
        for (name, text) in input.papers.licences.clone() {
            write(&name, Box::new(move || text.clone()));
        }
        Ok(input.clone())
    }

    fn writes(&self) -> Vec<(&'static str, &str)> {
        let plot = self.plot.as_deref().map(|path| ("/plot", path));
        [("/path", &*self.path)].into_iter().chain(plot).collect()
    }

    fn changes_weights(&self) -> bool {
        false
    }

    fn coverage(&self) -> Coverage {
        Coverage::Release
    }
}
