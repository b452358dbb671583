//! The page's plots.

use std::ops::Range;

use plotters::prelude::*;

use crate::report::page::plot::{Axis, DATA, PARTS, chart, extent, svg};

/// The bias of f32's exponent.
pub(super) const BIAS: i32 = 127;

/// The outline of a histogram of exponents, with logarithmic counts so that rare outliers show.
/// A count of one stands a unit above the floor.
fn outline(histogram: &[u64], bins: &Range<usize>) -> Vec<(i32, i32)> {
    let height = |bin: usize| match histogram[bin] {
        0 => -PARTS,
        count => (libm::log10(count as f64) * f64::from(PARTS)) as i32,
    };
    let corner = |bin: usize, height| (bin as i32 - BIAS, height);
    let steps =
        bins.clone().flat_map(|bin| [corner(bin, height(bin)), corner(bin + 1, height(bin))]);
    let ends = [corner(bins.end, -PARTS), corner(bins.start, -PARTS)];
    steps.chain(ends).collect()
}

/// A histogram that fits a table's row.
pub(super) fn sparkline(histogram: &[u64], bins: &Range<usize>) -> String {
    let points = outline(histogram, bins);
    let (x, y) = extent(&points);
    svg((144, 22), |area| {
        let chart = ChartBuilder::on(area).build_cartesian_2d(x, y)?;
        chart.plotting_area().draw(&Polygon::new(points, DATA))
    })
}

pub(super) fn histogram(histogram: &[u64], bins: &Range<usize>) -> String {
    let points = outline(histogram, bins);
    let (x, y) = extent(&points);
    let count = |&height: &i32| match height {
        0.. if height % PARTS == 0 => format!("1e{}", height / PARTS),
        _ => String::new(),
    };
    svg((420, 220), |area| {
        let x = Axis { title: "log2 of the magnitude", range: x, label: &i32::to_string };
        let y = Axis { title: "values", range: y, label: &count };
        chart(area, x, y)?.plotting_area().draw(&Polygon::new(points, DATA))
    })
}

/// A dot for each column and layer.
pub(super) fn columns_by_layer(
    points: &[(usize, usize)],
    width: usize,
    layers: Range<usize>,
) -> String {
    let place = |index: usize| index.min(1 << 30) as i32;
    svg((340, 200), |area| {
        let x = Axis { title: "column", range: 0..place(width), label: &i32::to_string };
        let range = place(layers.start)..place(layers.end);
        let y = Axis { title: "layer", range, label: &i32::to_string };
        let dot = |&(column, layer)| Circle::new((place(column), place(layer)), 2, DATA.filled());
        chart(area, x, y)?.draw_series(points.iter().map(dot)).map(drop)
    })
}

/// A dot for each pair of values before and after, on logarithmic axes, and the line of no change.
pub(super) fn before_and_after(pairs: &[(f64, f64)]) -> String {
    let place = |value: f64| (libm::log2(value.max(1.0)) * f64::from(PARTS)) as i32;
    let points: Vec<_> =
        pairs.iter().map(|&(before, after)| (place(before), place(after))).collect();
    let (x, y) = extent(&points);
    let range = x.start.min(y.start) / PARTS * PARTS..(x.end.max(y.end) / PARTS + 1) * PARTS;
    let label = |&place: &i32| match place % PARTS {
        0 => (1u64 << (place / PARTS).min(63)).to_string(),
        _ => String::new(),
    };
    svg((340, 260), |area| {
        let axis = |title| Axis { title, range: range.clone(), label: &label };
        let mut chart = chart(area, axis("before"), axis("after"))?;
        let unchanged = [(range.start, range.start), (range.end, range.end)];
        chart.plotting_area().draw(&PathElement::new(unchanged, BLACK))?;
        let dot = |&point| Circle::new(point, 3, DATA.mix(0.55).filled());
        chart.draw_series(points.iter().map(dot)).map(drop)
    })
}
