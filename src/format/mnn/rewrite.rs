//! Lays out a model with new weights for its convolutions, each inline or external as it was.
//!
//! A graph that the schema describes in full is copied, so no dead bytes remain. Any other keeps its
//! bytes, and the new tables are appended: that is cheap only when the old weights are external.

use std::collections::BTreeMap;
use std::ops::Range;

use super::convolution::Convolution;
use super::idst::{Buffer, HALVES};
use super::net::{Net, external_range, externals, has_own_file, is_in_use};
use super::schema::{convolution, quan};
use super::tree::{Field, Table};
use super::writer::{Data, Image, Writer};
use crate::error::{Result, fault};
use crate::format::Extent;
use crate::quant::Scales;

const CONVERT_AGAIN: &str = "convert the model with `--saveExternalData`";

/// How a convolution's weights are to be stored.
#[derive(Clone, Copy)]
pub(crate) enum Form {
    F32,
    F16,
    Idst(Buffer),
}

pub(crate) struct Layout {
    pub graph: Image,
    pub weight_file: Option<Image>,
    /// For each convolution, the offsets of its weights and of its scales, in the file that has them.
    pub places: Vec<[usize; 2]>,
}

impl Net {
    /// Takes a form for each convolution.
    pub fn lay_out(&self, forms: &[Form]) -> Result<Layout> {
        let mut editor = Editor::new(self, forms)?;
        let mut root = Field::Table(self.root.clone());
        editor.edit(&mut root)?;
        let graph = if self.unknown.is_none() { copied(&root) } else { editor.appended() }.finish();
        if graph.bytes > i32::MAX as usize {
            let fault =
                fault!("the model would have {} bytes, and MNN reads under 2 GiB", graph.bytes);
            return Err(fault.hint(CONVERT_AGAIN));
        }
        let mut places = vec![[0; 2]; forms.len()];
        for (offset, data) in graph.parts.iter().chain(&editor.weight_file.parts) {
            if let Data::Hole { id, .. } = data {
                places[id / 2][id % 2] = *offset;
            }
        }
        let weight_file = self.weight_file.as_ref().map(|_| editor.weight_file);
        Ok(Layout { graph, weight_file, places })
    }

    /// Whether a part of the weight file may belong to a table that the schema does not describe.
    fn has_unknown_owner(&self, weight_bytes: usize) -> Result<bool> {
        let ranges =
            externals(&self.root).into_iter().map(|numbers| external_range(numbers.bytes()));
        let mut ranges = ranges.collect::<Result<Vec<_>>>()?;
        ranges.sort_by_key(|range| range.start);
        let extend =
            |end: usize, range: &Range<usize>| (range.start <= end).then(|| end.max(range.end));
        Ok(self.unknown.is_some() && ranges.iter().try_fold(0, extend) != Some(weight_bytes))
    }
}

fn copied(root: &Field) -> Writer {
    let mut writer = Writer::after(&[0; 4]);
    writer.put(0, root);
    writer
}

struct Editor<'a> {
    net: &'a Net,
    forms: &'a [Form],
    /// The convolutions' indices, by their slots.
    convolutions: BTreeMap<usize, usize>,
    weight_file: Image,
    /// The old weight file is kept whole, so nothing in it moves.
    pinned: bool,
    /// The new offsets of the old ranges that are still in use.
    moved: BTreeMap<(usize, usize), usize>,
    /// The same edits by their positions in the old graph, for when they must be appended to it.
    new_tables: BTreeMap<usize, Field>,
    new_offsets: Vec<(usize, usize)>,
}

impl<'a> Editor<'a> {
    fn new(net: &'a Net, forms: &'a [Form]) -> Result<Self> {
        let any_inline = net.convolutions.iter().any(|convolution| !convolution.external);
        if let Some(unknown) = net.unknown.as_ref().filter(|_| any_inline) {
            return Err(fault!(
                "the graph has {unknown}, which is not in MNN 3.6.1's schema, so it cannot be \
                 copied without its old weights"
            )
            .hint(CONVERT_AGAIN));
        }
        let (mut weight_file, mut pinned) = (Image::default(), false);
        if let Some(file) = &net.weight_file
            && net.has_unknown_owner(file.bytes().len())?
        {
            weight_file
                .push(Data::Copy(Extent { file: file.clone(), range: 0..file.bytes().len() }));
            pinned = true;
        }
        let slots = net.convolutions.iter().map(|convolution| convolution.slot);
        let convolutions: BTreeMap<_, _> = slots.zip(0..).collect();
        let (moved, new_tables, new_offsets) = Default::default();
        Ok(Self { net, forms, convolutions, weight_file, pinned, moved, new_tables, new_offsets })
    }

