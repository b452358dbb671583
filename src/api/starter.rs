//! The recipe that `pipe init` prints and `pipe quantize` runs.

use std::fs;
use std::path::{Path, PathBuf};

use super::Error;
use crate::error::{Fault, all_clear, fault};
use crate::flow::Cache;
use crate::report::starter::{self, Draft, Wishes};

/// Writes the best recipe that pipe knows for a model.
#[derive(Clone, Debug)]
pub struct Starter(Wishes);

impl Starter {
    /// `source` is what `load` takes, a URL on the Hub, or an adapter. It makes Q4_K_M.
    pub fn new(source: impl Into<String>) -> Self {
        Self(Wishes { source: source.into(), ..Wishes::default() })
    }

    /// Adds a file in the bytes of a preset such as `Q4_K_M`, or of a size such as `4GB`. A preset
    /// such as `W4A16` or `MLX_4BIT` adds a folder.
    #[must_use]
    pub fn size(mut self, size: impl Into<String>) -> Self {
        self.0.sizes.push(size.into());
        self
    }

    /// Adds a text to calibrate on, in place of the built-in one.
    #[must_use]
    pub fn text(mut self, path: impl Into<String>) -> Self {
        self.0.texts.push(path.into());
        self
    }

    /// Takes importance from a file, in place of calibrating.
    #[must_use]
    pub fn imatrix(self, path: impl Into<String>) -> Self {
        Self(Wishes { imatrix: Some(path.into()), ..self.0 })
    }

    /// Whether to measure importance alone, on less text, and not to evaluate.
    #[must_use]
    pub fn fast(self, is_fast: bool) -> Self {
        Self(Wishes { is_fast, ..self.0 })
    }

    /// Whether to tune the GGUF files' scales and norms, which loses less and takes longer.
    #[must_use]
    pub fn tune(self, tunes: bool) -> Self {
        Self(Wishes { tunes, ..self.0 })
    }

    /// Names the model and its files. By default they take the source's name.
    #[must_use]
    pub fn name(self, name: impl Into<String>) -> Self {
        Self(Wishes { name: Some(name.into()), ..self.0 })
    }

    /// The repository that the release is for, as `owner/name`.
    #[must_use]
    pub fn repository(self, repository: impl Into<String>) -> Self {
        Self(Wishes { repository: Some(repository.into()), ..self.0 })
    }

    /// The recipe, to be saved in `folder`. If no model can be written yet, its comments say why.
    pub fn recipe(&self, folder: impl AsRef<Path>) -> Result<String, Error> {
        Ok(self.draft(folder.as_ref())?.text)
    }

    /// Saves it as `recipe.toml` in `folder`, and returns that path. It replaces only a recipe that
    /// it saved itself.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<PathBuf, Error> {
        let (folder, cache) = (folder.as_ref(), Cache::default());
        let (Draft { text, obstacles }, path) = (self.draft(folder)?, folder.join("recipe.toml"));
        let with_advice = |fault: Fault| {
            let hint = fault.hint.as_ref().map_or(String::new(), |it| format!("{it}\n"));
            fault.hint(hint + "`pipe init` prints the recipe, for you to edit and run")
        };
        all_clear(obstacles.into_iter().map(with_advice).collect())?;
        crate::recipe::compile(
            &crate::recipe::Text { name: String::new(), text: text.clone() },
            &[],
        )?;
        let old = fs::read(&path).map(|it| String::from_utf8_lossy(&it).into_owned());
        if old.is_ok_and(|old| old != text && cache.read("recipe", &old) != Some(true)) {
            let (path, folder) = (path.display(), folder.display());
            let fault = fault!("{path} holds another recipe, which would be lost");
            let hint = format!("run it with `pipe run {path} --out {folder}`, or remove it");
            return Err(fault.hint(hint).into());
        }
        let saved = fs::create_dir_all(folder).and_then(|()| fs::write(&path, &text));
        saved.map_err(|cause| Fault::io("write", &path, cause))?;
        cache.write("recipe", &text, &true);
        Ok(path)
    }

    fn draft(&self, folder: &Path) -> Result<Draft, Fault> {
        crate::plan::refuse_tilde(folder)?;
        let place = |given: &str| {
            let path = Path::new(given);
            if path.is_absolute() {
                return given.to_owned();
            }
            let whole = path.canonicalize().ok().filter(|_| path.file_name().is_none());
            let way = crate::plan::relative(folder, whole.as_deref().unwrap_or(path));
            way.to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/")
        };
        starter::draft(&self.0, &place)
    }
}
