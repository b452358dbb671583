//! The numbers that the terminal table and the page's table show of each tensor.

use crate::measure::stats::Measures;

pub(super) struct Column {
    pub title: &'static str,
    pub meaning: &'static str,
    pub value: fn(&Measures) -> Option<f64>,
    pub show: fn(f64) -> String,
}

pub(super) const NON_FINITE: Column = Column {
    title: "NaN/inf",
    meaning: "Values that are not finite",
    value: |it| (it.non_finite > 0).then_some(it.non_finite as f64),
    show: whole,
};

pub(super) const WEIGHTED_ERROR: Column = Column {
    title: "weighted",
    meaning: "Relative error, weighted by importance",
    value: Measures::weighted_error,
    show: percent,
};

pub(super) const ERROR: Column = Column {
    title: "error",
    meaning: "Relative error",
    value: Measures::relative_error,
    show: percent,
};

pub(super) const KURTOSIS: Column = Column {
    title: "kurtosis",
    meaning: "Kurtosis, which is 3 for a Gaussian",
    value: |it| it.value.kurtosis,
    show: number,
};

pub(super) const PEAK: Column = Column {
    title: "max/rms",
    meaning: "Greatest magnitude over the RMS",
    value: |it| it.peak(),
    show: number,
};

pub(super) const BIG_COLUMNS: Column = Column {
    title: "big cols",
    meaning: "Columns that hold a big value",
    value: |it| Some(it.big.columns.len() as f64),
    show: whole,
};

const RMS: Column = Column {
    title: "rms",
    meaning: "Root mean square",
    value: |it| it.root_mean_square(),
    show: number,
};

const INPUT_PEAK: Column = Column {
    title: "input max",
    meaning: "Greatest magnitude of its inputs over their RMS",
    value: |it| it.activations.as_ref()?.peak(),
    show: number,
};

/// The table's columns for which some tensor has a value.
pub(super) fn known_of(tensors: &[&Measures]) -> Vec<&'static Column> {
    let all =
        [&NON_FINITE, &WEIGHTED_ERROR, &ERROR, &KURTOSIS, &PEAK, &BIG_COLUMNS, &RMS, &INPUT_PEAK];
    all.into_iter().filter(|column| column.is_known_of(tensors)).collect()
}

impl Column {
    pub fn is_known_of(&self, tensors: &[&Measures]) -> bool {
        tensors.iter().any(|tensor| (self.value)(tensor).is_some())
    }

    pub fn text(&self, tensor: &Measures) -> String {
        (self.value)(tensor).map_or_else(|| "-".into(), self.show)
    }
}

/// Three significant digits, in at most eight characters.
fn number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        100.0..1e6 => format!("{value:.0}"),
        10.0..100.0 => format!("{value:.1}"),
        1.0..10.0 => format!("{value:.2}"),
        0.1..1.0 => format!("{value:.3}"),
        0.01..0.1 => format!("{value:.4}"),
        _ => format!("{value:.2e}"),
    }
}

fn whole(value: f64) -> String {
    if value < 1e8 { format!("{value:.0}") } else { number(value) }
}

fn percent(value: f64) -> String {
    match 100.0 * value {
        tiny @ (1e-300..0.01 | 1e6..) => format!("{tiny:.0e}%"),
        share => number(share) + "%",
    }
}
