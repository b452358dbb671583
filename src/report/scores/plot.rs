//! The plot of size against KL divergence.

use plotters::prelude::*;

use crate::report::page::plot::{Area, Axis, DATA, Drawn, PARTS, chart, extent, svg};

const SIZE: (u32, u32) = (560, 340);

/// The smallest KL divergence that the logarithmic axis shows.
const FLOOR: f64 = 1e-6;

pub(crate) struct Dot {
    /// That of its row in the table.
    pub number: usize,
    pub bytes: u64,
    pub kld: f64,
}

/// For a page, whose style sheet colours it.
pub(super) fn inline(dots: &[Dot]) -> String {
    svg(SIZE, |area| draw(area, dots))
}

pub(crate) fn standalone(dots: &[Dot]) -> String {
    svg(SIZE, |area| {
        area.fill(&WHITE)?;
        draw(&area.titled("KL divergence", ("sans-serif", 16))?, dots)
    })
}

/// Sizes are in kilobytes, and divergences logarithmic.
fn draw(area: &Area<'_>, dots: &[Dot]) -> Drawn {
    let height = |kld: f64| (libm::log10(kld.max(FLOOR)) * f64::from(PARTS)) as i32;
    let point = |dot: &Dot| ((dot.bytes / 1000).min(1 << 30) as i32, height(dot.kld));
    let points: Vec<_> = dots.iter().map(point).collect();
    let (x, y) = extent(&points);
    let margin = x.end / 20 + 1;
    let megabytes = |&kilobytes: &i32| (f64::from(kilobytes) / 1000.0).to_string();
    let divergence = |&height: &i32| {
        let decimals = (1 - height.div_euclid(PARTS)).max(0) as usize;
        format!("{:.decimals$}", libm::pow(10.0, f64::from(height) / f64::from(PARTS)))
    };
    let x =
        Axis { title: "size in MB", range: x.start - margin..x.end + margin, label: &megabytes };
    let y = Axis { title: "", range: y.start - PARTS / 5..y.end + PARTS / 5, label: &divergence };
    let mut chart = chart(area, x, y)?;
    chart.plotting_area().draw(&PathElement::new(points, BLACK))?;
    let mark = |dot: &Dot| {
        EmptyElement::at(point(dot))
            + Circle::new((0, 0), 4, DATA.filled())
            + Text::new(dot.number.to_string(), (7, -16), ("sans-serif", 16))
    };
    chart.draw_series(dots.iter().map(mark)).map(drop)
}
