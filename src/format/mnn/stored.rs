//! Decodes any dense or sparse IDST buffer into rows of a [`Grid`].

use std::ops::Range;

use super::bits::{stream_bytes, unpack};
use super::idst::{Description, SPARSE};
use super::sparse::background_level;
use crate::error::{Fault, Result, fault};
use crate::format::Extent;
use crate::format::cursor::Cursor;
use crate::numeric::least_common_multiple;
use crate::quant::{Grid, GroupScale, Scales};
use crate::tensor::Shape;

/// The number of entries between two recorded positions in a sparse buffer.
const WAYPOINT_ENTRIES: usize = 4096;

/// A validated buffer and its scales.
#[derive(Clone)]
pub(crate) struct StoredGrid {
    /// The smallest grid that holds its levels, with groups that stay within rows.
    pub grid: Grid,
    width: usize,
    /// The weights that share a scale in the file.
    group: usize,
    scales: Extent,
    /// The grid that describes the file's own scale array.
    scale_layout: Grid,
    /// Converts the file's scales to the grid's: the levels to shift the offset by, and
    /// `quantScale`.
    adjustment: (f32, f32),
    /// The buffer's levels, sorted as MNN's decoder sorts them.
    table: Vec<i8>,
    indexes: Extent,
    steps: Option<Steps>,
}

#[derive(Clone)]
struct Steps {
    stream: Extent,
    bits: u8,
    entries: usize,
    /// The position before every [`WAYPOINT_ENTRIES`]th entry.
    waypoints: Vec<usize>,
}

fn cut() -> Fault {
    fault!("its IDST buffer is cut short or corrupt")
}

impl StoredGrid {
    /// Reads how many weights a buffer holds.
    pub(super) fn weights(buffer: &Extent, wide: bool) -> Result<usize> {
        read_shape(&mut Cursor::new(buffer.bytes()), wide).ok_or_else(cut)
    }

    /// `shape` has as many weights as the buffer says, and `area` of them to an input channel.
    pub(super) fn parse(
        description: &Description,
        buffer: &Extent,
        scales: Extent,
        shape: &Shape,
        area: usize,
    ) -> Result<Self> {
        let (weights, width) = (shape.elements(), shape.width());
        let mut cursor = Cursor::new(buffer.bytes());
        read_shape(&mut cursor, description.shape_int32).ok_or_else(cut)?;
        let sparse = description.r#type == SPARSE;
        let steps = sparse.then(|| Steps::read(&mut cursor, buffer, weights)).transpose()?;
        let table = read_table(&mut cursor).ok_or_else(cut)?;
        let count = steps.as_ref().map_or(weights, |steps| steps.entries);
        let indexes = take(&mut cursor, buffer, stream_bytes(count, index_bits(&table)))?;

        let scale_layout = smallest_grid(description, &table, sparse)?;
        let group = group_length(scales.range.len(), scale_layout, weights)?;
        let adjustment = adjustment(description, scale_layout);
        let kept = if adjustment == (0.0, 1.0) { scale_layout.scales } else { Scales::F32 };
        let within_rows = group * width / least_common_multiple(group, width);
        let grid = Grid { scales: kept, ..scale_layout }.with_group(within_rows, width, area);
        Ok(Self { grid, width, group, scales, scale_layout, adjustment, table, indexes, steps })
    }

    /// The rows in the grid's tile form.
    pub fn rows(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        let (grid, width) = (self.grid, self.width);
        let levels = self.levels(rows.start * width..rows.end * width)?;
        let mut code_of = [None; 256];
        for (level, code) in grid.levels().into_iter().zip(0..=u8::MAX) {
            code_of[usize::from(level.cast_unsigned())] = Some(code);
        }
        let mut bytes = vec![0; rows.len() * grid.row_bytes(width)];
        let outputs = bytes.chunks_exact_mut(grid.row_bytes(width));
        for ((row, levels), output) in rows.zip(levels.chunks_exact(width)).zip(outputs) {
            let (scales, codes) = output.split_at_mut(grid.scale_bytes(width));
            for (index, column) in (0..width).step_by(grid.group(width)).enumerate() {
                grid.set_scale(scales, index, self.adjusted(self.scale_at(row * width + column)));
            }
            for (code, level) in codes.iter_mut().zip(levels) {
                *code = code_of[usize::from(level.cast_unsigned())].ok_or_else(off_table)?;
            }
        }
        Ok(bytes)
    }

    /// The file ranges that [`rows`](Self::rows) reads.
    pub fn extents(&self, rows: Range<usize>) -> Vec<Extent> {
        let span = rows.start * self.width..rows.end * self.width;
        let fields = |stream: &Extent, fields: Range<usize>, bits: u8| {
            stream.part(fields.start * usize::from(bits) / 8..stream_bytes(fields.end, bits))
        };
        let entries = self.steps.as_ref().map_or(span.clone(), |steps| steps.around(&span));
        let each = self.scale_layout.scale_bytes(1);
        let scales = span.start / self.group * each..span.end.div_ceil(self.group) * each;
        let steps =
            self.steps.iter().map(|steps| fields(&steps.stream, entries.clone(), steps.bits));
        let indexes = fields(&self.indexes, entries.clone(), index_bits(&self.table));
        steps.chain([indexes, self.scales.part(scales)]).collect()
    }

    fn scale_at(&self, position: usize) -> GroupScale {
        self.scale_layout.scale(self.scales.bytes(), position / self.group)
    }

    fn adjusted(&self, GroupScale { offset, scale }: GroupScale) -> GroupScale {
        let (steps, factor) = self.adjustment;
        let offset = if steps == 0.0 { offset } else { offset + steps * scale };
        GroupScale { offset: offset * factor, scale: scale * factor }
    }

