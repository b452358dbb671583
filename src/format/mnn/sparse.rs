//! The sparse layout stores only the codes that differ from their group's background (the code that
//! MNN fills in), each with its distance, or step, from the previous one. Where a step would not
//! fit its bits, a filler entry holds the background.
//!
//! Rows are tallied first. A [`Census`] of those tallies then gives the position of any run of rows
//! in the streams, so rows can be encoded in any order.

use std::ops::RangeInclusive;

use super::bits::{Piece, pack};
use super::idst::Buffer;
use crate::quant::{Codes, Grid, GroupScale};

const STEP_BITS: RangeInclusive<u8> = 2..=8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sparse {
    pub entries: usize,
    pub step_bits: u8,
}

/// The level that MNN fills an asymmetric group with, for a table of `bits`. It may be off the grid.
pub(super) fn background_level(GroupScale { offset, scale }: GroupScale, bits: u8) -> i32 {
    let steps = if scale > Grid::DEAD_SCALE { (-offset / scale).round() as i32 } else { 0 };
    steps.saturating_sub(1 << (bits - 1))
}

/// Each code of some rows, and whether it differs from the background.
fn marked(buffer: &Buffer, rows: &Codes) -> impl Iterator<Item = (u8, bool)> {
    let grid = buffer.grid;
    rows.groups().flat_map(move |(scale, codes)| {
        let level = if grid.symmetric { 0 } else { background_level(scale, grid.bits) };
        let background = (!grid.is_binary()).then_some(level + (1 << (grid.bits - 1)));
        codes.iter().map(move |&code| (code, Some(code.into()) != background))
    })
}

fn longest_step(bits: u8) -> usize {
    (1 << bits) - 1
}

/// The encoder's state at the start, or just after a code that differs from the background.
#[derive(Clone, Copy, Default)]
struct Mark {
    position: usize,
    /// The number of entries so far, for each width of a step in bits.
    entries: [usize; *STEP_BITS.end() as usize + 1],
}

impl Mark {
    /// The number of filler entries between the mark and `position`.
    fn fillers(&self, position: usize, bits: u8) -> usize {
        (position - self.position).saturating_sub(1) / longest_step(bits)
    }

    fn advance(&mut self, position: usize) {
        let near = position - self.position <= longest_step(*STEP_BITS.start());
        for bits in STEP_BITS {
            self.entries[usize::from(bits)] +=
                1 + if near { 0 } else { self.fillers(position, bits) };
        }
        self.position = position;
    }
}

/// Some rows' first code that differs from the background, and the entries that follow it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally(Option<(usize, Mark)>);

impl Tally {
    pub fn of(buffer: &Buffer, first_row: usize, rows: &Codes) -> Self {
        let mut tally = None;
        (first_row * buffer.width..).zip(marked(buffer, rows)).for_each(
            |(position, (_, differs))| match &mut tally {
                _ if !differs => {}
                None => tally = Some((position, Mark { position, ..Mark::default() })),
                Some((_, mark)) => mark.advance(position),
            },
        );
        Self(tally)
    }
}

pub(crate) struct Census {
    dense: Buffer,
    /// The state before each tallied run of rows, and after the last.
    marks: Vec<Mark>,
}

impl Census {
    /// The tallies cover all rows, in order.
    pub fn new(dense: Buffer, tallies: &[Tally]) -> Self {
        let mut marks = vec![Mark::default()];
        for Tally(tally) in tallies {
            let mut mark = marks[marks.len() - 1];
            if let Some((first, rest)) = tally {
                mark.advance(*first);
                mark.position = rest.position;
                mark.entries.iter_mut().zip(rest.entries).for_each(|(total, more)| *total += more);
            }
            marks.push(mark);
        }
        Self { dense, marks }
    }

    /// The shortest sparse layout. A tie goes to the narrower step.
    pub(super) fn sparse(&self) -> Buffer {
        let last = self.marks[self.marks.len() - 1];
        let layouts = STEP_BITS.map(|step_bits| {
            let entries = last.entries[usize::from(step_bits)]
                + last.fillers(self.dense.weights(), step_bits);
            Buffer { sparse: Some(Sparse { entries, step_bits }), ..self.dense }
        });
        layouts.min_by_key(Buffer::bytes).unwrap_or(self.dense)
    }

    /// The sparse buffer if it is strictly shorter, or else the dense one. MNN cannot load a sparse
    /// buffer with no entry.
    pub fn best(&self) -> Buffer {
        let sparse = self.sparse();
        let has_entries = sparse.sparse.is_some_and(|sparse| sparse.entries > 0);
        if has_entries && sparse.bytes() < self.dense.bytes() { sparse } else { self.dense }
    }

    /// The steps and codes of rows that start where tally `run` starts, placed in the buffer.
    pub fn pieces(&self, layout: Sparse, run: usize, first_row: usize, rows: &Codes) -> [Piece; 2] {
        let buffer = Buffer { sparse: Some(layout), ..self.dense };
        let (mark, start, bits) = (self.marks[run], first_row * buffer.width, layout.step_bits);
        let fillers = mark.fillers(start, bits);
        let mut previous = mark.position + fillers * longest_step(bits);
        let (mut steps, mut codes) = (Vec::new(), Vec::new());
        (start..).zip(marked(&buffer, rows)).for_each(|(position, (code, differs))| {
            if differs || position - previous == longest_step(bits) {
                steps.push((position - previous) as u8);
                codes.push(code);
                previous = position;
            }
        });
        let first = mark.entries[usize::from(bits)] + fillers;
        [
            pack(&steps, bits, first).after(buffer.steps_offset()),
            pack(&codes, buffer.grid.bits, first).after(buffer.codes_offset()),
        ]
    }
}
