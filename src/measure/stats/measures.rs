//! All that is reported of one tensor. The fields are those of the JSON.

use std::cmp::{Ordering, Reverse};

use super::Big;
use super::activations::Activations;
use super::difference::Error;
use super::moments::{Summary, finite};
use super::tally::{EXPONENTS, Tally, Tallying};
use crate::calibrate::Measured;
use crate::flow::Fact;
use crate::model::Tensor;
use crate::tensor::Shape;

#[derive(Debug, PartialEq, serde::Serialize)]
pub(crate) struct Measures {
    pub name: String,
    pub shape: Shape,
    pub r#type: String,
    pub bytes: usize,
    #[serde(flatten)]
    pub values: Values,
    pub importance: Option<Summary>,
    pub error: Option<Error>,
    /// The same measures of its input activations, after `calibrate`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub activations: Option<Values>,
}

/// The statistics of a matrix of weights or of activations.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Values {
    pub non_finite: u64,
    pub zeros: u64,
    pub frobenius: f64,
    pub value: Summary,
    pub magnitude: Summary,
    pub exponent: Exponent,
    pub big: Outliers,
    pub condition: Summary,
    pub autocorrelation: Summary,
    pub group: Groups,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Exponent {
    pub histogram: Vec<u64>,
    pub subnormals: u64,
    pub min: Option<usize>,
    pub max: Option<usize>,
    pub mode: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Outliers {
    pub threshold: Option<f64>,
    pub rows: Vec<usize>,
    pub columns: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Groups {
    pub min: Summary,
    pub max: Summary,
    pub range: Summary,
    pub int8_snr_db: Summary,
}

impl Values {
    pub(super) fn of(tally: &Tally, count: u64, big: Big) -> Self {
        let zeros = tally.value.count - tally.magnitude.count;
        Self {
            non_finite: count - tally.value.count,
            zeros,
            frobenius: tally.value.energy().sqrt(),
            value: tally.value.summary(),
            magnitude: tally.magnitude.summary(),
            exponent: Exponent::of(tally.exponents.clone(), zeros),
            big: Outliers {
                threshold: big.threshold(&tally.value),
                rows: tally.big_rows.clone(),
                columns: tally.big_columns.clone(),
            },
            condition: tally.condition.summary(),
            autocorrelation: tally.autocorrelation.summary(),
            group: Groups {
                min: tally.group_min.summary(),
                max: tally.group_max.summary(),
                range: tally.group_range.summary(),
                int8_snr_db: tally.int8_snr_db.summary(),
            },
        }
    }

    pub fn root_mean_square(&self) -> Option<f64> {
        finite(self.frobenius / (self.value.count as f64).sqrt())
    }

    /// max|x| / RMS.
    pub fn peak(&self) -> Option<f64> {
        finite(self.magnitude.max? / self.root_mean_square()?)
    }
}

impl std::ops::Deref for Measures {
    type Target = Values;

    fn deref(&self) -> &Values {
        &self.values
    }
}

impl Measures {
    pub fn of(
        tensor: &Tensor,
        big: Big,
        error: Option<Fact<Error>>,
        activations: Option<&Activations>,
    ) -> Fact<Self> {
        let tallying = Tallying { shape: tensor.shape().clone(), big };
        let tally = Fact::fold(&tensor.name, vec![tensor.node.clone()], tallying);
        let mut needs = tally.needs();
        needs.extend(error.iter().flat_map(Fact::needs));
        needs.extend(tensor.importance.iter().flat_map(Fact::needs));
        needs.extend(activations.into_iter().flat_map(Fact::needs));
        let (tensor, activations) = (tensor.clone(), activations.cloned());
        Fact::after(needs, move || Self {
            name: tensor.name.clone(),
            shape: tensor.shape().clone(),
            r#type: tensor.node.encoding().to_string(),
            bytes: tensor.node.bytes(),
            values: Values::of(tally.get(), tensor.shape().elements() as u64, big),
            importance: tensor
                .importance
                .as_ref()
                .map(|it| it.get().channels.iter().copied().map(f64::from).collect()),
            error: error.map(|it| *it.get()),
            activations: activations
                .zip(Measured::of(&tensor))
                .map(|(all, own)| all.get().value[&own.index].clone()),
        })
    }

    pub fn relative_error(&self) -> Option<f64> {
        self.error?.relative
    }

    pub fn weighted_error(&self) -> Option<f64> {
        self.error?.weighted_relative
    }

    /// The weighted error if it is known, or else the plain one.
    pub fn loss(&self) -> Option<f64> {
        self.weighted_error().or(self.relative_error())
    }

    /// Orders by the count of NaN and infinity, then by error, then by kurtosis. Vectors are rarely
    /// quantized, so matrices come before them.
    pub fn worst_first(&self, other: &Self) -> Ordering {
        let badness = |it: &Self| {
            (it.non_finite, it.loss().unwrap_or(0.0), it.is_matrix(), it.value.kurtosis)
        };
        badness(other).partial_cmp(&badness(self)).unwrap_or(Ordering::Equal)
    }

    pub fn is_matrix(&self) -> bool {
        self.shape.rows() > 1
    }
}

impl Exponent {
    fn of(mut histogram: Vec<u64>, zeros: u64) -> Self {
        histogram.resize(EXPONENTS, 0);
        let used = || (1..EXPONENTS).filter(|&bin| histogram[bin] > 0);
        Self {
            subnormals: histogram[0] - zeros,
            min: used().min(),
            max: used().max(),
            mode: used().min_by_key(|&bin| Reverse(histogram[bin])),
            histogram,
        }
    }
}