    fn levels(&self, span: Range<usize>) -> Result<Vec<i8>> {
        let bits = index_bits(&self.table);
        let levels_from = |first| {
            let indexes = unpack(self.indexes.bytes(), bits, first);
            indexes.map(|index| self.table.get(usize::from(index)).copied().ok_or_else(off_table))
        };
        let Some(steps) = &self.steps else {
            return levels_from(span.start).take(span.len()).collect();
        };
        let mut levels = vec![0; span.len()];
        if !self.grid.symmetric {
            let group = self.grid.group(self.width);
            for (position, levels) in span.clone().step_by(group).zip(levels.chunks_mut(group)) {
                levels.fill(background_level(self.scale_at(position), bits) as i8);
            }
        }
        let entries = steps.around(&span);
        let mut position = steps.waypoints[entries.start / WAYPOINT_ENTRIES];
        let moves = unpack(steps.stream.bytes(), steps.bits, entries.start).take(entries.len());
        for (step, level) in moves.zip(levels_from(entries.start)) {
            position += usize::from(step);
            if span.contains(&position) {
                levels[position - span.start] = level?;
            }
        }
        Ok(levels)
    }
}

impl Steps {
    fn read(cursor: &mut Cursor<'_>, buffer: &Extent, weights: usize) -> Result<Self> {
        let entries = cursor.number::<u32>().ok_or_else(cut)? as usize;
        let bits = cursor.number().filter(|bits| (1..=8).contains(bits)).ok_or_else(cut)?;
        let stream = take(cursor, buffer, stream_bytes(entries, bits))?;
        let (mut position, mut waypoints) = (0, vec![0]);
        for (done, step) in (1..=entries).zip(unpack(stream.bytes(), bits, 0)) {
            position += usize::from(step);
            waypoints.extend(done.is_multiple_of(WAYPOINT_ENTRIES).then_some(position));
        }
        // Filler entries run to the end, which stops a corrupt shape from claiming unbounded
        // memory.
        if !(position + 1..=position + (1 << bits)).contains(&weights) {
            return Err(fault!(
                "its sparse entries end at {position}, but it has {weights} weights"
            ));
        }
        stream.release();
        Ok(Self { stream, bits, entries, waypoints })
    }

    /// Entries from a waypoint on, which include all those within `span`.
    fn around(&self, span: &Range<usize>) -> Range<usize> {
        let reaching = |position| self.waypoints.partition_point(|&before| before < position);
        let first = reaching(span.start).saturating_sub(1) * WAYPOINT_ENTRIES;
        first..(reaching(span.end) * WAYPOINT_ENTRIES).min(self.entries)
    }
}

fn off_table() -> Fault {
    fault!("its IDST buffer is corrupt: a code is not in its table")
}

fn take(cursor: &mut Cursor<'_>, buffer: &Extent, bytes: usize) -> Result<Extent> {
    let start = cursor.position();
    cursor.take(bytes).ok_or_else(cut)?;
    Ok(buffer.part(start..start + bytes))
}

/// The number of weights, which MNN counts in an i32.
fn read_shape(cursor: &mut Cursor<'_>, wide: bool) -> Option<usize> {
    let axes = cursor.number::<u8>().filter(|axes| (1..=4).contains(axes))?;
    let weights = (0..axes).try_fold(1i32, |weights, _| {
        let extent = if wide { cursor.number()? } else { cursor.number::<u16>()?.into() };
        weights.checked_mul(extent).filter(|&weights| weights > 0)
    });
    weights?.try_into().ok()
}

fn read_table(cursor: &mut Cursor<'_>) -> Option<Vec<i8>> {
    let count = usize::from(cursor.number::<u8>()?.wrapping_sub(1)) + 1;
    let mut table: Vec<i8> = bytemuck::cast_slice(cursor.take(count)?).into();
    table.sort_unstable();
    Some(table)
}

fn index_bits(table: &[i8]) -> u8 {
    table.len().next_power_of_two().ilog2().max(1) as u8
}

/// The grid with the fewest bits that holds the table, and one scale for each row. A sparse
/// buffer's background may be a level that its table lacks.
fn smallest_grid(description: &Description, table: &[i8], sparse: bool) -> Result<Grid> {
    let scales = match description.scale_storage {
        0 => Scales::F32,
        1 => Scales::F16,
        other => return Err(fault!("its scales have the unknown storage {other}")),
    };
    let grid =
        |bits| Grid { bits, block: None, area: 1, symmetric: description.read_type == 0, scales };
    let holds = |grid: &Grid| {
        let levels = grid.levels();
        table.iter().chain(sparse.then_some(&0)).all(|level| levels.contains(level))
    };
    Ok((index_bits(table)..8).map(grid).find(holds).unwrap_or(grid(8)))
}

fn group_length(scale_bytes: usize, layout: Grid, weights: usize) -> Result<usize> {
    let each = layout.scale_bytes(1);
    if !scale_bytes.is_multiple_of(each) || !weights.is_multiple_of(scale_bytes / each) {
        return Err(fault!("its {scale_bytes} bytes of scales do not fit its {weights} weights"));
    }
    Ok(weights / (scale_bytes / each))
}

/// A file's offset belongs to the level `aMin`, where 0 means −128 and any positive one 0.
fn adjustment(description: &Description, grid: Grid) -> (f32, f32) {
    let anchor = if description.a_min == 0 { -128 } else { description.a_min.min(0) };
    let steps = if grid.symmetric { 0.0 } else { f32::from(grid.levels()[0]) - anchor as f32 };
    (steps, description.quant_scale)
}
