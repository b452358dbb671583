//! Plots as SVG. They hold numbers only, and the style sheet gives them their colours.

use std::ops::Range;

use plotters::coord::Shift;
use plotters::coord::types::RangedCoordi32;
use plotters::prelude::*;

pub(crate) type Drawn<T = ()> = Result<T, DrawingAreaErrorKind<std::io::Error>>;
pub(crate) type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
pub(crate) type Chart<'a, 'b> =
    ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordi32, RangedCoordi32>>;

/// A placeholder colour, which the style sheet replaces with its colour for data.
pub(crate) const DATA: RGBColor = BLUE;

/// Logarithms are plotted as integers, in this many steps per unit, so that a point lands alike on
/// every machine.
pub(crate) const PARTS: i32 = 100;

pub(crate) fn svg(size: (u32, u32), draw: impl FnOnce(&Area<'_>) -> Drawn) -> String {
    let mut text = String::new();
    let area = SVGBackend::with_string(&mut text, size).into_drawing_area();
    draw(&area).and_then(|()| area.present()).expect("writing to a string does not fail");
    drop(area);
    text
}

pub(crate) struct Axis<'a> {
    pub title: &'static str,
    pub range: Range<i32>,
    pub label: &'a dyn Fn(&i32) -> String,
}

pub(crate) fn chart<'a, 'b>(area: &'a Area<'b>, x: Axis<'_>, y: Axis<'_>) -> Drawn<Chart<'a, 'b>> {
    let mut builder = ChartBuilder::on(area);
    builder.margin(8).margin_right(16).x_label_area_size(40).y_label_area_size(52);
    let mut chart = builder.build_cartesian_2d(x.range, y.range)?;
    (chart
        .configure_mesh()
        .max_light_lines(1)
        .light_line_style(TRANSPARENT)
        .x_labels(7)
        .y_labels(6))
    .label_style(("sans-serif", 14))
    .x_desc(x.title)
    .y_desc(y.title)
    .x_label_formatter(x.label)
    .y_label_formatter(y.label)
    .draw()?;
    Ok(chart)
}

pub(crate) fn extent(points: &[(i32, i32)]) -> (Range<i32>, Range<i32>) {
    let along = |pick: fn(&(i32, i32)) -> i32| {
        let least = points.iter().map(pick).min().unwrap_or(0);
        least..points.iter().map(pick).fold(least + 1, i32::max)
    };
    (along(|point| point.0), along(|point| point.1))
}
