//! The report for a browser.

mod overview;
mod plots;

use std::ops::Range;

use indicatif::{DecimalBytes, HumanCount};
use minijinja::{Value, context};

use super::columns::{self, Column};
use crate::measure::stats::{Big, EXPONENTS, Measures, layers};
use crate::report::{ModelFile, page};

/// The rows that show until more are asked for, which keeps a large model's page quick.
const FIRST_ROWS: usize = 300;

/// The columns that also give the reference's value.
const COMPARED: [Column; 3] = [columns::KURTOSIS, columns::PEAK, columns::BIG_COLUMNS];

/// What was measured, and how.
pub(crate) struct Subject {
    pub model: String,
    pub files: Vec<ModelFile>,
    pub reference: Option<String>,
    pub big: Big,
}

/// `before` holds the measures of each tensor's counterpart in the reference.
pub(crate) fn render(
    subject: &Subject,
    tensors: &[&Measures],
    before: &[Option<&Measures>],
) -> String {
    let (roles, columns) = (layers::roles(tensors), columns::known_of(tensors));
    let sum = |of: fn(&Measures) -> usize| tensors.iter().map(|tensor| of(tensor)).sum::<usize>();
    let (bytes, values) = (sum(|it| it.bytes), sum(|it| it.shape.elements()));
    let exponents: Vec<u64> = (0..EXPONENTS)
        .map(|bin| tensors.iter().map(|tensor| tensor.exponent.histogram[bin]).sum())
        .collect();
    let bins = used_bins(&exponents);
    let mut rows: Vec<_> = tensors.iter().zip(before).collect();
    rows.sort_by(|a, b| a.0.worst_first(b.0));
    let rows = rows.into_iter().map(|(tensor, before)| row(tensor, *before, &columns, &bins));
    let titles = columns.iter().map(|it| context! { title => it.title, meaning => it.meaning });
    let values = context! {
        model => &*subject.model,
        files => Vec::from_iter(subject.files.iter().map(|it| format!("{} ({})", it.path, DecimalBytes(it.bytes)))),
        reference => subject.reference.as_deref(),
        big => match subject.big {
            Big::Magnitude(magnitude) => magnitude.to_string(),
            Big::Relative { sigma } => format!("{sigma} times its tensor's root mean square"),
        },
        parameters => HumanCount(values as u64).to_string(),
        size => DecimalBytes(bytes as u64).to_string(),
        bits => overview::bits_per_weight(bytes, values),
        damaged => sum(|it| usize::from(it.non_finite > 0)),
        heat_maps => overview::heat_maps(tensors, &roles),
        types => overview::sizes_by_type(tensors),
        outliers => overview::outlier_columns(&roles, layers::WEIGHTS),
        input_outliers => overview::outlier_columns(&roles, layers::INPUTS),
        changes => overview::before_and_after(tensors, before),
        histogram => Value::from_safe_string(plots::histogram(&exponents, &bins)),
        exponents => [bins.start, bins.end].map(|bin| bin as i32 - plots::BIAS).to_vec(),
        columns => titles.collect::<Vec<_>>(),
        rows => rows.collect::<Vec<_>>(),
        first_rows => FIRST_ROWS,
        script => Value::from_safe_string(include_str!("page.js").into()),
    };
    let title = format!("{}: tensor statistics", subject.model);
    page::render(&title, include_str!("page.html"), values)
}

/// The range of exponents that every histogram shows, so that they can be compared. It leaves out
/// zeros.
fn used_bins(exponents: &[u64]) -> Range<usize> {
    let used = || (1..EXPONENTS).filter(|&bin| exponents[bin] > 0);
    let one = plots::BIAS as usize;
    used().min().unwrap_or(one)..used().max().unwrap_or(one) + 1
}

fn row(
    tensor: &Measures,
    before: Option<&Measures>,
    columns: &[&Column],
    bins: &Range<usize>,
) -> Value {
    let cell = |column: &&Column| {
        let before = before.filter(|_| COMPARED.iter().any(|it| it.title == column.title));
        context! {
            key => (column.value)(tensor).map(|value| format!("{value:.6e}")),
            text => column.text(tensor),
            before => before.map(|before| column.text(before)),
        }
    };
    let extents: Vec<_> = tensor.shape.extents().iter().map(usize::to_string).collect();
    let power = |bin: Option<usize>| bin.map(|bin| bin as i32 - plots::BIAS);
    context! {
        name => &*tensor.name,
        type => &*tensor.r#type,
        shape => extents.join("×"),
        values => tensor.shape.elements(),
        bytes => tensor.bytes,
        size => DecimalBytes(tensor.bytes as u64).to_string(),
        cells => columns.iter().map(cell).collect::<Vec<_>>(),
        least => power(tensor.exponent.min),
        mode => power(tensor.exponent.mode),
        greatest => power(tensor.exponent.max),
        histogram => Value::from_safe_string(plots::sparkline(&tensor.exponent.histogram, bins)),
    }
}
