//! A FlatBuffer as a tree that can be edited. Vectors stay in the mapped file.

use std::sync::Arc;

use bytemuck::Pod;

use super::schema::{self, Kind};
use super::writer::Data;
use crate::error::{Fault, Result, fault};
use crate::format::{Extent, InputFile};

/// The limit of FlatBuffers' own verifier, which MNN runs.
const MAX_DEPTH: usize = 64;
/// The limit on tables, vectors and strings together. It bounds the tree's memory.
const MAX_OBJECTS: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct Table {
    pub name: &'static str,
    /// The fields that are present, with their ids.
    pub fields: Vec<(usize, Field)>,
    /// The position in the source of the offset that points to this table.
    pub slot: usize,
    /// Whether the schema describes all that it holds, however deep.
    pub known: bool,
}

#[derive(Clone)]
pub(super) enum Field {
    Byte(u8),
    Word([u8; 4]),
    /// A vector of scalars: the size of one item, and the data.
    Vector(usize, Data),
    Text(Extent),
    External(Extent),
    Table(Table),
    /// A vector of strings or tables.
    List(Vec<Field>),
}

impl Table {
    pub fn new(name: &'static str, fields: Vec<(usize, Field)>) -> Self {
        Self { name, fields, slot: 0, known: true }
    }

    pub fn get(&self, id: usize) -> Option<&Field> {
        self.fields.iter().find(|(found, _)| *found == id).map(|(_, field)| field)
    }

    pub fn byte(&self, id: usize) -> u8 {
        if let Some(Field::Byte(byte)) = self.get(id) { *byte } else { 0 }
    }

    pub fn word<T: Pod>(&self, id: usize) -> Option<T> {
        if let Field::Word(word) = self.get(id)? { Some(bytemuck::cast(*word)) } else { None }
    }

    /// The bytes of a vector or a text, unless it is empty.
    pub fn data(&self, id: usize) -> Option<&Extent> {
        match self.get(id)? {
            Field::Vector(_, Data::Copy(data)) | Field::Text(data) | Field::External(data) => {
                Some(data).filter(|data| !data.range.is_empty())
            }
            _ => None,
        }
    }

    pub fn table(&self, id: usize) -> Option<&Self> {
        self.get(id)?.table()
    }

    pub fn tables(&self, id: usize) -> impl Iterator<Item = &Self> {
        let list = if let Some(Field::List(list)) = self.get(id) { &list[..] } else { &[] };
        list.iter().filter_map(Field::table)
    }
}

impl Field {
    pub fn word<T: Pod>(number: T) -> Self {
        Self::Word(bytemuck::cast(number))
    }

    fn table(&self) -> Option<&Table> {
        if let Self::Table(table) = self { Some(table) } else { None }
    }
}

/// The root table, and the first thing in it that the schema does not describe.
pub(super) fn parse(file: &Arc<InputFile>) -> Result<(Table, Option<String>)> {
    let mut parser = Parser { file, objects: 0, depth: 0, unknown: 0, first_unknown: None };
    let root = parser.table(0, "Net")?;
    Ok((root, parser.first_unknown))
}

struct Parser<'a> {
    file: &'a Arc<InputFile>,
    objects: usize,
    depth: usize,
    /// How many fields the schema did not describe.
    unknown: usize,
    first_unknown: Option<String>,
}

