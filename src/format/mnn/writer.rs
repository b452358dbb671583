//! Lays a tree out as a FlatBuffer: the structure first, then the large vectors.

use std::collections::BTreeMap;

use super::tree::{Field, Table};
use crate::format::Extent;

/// A longer vector is not copied into memory.
const LONGEST_SMALL: usize = 1024;

#[derive(Clone)]
pub(crate) enum Data {
    Bytes(Vec<u8>),
    Copy(Extent),
    /// Space for weights or scales, which the exporter's jobs write.
    Hole {
        id: usize,
        bytes: usize,
    },
}

impl Data {
    pub fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Copy(extent) => extent.range.len(),
            Self::Hole { bytes, .. } => *bytes,
        }
    }
}

/// A file to be written: its parts, each with its offset. Gaps are zeros.
#[derive(Default)]
pub(crate) struct Image {
    pub parts: Vec<(usize, Data)>,
    pub bytes: usize,
}

impl Image {
    /// Appends a part, and returns its offset.
    pub(super) fn push(&mut self, data: Data) -> usize {
        let offset = self.bytes;
        self.bytes += data.len();
        self.parts.push((offset, data));
        offset
    }
}

/// Offsets point only forward, so a table is written before what it holds.
pub(super) struct Writer {
    structure: Vec<u8>,
    vtables: BTreeMap<Vec<u16>, usize>,
    /// The slot, the bytes of an item and the data of each vector that comes after the structure.
    large: Vec<(usize, usize, Data)>,
}

impl Writer {
    /// Continues after these bytes: an older file, or 4 for the root's offset.
    pub fn after(bytes: &[u8]) -> Self {
        Self { structure: bytes.into(), vtables: BTreeMap::new(), large: Vec::new() }
    }

    pub fn patch(&mut self, position: usize, bytes: &[u8]) {
        self.structure[position..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Writes a field at `slot`: a scalar itself, or else the offset of where it is appended.
    pub fn put(&mut self, slot: usize, field: &Field) {
        match field {
            Field::Byte(byte) => self.patch(slot, &[*byte]),
            Field::Word(word) => self.patch(slot, word),
            Field::Vector(item, Data::Bytes(bytes)) => self.vector(slot, *item, bytes),
            Field::Vector(item, Data::Copy(data)) if data.range.len() <= LONGEST_SMALL => {
                self.vector(slot, *item, data.bytes());
            }
            Field::Vector(item, data) => self.large.push((slot, *item, data.clone())),
            Field::External(numbers) => self.vector(slot, 8, numbers.bytes()),
            Field::Text(text) => {
                self.vector(slot, 1, text.bytes());
                self.structure.push(0);
            }
            Field::Table(table) => self.table(slot, table),
            Field::List(items) => {
                self.vector(slot, 4, &vec![0; 4 * items.len()]);
                let first = self.structure.len() - 4 * items.len();
                (first..).step_by(4).zip(items).for_each(|(slot, item)| self.put(slot, item));
            }
        }
    }

    pub fn finish(mut self) -> Image {
        let mut image = Image { parts: Vec::new(), bytes: self.structure.len() };
        for (slot, item, data) in std::mem::take(&mut self.large) {
            image.bytes = vector_start(image.bytes, item);
            self.link(slot, image.bytes);
            image.push(Data::Bytes(word(data.len() / item).into()));
            image.push(data);
        }
        image.parts.push((0, Data::Bytes(self.structure)));
        image
    }

    fn link(&mut self, slot: usize, target: usize) {
        self.patch(slot, &word(target - slot));
    }

    fn vector(&mut self, slot: usize, item: usize, bytes: &[u8]) {
        let start = vector_start(self.structure.len(), item);
        self.structure.resize(start, 0);
        self.link(slot, start);
        self.structure.extend(word(bytes.len() / item));
        self.structure.extend(bytes);
    }

    fn table(&mut self, slot: usize, table: &Table) {
        let size = |field: &Field| if matches!(field, Field::Byte(_)) { 1 } else { 4 };
        let ids = table.fields.iter().map(|(id, _)| id + 1).max().unwrap_or(0);
        // A vtable holds its own size, the table's size, and then each field's offset.
        let mut vtable = vec![0; 2 + ids];
        (vtable[0], vtable[1]) = (2 * vtable.len() as u16, 4);
        for bytes in [4, 1] {
            for (id, _) in table.fields.iter().filter(|(_, field)| size(field) == bytes) {
                vtable[2 + id] = vtable[1];
                vtable[1] += bytes;
            }
        }
        let vtable_start = self.vtable(&vtable);
        let start = self.structure.len().next_multiple_of(4);
        self.structure.resize(start + usize::from(vtable[1]), 0);
        self.link(slot, start);
        self.patch(start, &word(start - vtable_start));
        for (id, field) in &table.fields {
            self.put(start + usize::from(vtable[2 + id]), field);
        }
    }

    /// Returns the position of a vtable. Tables with the same fields share one.
    fn vtable(&mut self, vtable: &[u16]) -> usize {
        *self.vtables.entry(vtable.into()).or_insert_with(|| {
            let start = self.structure.len().next_multiple_of(2);
            self.structure.resize(start, 0);
            self.structure.extend_from_slice(bytemuck::cast_slice(vtable));
            start
        })
    }
}

/// Where a vector's length goes, so that it and the items after it are aligned.
fn vector_start(end: usize, item: usize) -> usize {
    (end + 4).next_multiple_of(item.max(4)) - 4
}

/// Offsets have 32 bits. A file too large for them is refused before it is written.
fn word(number: usize) -> [u8; 4] {
    (number as u32).to_le_bytes()
}
