//! Notices a recipe that converts a text model and not the towers beside it.

use indexmap::IndexMap;

use crate::arch::{self, ReleasePart};
use crate::error::{Fault, fault};
use crate::model::Model;

/// For each source with towers, the warning that is due unless a stage loads them.
#[derive(Default)]
pub(crate) struct Towers(IndexMap<String, Option<Fault>>);

impl Towers {
    pub fn note(&mut self, source: &str, part: ReleasePart, model: &Model) {
        if part == ReleasePart::Mmproj {
            self.0.insert(source.into(), None);
        } else if model.has_towers() {
            let hint = match arch::of(&model.metadata).and_then(|it| it.projector) {
                Some(_) => "a second `load` stage with `part = \"mmproj\"` converts them",
                None => {
                    "pipe cannot convert them; llama.cpp's `convert_hf_to_gguf.py --mmproj` may"
                }
            };
            let warning =
                fault!("the towers of {source} are left out, so its GGUFs take text only");
            self.0.entry(source.into()).or_insert(Some(warning.hint(hint)));
        }
    }

    pub fn warnings(self) -> impl Iterator<Item = Fault> {
        self.0.into_values().flatten()
    }
}