impl Parser<'_> {
    fn outside(&self) -> Fault {
        let bytes = self.file.bytes().len();
        fault!(
            "the file is cut short, corrupt or not an MNN model: it points outside its {bytes} bytes"
        )
    }

    fn number<T: Pod>(&self, position: usize) -> Result<T> {
        let bytes = self.file.bytes().get(position..position + size_of::<T>());
        bytes.map(bytemuck::pod_read_unaligned).ok_or_else(|| self.outside())
    }

    /// Where the offset at `slot` leads.
    fn follow(&mut self, slot: usize) -> Result<usize> {
        self.objects += 1;
        if self.objects > MAX_OBJECTS {
            return Err(fault!("the graph is over the limit of {MAX_OBJECTS} objects"));
        }
        match self.number::<u32>(slot)? {
            0 => Err(fault!(
                "the file is corrupt or not an MNN model: the offset at byte {slot} is 0"
            )),
            offset => Ok(slot + offset as usize),
        }
    }

    fn vector(&mut self, slot: usize, item_bytes: usize) -> Result<Extent> {
        let start = self.follow(slot)? + 4;
        let end = start + self.number::<u32>(start - 4)? as usize * item_bytes;
        if end > self.file.bytes().len() {
            return Err(self.outside());
        }
        Ok(Extent { file: self.file.clone(), range: start..end })
    }

    fn list(&mut self, slot: usize, item: Kind) -> Result<Field> {
        let slots = self.vector(slot, 4)?.range.step_by(4);
        slots.map(|slot| self.field(slot, item)).collect::<Result<_>>().map(Field::List)
    }

    fn field(&mut self, slot: usize, kind: Kind) -> Result<Field> {
        Ok(match kind {
            Kind::Scalar(1) => Field::Byte(self.number(slot)?),
            Kind::Scalar(_) | Kind::Union => Field::Word(self.number(slot)?),
            Kind::Scalars(bytes) => Field::Vector(bytes, Data::Copy(self.vector(slot, bytes)?)),
            Kind::Text => Field::Text(self.vector(slot, 1)?),
            Kind::Texts => self.list(slot, Kind::Text)?,
            Kind::Table(name) => Field::Table(self.table(slot, name)?),
            Kind::Tables(name) => self.list(slot, Kind::Table(name))?,
            Kind::External => Field::External(self.vector(slot, 8)?),
        })
    }

    /// The ids and positions of the fields that the table at `position` has.
    fn slots(&self, position: usize) -> Result<Vec<(usize, usize)>> {
        /// This is far more fields than any table has, and few enough to scan for a million tables.
        const MAX_FIELDS: usize = 256;
        let vtable = position.checked_add_signed(-(self.number::<i32>(position)? as isize));
        let vtable = vtable.ok_or_else(|| self.outside())?;
        let fields = (usize::from(self.number::<u16>(vtable)?) / 2).saturating_sub(2);
        if fields > MAX_FIELDS {
            return Err(fault!(
                "the file is corrupt or not an MNN model: a table has {fields} fields"
            ));
        }
        let mut slots = Vec::new();
        for id in 0..fields {
            let offset = usize::from(self.number::<u16>(vtable + 4 + 2 * id)?);
            slots.extend((offset > 0).then_some((id, position + offset)));
        }
        Ok(slots)
    }

    fn table(&mut self, slot: usize, name: &'static str) -> Result<Table> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(fault!("its tables are nested deeper than the limit of {MAX_DEPTH}"));
        }
        let (position, unknown_before) = (self.follow(slot)?, self.unknown);
        let mut table = Table { slot, ..Table::new(name, Vec::new()) };
        for (id, slot) in self.slots(position)? {
            match kind_of(&table, id) {
                Ok(kind) => table.fields.push((id, self.field(slot, kind)?)),
                Err(unknown) => {
                    self.unknown += 1;
                    self.first_unknown.get_or_insert(unknown);
                }
            }
        }
        self.depth -= 1;
        Ok(Table { known: self.unknown == unknown_before, ..table })
    }
}

/// The kind of the next field of a table, or else what to call it.
fn kind_of(table: &Table, id: usize) -> Result<Kind, String> {
    match schema::fields(table.name).get(id) {
        Some(Kind::Union) => {
            let member = table.byte(id - 1);
            schema::member(member).map(Kind::Table).ok_or_else(|| format!("op parameter {member}"))
        }
        Some(kind) => Ok(*kind),
        None => Err(format!("field {id} of table `{}`", table.name)),
    }
}
