//! The model card of a release, for the Hugging Face Hub.

mod front_matter;

use minijinja::value::Serde;
use minijinja::{Environment, context};

use super::catalogue::{Catalogue, ModelFile};
use super::scores::plot;
use super::{markdown, size};
use crate::measure::scores::Evaluation;
use crate::model::{Model, rotation};
use crate::quant::Loader;
use crate::transform::basis::TRANSFORMS;

pub(crate) const NAME: &str = "README.md";

pub(crate) struct Card {
    pub catalogue: Catalogue,
    /// It stands in where the release has no GGUF of a text model.
    pub model: Model,
    pub repository: Option<String>,
    pub base_model: Option<String>,
    /// The plot's path from the card's folder.
    pub plot: Option<String>,
    /// The publisher's own Markdown.
    pub notes: Option<String>,
}

/// A file, and its evaluation if it has one.
type Row = (ModelFile, Option<Evaluation>);

fn is_projector(file: &ModelFile) -> bool {
    file.text("general.architecture") == Some("clip")
}

/// Smallest first, and projectors last.
fn rows(catalogue: &Catalogue) -> Vec<Row> {
    let contents = catalogue.contents();
    let row = |file: &ModelFile| {
        let scores = contents.evaluations.iter().find(|it| it.0 == file.weights);
        (file.clone(), scores.map(|it| it.1.get().value.clone()))
    };
    let mut rows: Vec<_> = contents.files.values().map(row).collect();
    rows.sort_by_key(|(file, _)| (is_projector(file), file.bytes));
    rows
}

/// Size against divergence, as an image that needs no style sheet.
pub(crate) fn picture(catalogue: &Catalogue) -> String {
    let rows = rows(catalogue);
    let dot = |(number, (file, scores)): (usize, &Row)| {
        Some(plot::Dot { number, bytes: file.bytes, kld: scores.as_ref()?.all.kld })
    };
    plot::standalone(&Vec::from_iter((1..).zip(&rows).filter_map(dot)))
}

impl Card {
    pub fn render(&self) -> String {
        let rows = rows(&self.catalogue);
        let files = || rows.iter().map(|row| &row.0);
        let models = || files().filter(|it| !it.metadata.is_empty() && !is_projector(it));
        // The commands show Q4_K_M, or else the smallest.
        let shown = models().find(|it| it.label.as_deref() == Some("Q4_K_M")).or(models().next());
        let metadata = shown.map_or(&self.model.metadata, |it| &it.metadata);
        let name = shown.and_then(|it| it.text("general.name")).unwrap_or(self.model.name());
        let evaluation = rows.iter().find_map(|row| row.1.as_ref());
        let texts = Vec::from_iter(evaluation.iter().flat_map(|it| &it.texts).map(|it| &*it.name));
        let any_key = |is_wanted: fn(&str) -> bool| {
            models().any(|it| it.metadata.keys().any(|key| is_wanted(key)))
        };
        let is_pooled =
            self.model.tower().is_some_and(|it| it.is_ok_and(|it| it.pooling.is_some()));
        let of_folders = files().filter_map(|it| Some(it.loader?.format()));
        let formats = Vec::from_iter(shown.map(|_| "gguf").into_iter().chain(of_folders));
        let values = context! {
            front_matter => front_matter::of(&self.model, metadata, self.base_model.as_deref(), &formats, None),
            folders => Vec::from_iter(files().filter_map(folder)),
            name,
            base_model => self.base_model.as_deref(),
            notes => self.notes.as_deref().map(str::trim),
            rows => Vec::from_iter(rows.iter().map(|it| row(it, &texts))),
            texts => Serde(&texts),
            tokens => evaluation.map(|it| it.all.tokens),
            context => evaluation.map(|it| it.context),
            plot => self.plot.as_deref().map(|it| it.replace('<', "%3C").replace('>', "%3E")),
            is_mixed => models().any(|it| it.is_mixed),
            is_transformed => any_key(|key| key == TRANSFORMS),
            is_rotated => any_key(rotation::is_key),
            is_pooled,
            repository => self.repository.as_deref(),
            file => shown.map(|it| &*it.path),
            is_whole => shown.is_some_and(|it| it.parts == 1),
            projector => files().find(|it| is_projector(it)).map(|it| &*it.path),
            version => env!("CARGO_PKG_VERSION"),
        };
        render(include_str!("card.md"), values)
    }
}

/// The card inside a folder, which is a repository of its own on the Hub.
pub(crate) fn of_folder(model: &Model, file: &ModelFile) -> String {
    let (format, is_mlx) = (file.loader.map(Loader::format), file.loader == Some(Loader::Mlx));
    let library = Some(if is_mlx { "mlx" } else { "transformers" });
    let base_model = model.papers.repository.as_deref();
    let values = context! {
        front_matter => front_matter::of(model, &model.metadata, base_model, format.as_slice(), library),
        name => model.name(),
        base_model,
        format,
        label => file.label.as_deref(),
        bits => format!("{:.2}", file.bits_per_weight),
        is_transformed => model.metadata.contains_key(TRANSFORMS),
        is_rotated => model.is_rotated_online(),
        lacks_towers => is_mlx && model.has_towers(),
        command => file.loader.map(command),
        version => env!("CARGO_PKG_VERSION"),
    };
    render(include_str!("folder.md"), values)
}

/// What runs a folder, whose path follows it.
fn command(loader: Loader) -> &'static str {
    if loader == Loader::Mlx { "mlx_lm.chat --model" } else { "vllm serve" }
}

fn folder(file: &ModelFile) -> Option<minijinja::Value> {
    Some(context! { command => command(file.loader?), path => &*file.path })
}

fn render(template: &str, values: minijinja::Value) -> String {
    let mut environment = Environment::new();
    environment.add_filter("text", |text: &str| markdown(text));
    environment.add_filter("word", |word: &str| super::shell_word(word));
    // A checkout with Windows line endings must give the same bytes.
    let template = template.replace("\r\n", "\n");
    environment.render_str(&template, values).expect("the template is sound") + "\n"
}

fn row((file, scores): &Row, texts: &[&str]) -> minijinja::Value {
    let of_text = |name: &&str| {
        let text = scores.iter().flat_map(|it| &it.texts).find(|it| it.name == *name);
        text.map_or(String::new(), |it| format!("{:.4}", it.scores.kld))
    };
    let all = scores.as_ref().map(|it| it.all);
    context! {
        path => &*file.path,
        parts => file.parts,
        label => file.label.as_deref(),
        size => size(file.bytes),
        bits => format!("{:.2}", file.bits_per_weight),
        kld => all.map(|it| format!("{:.4} ± {:.4}", it.kld, it.kld_stderr)),
        agreement => all.map(|it| format!("{:.1}%", 100.0 * it.top1_agreement)),
        by_text => Vec::from_iter(texts.iter().map(of_text)),
    }
}
