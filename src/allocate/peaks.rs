//! The largest magnitude under each scale that rows share: NVFP4's global scale and FP8's blocks.
//! It takes a pass of its own, before any row is rounded.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use super::choice::Choice;
use super::limits::Limits;
use crate::arch::dialect::Vllm;
use crate::error::Result;
use crate::flow::{Fact, Fold, Job};
use crate::model::{Model, Place};
use crate::quant::{Numbers, Scheme, peaks};
use crate::tensor::Pieces;

/// The peaks along the rows of each band.
type Bands = BTreeMap<(usize, usize), Vec<f32>>;

/// Which rows of a tensor share their scales.
#[derive(Clone)]
struct Banding {
    width: usize,
    /// The columns under one scale.
    columns: usize,
    height: usize,
    /// Blocks go by the rows' places in the folder. Otherwise each matrix is one band.
    pieces: Option<Arc<Pieces>>,
}

impl Banding {
    fn band(&self, row: usize) -> (usize, usize) {
        let Some(pieces) = &self.pieces else { return (row / self.height, 0) };
        let first = pieces.runs(row * self.width..row * self.width + 1)[0];
        (first.part, first.start / self.width / Scheme::BLOCK)
    }
}

fn raise(bands: &mut Bands, band: (usize, usize), peaks: &[f32]) {
    let known = bands.entry(band).or_insert_with(|| vec![0.0; peaks.len()]);
    known.iter_mut().zip(peaks).for_each(|(known, peak)| *known = known.max(*peak));
}

impl Fold for Banding {
    type Part = Bands;

    fn group(&self, rows: Range<usize>, values: &[&[f32]]) -> Result<Bands> {
        let mut bands = Bands::new();
        for (row, values) in rows.zip(values[0].chunks(self.width)) {
            raise(&mut bands, self.band(row), &peaks(values, self.columns));
        }
        Ok(bands)
    }

    fn merge(&self, total: &mut Bands, next: Bands) {
        next.iter().for_each(|(band, peaks)| raise(total, *band, peaks));
    }
}

#[derive(Clone)]
pub(super) struct Peaks {
    banding: Banding,
    bands: Fact<Bands>,
}

impl Peaks {
    /// For each tensor whose type needs them. Matrices that vLLM joins have the same.
    pub fn for_each(model: &Model, choices: &[Choice<'_>], limits: &Limits) -> Vec<Option<Self>> {
        let (mut sharers, mut all) = (HashMap::<_, Vec<_>>::new(), vec![None; choices.len()]);
        for (index, (tensor, choice)) in model.tensors.iter().zip(choices).enumerate() {
            let (width, height) = (tensor.shape().width(), tensor.shape().matrix_rows());
            let Some(scheme) = choice.encoding.scheme() else { continue };
            let place = Place::of(model, tensor, &*limits.dialect, true);
            let Some((columns, place)) = scheme.peak_columns(width).zip(place) else { continue };
            let (name, pieces) = match scheme.numbers {
                Numbers::Fp8Block => (place.parts[0].0.clone(), Some(place.pieces)),
                _ if Vllm::scales_alone(&tensor.name) => (tensor.name.clone(), None),
                _ => (limits.set_name(tensor).to_owned(), None),
            };
            let banding = Banding { width, columns, height, pieces };
            let own = Fact::fold(&tensor.name, vec![tensor.node.clone()], banding.clone());
            sharers.entry(name).or_default().push((index, banding, own));
        }
        for sharers in sharers.into_values() {
            let own = Vec::from_iter(sharers.iter().map(|it| it.2.clone()));
            let bands = Fact::after(own.iter().flat_map(Fact::needs).collect(), move || {
                let mut bands = Bands::new();
                own.iter().flat_map(Fact::get).for_each(|(band, it)| raise(&mut bands, *band, it));
                bands
            });
            for (index, banding, _) in sharers {
                all[index] = Some(Self { banding, bands: bands.clone() });
            }
        }
        all
    }

    pub fn needs(&self) -> Vec<Job> {
        self.bands.needs()
    }

    pub fn of_rows(&self, rows: impl Iterator<Item = usize>) -> Vec<f32> {
        rows.flat_map(|row| &self.bands.get()[&self.banding.band(row)]).copied().collect()
    }
}
