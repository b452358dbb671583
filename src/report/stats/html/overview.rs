//! The page's views of the whole model, as values for its template.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use indicatif::DecimalBytes;
use minijinja::{Value, context};

use super::plots;
use crate::measure::stats::Measures;
use crate::measure::stats::layers::{Role, Side};
use crate::report::stats::columns::{self, Column};

/// These limits keep the overview readable. The table has every tensor.
const MAX_HEAT_ROWS: usize = 32;
const MAX_OUTLIER_PLOTS: usize = 6;
const MAX_PLOTTED_COLUMNS: usize = 48;
const MAX_NAMED_COLUMNS: usize = 4;

/// A heat map of layers by roles for each error that is known, or else for kurtosis.
pub(super) fn heat_maps(tensors: &[&Measures], roles: &[Role<'_>]) -> Vec<Value> {
    let errors = [&columns::WEIGHTED_ERROR, &columns::ERROR];
    let mut shown: Vec<_> = errors.into_iter().filter(|it| it.is_known_of(tensors)).collect();
    if shown.is_empty() {
        shown.push(&columns::KURTOSIS);
    }
    shown.into_iter().filter_map(|column| heat_map(column, roles)).collect()
}

fn heat_map(column: &Column, roles: &[Role<'_>]) -> Option<Value> {
    let value = |tensor: &Measures| (column.value)(tensor).filter(|_| tensor.is_matrix());
    let values =
        |role: &Role<'_>| role.layers.values().filter_map(|it| value(it)).collect::<Vec<_>>();
    let mut rows: Vec<_> = (roles.iter())
        .filter_map(|role| Some((values(role).into_iter().reduce(f64::max)?, role)))
        .collect();
    let hidden = rows.len().saturating_sub(MAX_HEAT_ROWS);
    if hidden > 0 {
        rows.sort_by(|a, b| b.0.total_cmp(&a.0));
        rows.truncate(MAX_HEAT_ROWS);
    }
    let most = rows.iter().map(|(most, _)| *most).reduce(f64::max)?;
    let least = rows.iter().flat_map(|(_, role)| values(role)).fold(most, f64::min);
    let layers: BTreeSet<_> =
        rows.iter().flat_map(|(_, role)| role.layers.keys().copied()).collect();

    let heat = |value: f64| (100.0 * (value - least) / (most - least)) as u8;
    let cell = |tensor: &Measures| {
        let heat = heat(value(tensor)?);
        Some(
            context! { heat, name => &*tensor.name, type => &*tensor.r#type, text => column.text(tensor) },
        )
    };
    let rows = rows.iter().map(|(_, role)| {
        let cells = layers.iter().map(|layer| role.layers.get(layer).and_then(|it| cell(it)));
        let cells: Vec<_> = cells.map(Value::from).collect();
        context! { name => &*role.name, cells }
    });
    Some(context! {
        title => column.meaning,
        least => (column.show)(least),
        most => (column.show)(most),
        rows => rows.collect::<Vec<_>>(),
        layers => Vec::from_iter(layers),
        hidden,
    })
}

pub(super) fn bits_per_weight(bytes: usize, values: usize) -> String {
    format!("{:.2}", 8.0 * bytes as f64 / values.max(1) as f64)
}

/// The bytes in each type, largest first.
pub(super) fn sizes_by_type(tensors: &[&Measures]) -> Vec<Value> {
    let mut types = BTreeMap::<&str, (usize, usize, usize)>::new();
    for tensor in tensors {
        let (bytes, values, count) = types.entry(&tensor.r#type).or_default();
        *bytes += tensor.bytes;
        *values += tensor.shape.elements();
        *count += 1;
    }
    let total: usize = tensors.iter().map(|tensor| tensor.bytes).sum();
    let mut types = Vec::from_iter(types);
    types.sort_by_key(|&(_, (bytes, ..))| Reverse(bytes));
    let row = |(name, (bytes, values, count)): (&str, (usize, usize, usize))| {
        context! {
            name,
            count,
            size => DecimalBytes(bytes as u64).to_string(),
            bits => bits_per_weight(bytes, values),
            share => format!("{:.1}", 100.0 * bytes as f64 / total.max(1) as f64),
        }
    };
    types.into_iter().map(row).collect()
}

/// Plots the roles whose outlier columns recur in the most layers.
pub(super) fn outlier_columns(roles: &[Role<'_>], side: Side) -> Vec<Value> {
    let matrices = roles.iter().filter(|role| role.layers.values().any(|it| it.is_matrix()));
    let ranked = matrices.filter_map(|role| {
        let mut columns = Vec::from_iter(role.big_columns(side));
        columns.sort_by_key(|&(_, layers)| Reverse(layers));
        columns.truncate(MAX_PLOTTED_COLUMNS);
        (!columns.is_empty()).then_some((role, columns))
    });
    let mut ranked: Vec<_> = ranked.collect();
    ranked.sort_by_key(|(_, columns)| Reverse(columns[0].1));
    ranked
        .iter()
        .take(MAX_OUTLIER_PLOTS)
        .map(|(role, columns)| outliers(role, columns, side))
        .collect()
}

fn outliers(role: &Role<'_>, columns: &[(usize, usize)], side: Side) -> Value {
    let (mut points, mut width) = (Vec::new(), 1);
    for (&layer, tensor) in &role.layers {
        let big = columns.iter().filter(|(at, _)| side(tensor).binary_search(at).is_ok());
        points.extend(big.map(|&(column, _)| (column, layer)));
        width = tensor.shape.width().max(width);
    }
    let (first, last) = (role.layers.keys().min(), role.layers.keys().max());
    let layers = first.map_or(0, |&it| it)..last.map_or(1, |it| it.saturating_add(1));
    let named = columns.iter().take(MAX_NAMED_COLUMNS);
    context! {
        name => &*role.name,
        layers => role.layers.len(),
        columns => named.map(|&(index, layers)| context! { index, layers }).collect::<Vec<_>>(),
        plot => Value::from_safe_string(plots::columns_by_layer(&points, width, layers)),
    }
}

pub(super) fn before_and_after(tensors: &[&Measures], before: &[Option<&Measures>]) -> Vec<Value> {
    let plot = |column: &Column| {
        let pair = |(after, before): (&&Measures, &Option<&Measures>)| {
            (column.value)((*before)?).zip((column.value)(after)).filter(|_| after.is_matrix())
        };
        let pairs: Vec<_> = tensors.iter().zip(before).filter_map(pair).collect();
        let worst =
            |pick: fn(&(f64, f64)) -> f64| pairs.iter().map(pick).reduce(f64::max).map(column.show);
        Some(context! {
            title => column.meaning,
            before => worst(|pair| pair.0)?,
            after => worst(|pair| pair.1)?,
            plot => Value::from_safe_string(plots::before_and_after(&pairs)),
        })
    };
    [&columns::KURTOSIS, &columns::PEAK].into_iter().filter_map(plot).collect()
}
