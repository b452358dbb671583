//! Matches the entries of imatrix files with a model's tensors, and merges them into importance.

use std::collections::BTreeSet;

use crate::arch::role::{HEAD_NAMES, Role, is_beside_embedding};
use crate::error::{Fault, Result, fault, some_of};
use crate::format::imatrix::{Entry, Imatrix, Layout};
use crate::model::{Model, Tensor};
use crate::quant::Importance;

/// An imatrix file, and its path in the recipe.
pub(crate) struct Source {
    pub path: String,
    pub imatrix: Imatrix,
}

impl Source {
    /// A tied embedding is the head too, so it takes the head's entry.
    fn find(&self, model: &Model, tensor: &Tensor) -> Option<(&String, &Entry)> {
        let tied = Role::of(&tensor.name) == Role::Embedding
            && model.is_tied()
            && !is_beside_embedding(&tensor.name);
        let head = HEAD_NAMES.into_iter().filter(|_| tied);
        tensor.names().chain(head).find_map(|name| self.imatrix.entries.get_key_value(name))
    }

    pub fn entry(&self, model: &Model, tensor: &Tensor) -> Option<&Entry> {
        self.find(model, tensor).map(|(_, entry)| entry)
    }

    /// Refuses to merge a file that counts chunks with one that counts tokens.
    pub fn check_unit(&self, first: Option<&Self>) -> Result<()> {
        let unit = |source: &Self| match source.imatrix.layout {
            Layout::Legacy => "chunks",
            Layout::Gguf | Layout::Hexstate => "tokens",
        };
        match first.filter(|first| unit(first) != unit(self)) {
            Some(first) => Err(fault!(
                "{} counts {} and {} counts {}, so they cannot be merged",
                first.path,
                unit(first),
                self.path,
                unit(self)
            )
            .hint("merge legacy `.dat` files only with each other")),
            None => Ok(()),
        }
    }

    /// Refuses an imatrix of another model. Returns a warning about entries that match no tensor.
    pub fn check_fit(&self, model: &Model) -> Result<Option<Fault>> {
        let (path, mut used, mut misfits) = (&self.path, BTreeSet::new(), Vec::new());
        for tensor in &model.tensors {
            if let Some((name, entry)) = self.find(model, tensor) {
                used.insert(name);
                misfits.extend(misfit(entry, tensor).map(|why| format!("`{name}` has {why}")));
            }
        }
        let unused = self.imatrix.entries.keys().filter(|name| !used.contains(name));
        let unused: Vec<_> = unused.map(|name| format!("`{name}`")).collect();
        let cause = if used.is_empty() {
            format!("none of its {} entries names a tensor: {}", unused.len(), some_of(&unused))
        } else if !misfits.is_empty() {
            some_of(&misfits)
        } else {
            let note =
                fault!("{path}: entries that match no tensor are ignored: {}", some_of(&unused));
            return Ok((!unused.is_empty()).then_some(note));
        };
        Err(fault!("{path} seems to be the imatrix of another model: {cause}")
            .hint("use an imatrix that was measured on this model"))
    }
}

fn misfit(entry: &Entry, tensor: &Tensor) -> Option<String> {
    let (channels, parts) = (entry.channels(), entry.counts.len());
    let (needed, experts) =
        (tensor.shape().width() * tensor.shape().matrices(), tensor.shape().matrices());
    if channels != needed {
        Some(format!("{channels} values where the tensor needs {needed}"))
    } else {
        (parts != 1 && parts != experts)
            .then(|| format!("{parts} experts where the tensor has {experts}"))
    }
}

/// The experts and channels for which calibration has no data.
#[derive(Default)]
pub(crate) struct Gaps {
    experts: Vec<String>,
    channels: Vec<String>,
}

impl Gaps {
    /// Merges the entries by their counts, and notes their gaps.
    pub fn measure(&mut self, tensor: &Tensor, entries: &[&Entry]) -> Importance {
        let mut totals = vec![(0.0, 0.0); entries[0].channels()];
        for entry in entries {
            let seen = totals.iter_mut().zip(entry.sums()).filter(|(_, (_, count))| *count > 0.0);
            seen.for_each(|(total, (sum, count))| *total = (total.0 + sum, total.1 + count));
            entry.release();
        }
        let mean = |&(sum, count): &(f64, f64)| if count > 0.0 { sum / count } else { 0.0 };
        let moments: Vec<_> = totals.iter().map(mean).collect();
        let (name, width) = (&tensor.name, tensor.shape().width());
        for (expert, moments) in moments.chunks(width).enumerate() {
            let empty: Vec<_> = (0..width).filter(|&channel| moments[channel] == 0.0).collect();
            let stacked = tensor.shape().matrices() > 1;
            let place =
                || if stacked { format!("`{name}` expert {expert}") } else { format!("`{name}`") };
            match empty.len() {
                0 => {}
                all if all == width && stacked => self.experts.push(place()),
                _ => self.channels.push(format!("{} (channels {})", place(), runs(&empty))),
            }
        }
        Importance::from_moments(&moments, width)
    }

    pub fn warnings(self) -> impl Iterator<Item = Fault> {
        let kinds = [
            ("experts that calibration never reached", self.experts),
            ("channels with no data", self.channels),
        ];
        kinds.into_iter().filter(|(_, places)| !places.is_empty()).map(|(what, places)| {
            fault!("{what} get uniform importance: {}", some_of(&places))
                .hint("more, or more varied, calibration text may reach them")
                .at("/file")
        })
    }
}

/// Ascending numbers as `3, 32-63`.
fn runs(numbers: &[usize]) -> String {
    let run = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    some_of(&numbers.chunk_by(|a, b| a + 1 == *b).map(run).collect::<Vec<_>>())
}
