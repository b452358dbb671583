//! The same tensor of every layer, taken together.

use std::collections::BTreeMap;

use indexmap::IndexMap;

use super::measures::Measures;
use super::moments::Summary;
use crate::arch::role::layer_of;

type Measure = fn(&Measures) -> Option<f64>;

const SUMMARISED: &[(&str, Measure)] = &[
    ("frobenius", |it| Some(it.frobenius)),
    ("condition_min", |it| it.condition.min),
    ("condition_mean", |it| it.condition.mean),
    ("condition_max", |it| it.condition.max),
    ("value_min", |it| it.value.min),
    ("value_mean", |it| it.value.mean),
    ("value_kurtosis", |it| it.value.kurtosis),
    ("magnitude_min", |it| it.magnitude.min),
    ("magnitude_mean", |it| it.magnitude.mean),
    ("magnitude_max", |it| it.magnitude.max),
    ("autocorrelation_mean", |it| it.autocorrelation.mean),
    ("autocorrelation_max", |it| it.autocorrelation.max),
    ("group_range_mean", |it| it.group.range.mean),
    ("exponent_min", |it| it.exponent.min.map(|bin| bin as f64)),
    ("exponent_max", |it| it.exponent.max.map(|bin| bin as f64)),
    ("exponent_mode", |it| it.exponent.mode.map(|bin| bin as f64)),
    ("exponent_subnormals", |it| Some(it.exponent.subnormals as f64)),
    ("big_column_count", |it| Some(it.big.columns.len() as f64)),
    ("relative_error", Measures::relative_error),
];

/// Picks the outlier columns of a tensor's weights, or of its input activations.
pub(crate) type Side = fn(&Measures) -> &[usize];
pub(crate) const WEIGHTS: Side = |it| &it.big.columns;
pub(crate) const INPUTS: Side = |it| it.activations.as_ref().map_or(&[], |it| &it.big.columns);

/// Tensors whose names differ only in the layer number.
pub(crate) struct Role<'a> {
    /// The name with `*` for the layer number.
    pub name: String,
    pub layers: BTreeMap<usize, &'a Measures>,
}

#[derive(serde::Serialize)]
pub(crate) struct AcrossLayers {
    name: String,
    layers: usize,
    #[serde(flatten)]
    summaries: IndexMap<&'static str, Summary>,
    big_columns: BTreeMap<usize, usize>,
}

/// Groups the tensors by role, in the model's order. A tensor outside the layers is left out.
pub(crate) fn roles<'a>(tensors: &[&'a Measures]) -> Vec<Role<'a>> {
    let mut roles = IndexMap::<String, BTreeMap<usize, &Measures>>::new();
    for &tensor in tensors {
        let mut parts: Vec<_> = tensor.name.split('.').collect();
        let numbered = parts.iter().enumerate().find_map(|(at, part)| Some((at, layer_of(part)?)));
        if let Some((at, layer)) = numbered {
            parts[at] = "*";
            roles.entry(parts.join(".")).or_default().insert(layer, tensor);
        }
    }
    roles.into_iter().map(|(name, layers)| Role { name, layers }).collect()
}

impl Role<'_> {
    /// For each column that is an outlier in some layer, the number of layers in which it is one.
    pub fn big_columns(&self, side: Side) -> BTreeMap<usize, usize> {
        let mut counts = BTreeMap::new();
        for &column in self.layers.values().flat_map(|tensor| side(tensor)) {
            *counts.entry(column).or_default() += 1;
        }
        counts
    }

    pub fn across_layers(&self) -> AcrossLayers {
        let summarise = |&(name, measure): &(&'static str, Measure)| {
            (name, self.layers.values().copied().filter_map(measure).collect())
        };
        AcrossLayers {
            name: self.name.clone(),
            layers: self.layers.len(),
            summaries: SUMMARISED.iter().map(summarise).collect(),
            big_columns: self.big_columns(WEIGHTS),
        }
    }
}
