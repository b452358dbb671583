//! The table for a terminal.

use comfy_table::{CellAlignment, ColumnConstraint, Table, Width, presets};

use super::columns;
use crate::measure::stats::Measures;

const WIDTH: u16 = 100;

pub(crate) fn render(tensors: &[&Measures]) -> String {
    let columns = columns::known_of(tensors);
    let mut tensors = tensors.to_vec();
    tensors.sort_by(|a, b| a.worst_first(b));

    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(["tensor", "type"].into_iter().chain(columns.iter().map(|it| it.title)));
    for tensor in tensors {
        // A name must not reach the terminal as an escape sequence.
        let labels = [tensor.name.escape_debug().to_string(), tensor.r#type.clone()];
        let numbers = columns.iter().map(|column| column.text(tensor));
        table.add_row(labels.into_iter().chain(numbers));
    }
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((if index == 0 { 0 } else { 2 }, 0));
        if index >= 2 {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    // A long name wraps, because its end tells it from its neighbours as much as its start does.
    let others: u16 = table.column_max_content_widths()[1..].iter().map(|width| width + 2).sum();
    let room = Width::Fixed(WIDTH.saturating_sub(others));
    table.set_constraints([ColumnConstraint::UpperBoundary(room)]);
    table.trim_fmt() + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flow::Node;
    use crate::measure::stats::Big;
    use crate::model::Tensor;
    use crate::tensor::Shape;

    #[test]
    fn the_table_fits_a_terminal_and_sends_it_no_escape() {
        let odd = format!("\x1b[2J{}", "long.".repeat(30));
        let tensors = [("t", vec![1.0, 2.0]), (&odd, vec![1e-30, f32::NAN, 3e-31, 0.0])];
        let facts = tensors.map(|(name, values)| {
            let shape = Shape::new(vec![values.len() / 2, 2]).unwrap();
            let tensor = Tensor::new(name, Node::constant(shape, values));
            let fact = Measures::of(&tensor, Big::default(), None, None);
            fact.needs().iter().for_each(|job| job.run_alone().unwrap());
            fact
        });
        let text = render(&[facts[0].get(), facts[1].get()]);
        assert!(text.lines().all(|line| line.chars().count() <= 100), "{text}");
        assert!(text.lines().nth(1).unwrap().starts_with(r"\u{1b}[2Jlong."), "{text}");
    }
}