    fn edit(&mut self, field: &mut Field) -> Result<()> {
        match field {
            Field::Table(table) if has_own_file(table) => {}
            Field::Table(table) => match self.convolutions.get(&table.slot) {
                Some(&index) => {
                    let slot = table.slot;
                    *field = Field::Table(self.convolution(index));
                    if self.new_tables.insert(slot, field.clone()).is_some() {
                        return Err(fault!(
                            "the graph lists op `{}` twice",
                            self.net.convolutions[index].op
                        ));
                    }
                }
                None => table.fields.iter_mut().try_for_each(|(_, field)| self.edit(field))?,
            },
            Field::List(items) => items.iter_mut().try_for_each(|item| self.edit(item))?,
            Field::External(numbers) if is_in_use(numbers) && !self.pinned => {
                let offset = self.relocate(external_range(numbers.bytes())?);
                self.new_offsets.push((numbers.range.start, offset));
                let numbers = [&(offset as u64).to_le_bytes(), &numbers.bytes()[8..]].concat();
                *field = Field::Vector(8, Data::Bytes(numbers));
            }
            _ => {}
        }
        Ok(())
    }

    fn relocate(&mut self, range: Range<usize>) -> usize {
        let file = self.net.weight_file.clone().expect("a graph with a range has a weight file");
        let copy = || self.weight_file.push(Data::Copy(Extent { file, range: range.clone() }));
        *self.moved.entry((range.start, range.end)).or_insert_with(copy)
    }

    fn appended(&self) -> Writer {
        let mut writer = Writer::after(self.net.file.bytes());
        for &(position, offset) in &self.new_offsets {
            writer.patch(position, &(offset as u64).to_le_bytes());
        }
        self.new_tables.iter().for_each(|(slot, table)| writer.put(*slot, table));
        writer
    }

    fn convolution(&mut self, index: usize) -> Table {
        let (Convolution { shape, external, bias, common, .. }, form) =
            (&self.net.convolutions[index], self.forms[index]);
        let [weights, scales] = form.bytes(shape.elements());
        let weights = Data::Hole { id: 2 * index, bytes: weights };
        let scales = Data::Hole { id: 2 * index + 1, bytes: scales };
        // A quantized op with no bias does not run.
        let bias = bias.clone().map_or_else(|| Data::Bytes(vec![0; 4 * shape.rows()]), Data::Copy);
        let (mut fields, mut quan) =
            (vec![(convolution::COMMON, Field::Table(common.clone()))], form.quan());
        match (&mut quan, external) {
            (None, false) => fields.extend([
                (convolution::WEIGHT, Field::Vector(4, weights)),
                (convolution::BIAS, Field::Vector(4, bias)),
            ]),
            (None, true) => fields.push(self.store([weights, bias])),
            (Some(quan), false) => {
                quan.push((quan::BUFFER, Field::Vector(1, weights)));
                quan.extend(form.scales_field(scales));
                fields.push((convolution::BIAS, Field::Vector(4, bias)));
            }
            (Some(_), true) => {
                fields.push(self.store([weights, scales, bias, Data::Bytes(Vec::new())]))
            }
        }
        fields.extend(
            quan.map(|quan| (convolution::QUAN, Field::Table(Table::new("IDSTQuan", quan)))),
        );
        Table::new("Convolution2D", fields)
    }

    /// Appends the parts to the weight file, and returns the field that finds them.
    fn store<const N: usize>(&mut self, parts: [Data; N]) -> (usize, Field) {
        let mut numbers = vec![self.weight_file.bytes as u64];
        for part in parts {
            numbers.push(part.len() as u64);
            self.weight_file.push(part);
        }
        (
            convolution::EXTERNAL,
            Field::Vector(8, Data::Bytes(bytemuck::cast_slice(&numbers).into())),
        )
    }
}

impl Form {
    /// The bytes of the weights and of the scales.
    pub fn bytes(self, weights: usize) -> [usize; 2] {
        match self {
            Self::F32 => [4 * weights, 0],
            Self::F16 => [2 * weights, 0],
            Self::Idst(buffer) => [buffer.bytes(), buffer.scale_bytes()],
        }
    }

    /// IDSTQuan's scalars. Zeros are its defaults and are left out, which older runtimes need.
    fn quan(self) -> Option<Vec<(usize, Field)>> {
        let description = match self {
            Self::F32 => return None,
            Self::F16 => return Some(vec![(quan::TYPE, Field::word(HALVES))]),
            Self::Idst(buffer) => buffer.description(),
        };
        let mut fields = vec![
            (quan::TYPE, Field::word(description.r#type)),
            (quan::QUANT_SCALE, Field::word(description.quant_scale)),
            (quan::BITS, Field::word(description.a_max_or_bits)),
            (quan::A_MIN, Field::word(description.a_min)),
            (quan::READ_TYPE, Field::word(description.read_type)),
            (quan::SHAPE_INT32, Field::Byte(description.shape_int32.into())),
            (quan::SCALE_STORAGE, Field::Byte(description.scale_storage)),
        ];
        fields.retain(|(_, field)| !matches!(field, Field::Byte(0) | Field::Word([0, 0, 0, 0])));
        Some(fields)
    }

    fn scales_field(self, data: Data) -> Option<(usize, Field)> {
        let Self::Idst(buffer) = self else { return None };
        let id = if buffer.grid.scales == Scales::F16 { quan::ALPHA_FP16 } else { quan::ALPHA };
        Some((id, Field::Vector(buffer.grid.scales.bytes(), data)))
    }
}
