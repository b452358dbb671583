//! Importance matrices: E[x²] for each input channel of each matrix, in three layouts.

mod flat;
mod gguf;

use std::sync::Arc;

pub(crate) use gguf::{Measurements, to_gguf};
use indexmap::IndexMap;

use super::{Extent, InputFile};
use crate::error::{Fault, Result, fault};

pub(crate) struct Imatrix {
    pub layout: Layout,
    /// The calibration files' names as recorded, which may be whole paths.
    pub datasets: Vec<String>,
    pub chunk_count: Option<usize>,
    pub chunk_size: Option<usize>,
    /// By the weight's name, in file order.
    pub entries: IndexMap<String, Entry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Layout {
    Gguf,
    /// llama.cpp's `.dat`. It counts chunks where the others count tokens.
    Legacy,
    /// HExState's: the legacy layout with its two counts swapped, means in place of sums, and no
    /// trailer.
    Hexstate,
}

/// One weight's statistics. They stay in the mapped file, and are finite and not negative.
pub(crate) struct Entry {
    values: Extent,
    /// A stored value times this is a sum of x².
    factor: f64,
    /// The number of samples for each expert, or a single number for all.
    pub counts: Vec<f64>,
}

impl Imatrix {
    /// Detects the layout from the file's content, never from its name.
    pub fn read(file: &Arc<InputFile>) -> Result<Self> {
        let about_file = |fault: Fault| fault.about(file.path().display());
        let imatrix = if file.bytes().starts_with(super::gguf::MAGIC) {
            gguf::read(file, &super::gguf::Header::read(file)?)
        } else {
            flat::read(file)
        };
        let imatrix = imatrix.map_err(about_file)?;
        for (name, entry) in &imatrix.entries {
            entry
                .check()
                .map_err(|fault| about_file(fault.about(format_args!("entry `{name}`"))))?;
        }
        Ok(imatrix)
    }
}

impl Entry {
    /// The number of values, over all experts.
    pub fn channels(&self) -> usize {
        self.values.range.len() / size_of::<f32>()
    }

    /// Each channel's sum of x², and the samples behind it.
    pub fn sums(&self) -> impl Iterator<Item = (f64, f64)> {
        let part = self.channels() / self.counts.len();
        let counts = self.counts.iter().flat_map(move |&count| std::iter::repeat_n(count, part));
        floats(&self.values).map(|value| f64::from(value) * self.factor).zip(counts)
    }

    /// The experts for which the entry holds no data.
    pub fn unseen(&self) -> Vec<usize> {
        let part = self.channels() / self.counts.len();
        let mut seen = vec![false; self.counts.len()];
        for (index, (sum, count)) in self.sums().enumerate() {
            seen[index / part] |= sum > 0.0 && count > 0.0;
        }
        (0..seen.len()).filter(|&expert| !seen[expert]).collect()
    }

    /// Drops the mapped pages of its values from this process's resident memory.
    pub fn release(&self) {
        self.values.release();
    }

    fn check(&self) -> Result<()> {
        let (channels, parts) = (self.channels(), self.counts.len());
        if channels == 0 || !channels.is_multiple_of(parts) {
            return Err(fault!("its {channels} values do not fit its {parts} counts"));
        }
        check_numbers("count", self.counts.iter().map(|&count| count as f32))?;
        check_numbers("value", floats(&self.values))?;
        self.release();
        Ok(())
    }
}

fn check_numbers(what: &str, numbers: impl Iterator<Item = f32>) -> Result<()> {
    match numbers.enumerate().find(|(_, number)| !(0.0..f32::INFINITY).contains(number)) {
        Some((position, number)) => Err(fault!("the {what} at position {position} is {number}")
            .hint("an imatrix holds finite numbers that are not negative: measure it again")),
        None => Ok(()),
    }
}

fn floats(extent: &Extent) -> impl Iterator<Item = f32> {
    extent.bytes().as_chunks().0.iter().copied().map(f32::from_le_bytes)
}
