//! Text for people to read: tables for a terminal, pages for a browser, a model card and a starter
//! recipe.

pub(crate) mod calibration;
pub(crate) mod card;
mod catalogue;
mod escape;
pub(crate) mod inspect;
mod mix;
pub(crate) mod page;
pub(crate) mod scores;
pub(crate) mod starter;
pub(crate) mod stats;

use comfy_table::{CellAlignment, Table};

pub(crate) use catalogue::{Catalogue, ModelFile, Subject};
pub(crate) use escape::{file_stem, markdown, printable, shell_word};
pub(crate) use mix::{Mix, size};

use crate::flow::Listed;

/// A table without borders. Columns whose heading starts with `>` are numbers, and align right.
pub(crate) fn columns(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING);
    table.set_header(headings.iter().map(|heading| heading.trim_start_matches('>')));
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(|cell| printable(&cell))));
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((0, 1));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// `1 pass`, `2 passes`.
pub(crate) fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

pub(crate) fn fallback_bytes(tensors: &[Listed]) -> u64 {
    tensors.iter().filter(|it| it.fell_back_from.is_some()).map(|tensor| tensor.bytes).sum()
}
