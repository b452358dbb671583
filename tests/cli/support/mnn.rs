//! Builds small float MNN models.

use super::Random;

#[derive(Clone)]
enum Field {
    /// A scalar. Its low byte comes first, so it serves for a byte too.
    Number(i32),
    /// Its number of items, and their bytes.
    Vector(usize, Vec<u8>),
    Table(Vec<(usize, Field)>),
    Tables(Vec<Field>),
}

fn vector<T: bytemuck::Pod>(items: &[T]) -> Field {
    Field::Vector(items.len(), bytemuck::cast_slice(items).into())
}

fn put(file: &mut Vec<u8>, slot: usize, field: &Field) {
    let mut append = |before: &[u8], head: usize, body: &[u8]| {
        file.resize((file.len() + before.len() + 4).next_multiple_of(8) - before.len() - 4, 0);
        file.extend(before);
        let start = file.len();
        file[slot..][..4].copy_from_slice(&((start - slot) as u32).to_le_bytes());
        file.extend([&(head as u32).to_le_bytes(), body].concat());
        start + 4
    };
    match field {
        Field::Number(number) => file[slot..][..4].copy_from_slice(&number.to_le_bytes()),
        Field::Vector(items, bytes) => drop(append(&[], *items, bytes)),
        Field::Tables(tables) => {
            let first = append(&[], tables.len(), &vec![0; 4 * tables.len()]);
            (first..).step_by(4).zip(tables).for_each(|(slot, table)| put(file, slot, table));
        }
        Field::Table(fields) => {
            let mut vtable = [0u16; 22];
            (vtable[0], vtable[1]) = (44, 4 + 4 * fields.len() as u16);
            (4..).step_by(4).zip(fields).for_each(|(offset, (id, _))| vtable[2 + id] = offset);
            let first = append(bytemuck::cast_slice(&vtable), 44, &vec![0; 4 * fields.len()]);
            (first..).step_by(4).zip(fields).for_each(|(slot, (_, field))| put(file, slot, field));
        }
    }
}

#[derive(Default)]
pub struct Mnn {
    external: bool,
    ops: Vec<Field>,
    subgraph_ops: Vec<Field>,
    pub weight_file: Vec<u8>,
}

impl Mnn {
    pub fn new(external: bool) -> Self {
        Self { external, ..Self::default() }
    }

    /// The fields of arrays that are inline at these ids, or else external at id `external`.
    fn arrays(&mut self, external: usize, arrays: &[(usize, &[f32])]) -> Vec<(usize, Field)> {
        if !self.external {
            return arrays.iter().map(|(id, values)| (*id, vector(values))).collect();
        }
        let mut numbers = vec![self.weight_file.len() as i64];
        for (_, values) in arrays {
            numbers.push(4 * values.len() as i64);
            self.weight_file.extend(bytemuck::cast_slice(values));
        }
        vec![(external, vector(&numbers))]
    }

    fn op(
        &mut self,
        name: &str,
        kind: i32,
        parameter: i32,
        fields: Vec<(usize, Field)>,
    ) -> &mut Self {
        self.ops.push(Field::Table(vec![
            (1, Field::Number(parameter)),
            (2, Field::Table(fields)),
            (3, vector(name.as_bytes())),
            (5, Field::Number(kind)),
        ]));
        self
    }

    /// A convolution with a square kernel.
    pub fn convolution(
        &mut self,
        name: &str,
        outputs: usize,
        kernel: i32,
        weights: &[f32],
    ) -> &mut Self {
        let mut fields = self.arrays(6, &[(1, weights), (2, &Random(7).weights(outputs, 1.0))]);
        let common = [(2, kernel), (3, kernel), (10, outputs as i32)];
        fields.push((0, Field::Table(common.map(|(id, size)| (id, Field::Number(size))).into())));
        self.op(name, 12, 9, fields)
    }

    pub fn constant(&mut self, name: &str, shape: [i32; 2], values: &[f32]) -> &mut Self {
        let mut fields = self.arrays(9, &[(7, values)]);
        fields.push((0, vector(&shape)));
        self.op(name, 11, 7, fields)
    }

    /// An op whose parameter is a table that no MNN has, with data of its own.
    pub fn unknown(&mut self, values: &[f32]) -> &mut Self {
        let fields = if values.is_empty() { Vec::new() } else { self.arrays(1, &[(0, values)]) };
        self.op("novel", 999, 250, fields)
    }

    pub fn move_last_into_a_subgraph(&mut self) -> &mut Self {
        self.subgraph_ops.extend(self.ops.pop());
        self
    }

    pub fn graph(&self) -> Vec<u8> {
        let subgraph = Field::Table(vec![(4, Field::Tables(self.subgraph_ops.clone()))]);
        let net = vec![(10, Field::Tables(vec![subgraph])), (3, Field::Tables(self.ops.clone()))];
        let mut file = vec![0; 4];
        put(&mut file, 0, &Field::Table(net));
        file
    }
}
