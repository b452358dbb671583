//! The fields of MNN's tables, from `tables.txt`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Scalar(usize),
    Scalars(usize),
    Text,
    Texts,
    Table(&'static str),
    Tables(&'static str),
    /// A table, whose id is in the field before.
    Union,
    External,
}

#[derive(Default)]
struct Schema {
    fields: BTreeMap<&'static str, Vec<Kind>>,
    members: BTreeMap<u8, &'static str>,
}

static SCHEMA: LazyLock<Schema> = LazyLock::new(|| {
    let mut schema = Schema::default();
    for line in include_str!("tables.txt").lines().filter(|line| !line.starts_with('#')) {
        let words: Vec<_> = line.split(' ').collect();
        schema.members.extend(words[0].parse().map(|id: u8| (id, words[1])));
        schema.fields.insert(words[1], words[2..].iter().copied().map(kind).collect());
    }
    schema
});

fn kind(word: &'static str) -> Kind {
    let item = word.trim_matches(['[', ']']);
    match (item, item.parse(), item != word) {
        (_, Ok(bytes), false) => Kind::Scalar(bytes),
        (_, Ok(bytes), true) => Kind::Scalars(bytes),
        ("text", _, false) => Kind::Text,
        ("text", _, true) => Kind::Texts,
        ("union", ..) => Kind::Union,
        ("external", ..) => Kind::External,
        (_, _, false) => Kind::Table(item),
        (_, _, true) => Kind::Tables(item),
    }
}

pub(super) fn fields(table: &str) -> &'static [Kind] {
    &SCHEMA.fields[table]
}

/// The table of this id in the union of op parameters.
pub(super) fn member(id: u8) -> Option<&'static str> {
    SCHEMA.members.get(&id).copied()
}

/// The ids of the fields that pipe reads or writes, by table.
pub(super) mod net {
    pub const OPS: usize = 3;
    pub const SUBGRAPHS: usize = 10;
}

pub(super) mod subgraph {
    pub const OPS: usize = 4;
}

pub(super) mod op {
    pub const INPUTS: usize = 0;
    pub const MAIN: usize = 2;
    pub const NAME: usize = 3;
    pub const TYPE: usize = 5;
    pub const EXTERNAL_PATH: usize = 7;
}

pub(super) mod blob {
    pub const DIMS: usize = 0;
    pub const DATA_TYPE: usize = 2;
    pub const FLOATS: usize = 7;
    pub const EXTERNAL: usize = 9;
}

pub(super) mod convolution {
    pub const COMMON: usize = 0;
    pub const WEIGHT: usize = 1;
    pub const BIAS: usize = 2;
    pub const QUAN: usize = 3;
    pub const SYMMETRIC_QUAN: usize = 4;
    pub const SPARSE_PARAMETER: usize = 5;
    pub const EXTERNAL: usize = 6;
}

pub(super) mod common {
    pub const KERNEL_X: usize = 2;
    pub const KERNEL_Y: usize = 3;
    pub const OUTPUT_COUNT: usize = 10;
}

pub(super) mod quan {
    pub const BUFFER: usize = 0;
    pub const ALPHA: usize = 1;
    pub const TYPE: usize = 2;
    pub const QUANT_SCALE: usize = 4;
    pub const SCALE_IN: usize = 5;
    pub const BITS: usize = 7;
    pub const A_MIN: usize = 8;
    pub const READ_TYPE: usize = 9;
    pub const HAS_SCALE_INT: usize = 10;
    pub const SHAPE_INT32: usize = 11;
    pub const ALPHA_FP16: usize = 14;
    pub const SCALE_STORAGE: usize = 15;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_table_that_is_named_is_described() {
        for kind in SCHEMA.fields.values().flatten() {
            match kind {
                Kind::Table(name) | Kind::Tables(name) => assert!(SCHEMA.fields.contains_key(name)),
                Kind::Scalar(bytes) => {
                    assert!(matches!(bytes, 1 | 4), "the writer places only these")
                }
                _ => {}
            }
        }
        assert!(SCHEMA.members.keys().copied().eq(1..=102));
    }
}
