//! Writes a quantized matrix as the tensors that compressed-tensors or MLX keep for it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use half::{bf16, f16};

use crate::error::Result;
use crate::flow::{Destination, Sink, Tile};
use crate::format::safetensors::{Dtype, TensorInfo, dtype};
use crate::quant::{GgmlType, Group, Loader, Numbers, Scheme, nearest_e4m3};
use crate::tensor::{Pieces, Shape};

/// The rows whose zero points share a word.
const ZERO_ROWS: usize = 8;

/// The tensors that stand for one weight: its codes, its scales, and perhaps a third.
pub(in crate::export) fn entries(
    scheme: Scheme,
    weight: &str,
    shape: &Shape,
) -> Vec<(String, Shape, Dtype)> {
    let (module, float) =
        (weight.trim_end_matches(".weight"), dtype(scheme.float).expect("it is a float"));
    let (stack, rows, width) =
        (&shape.extents()[..shape.extents().len() - 2], shape.matrix_rows(), shape.width());
    let (words, groups) = (width * scheme.bits() / 32, width / scheme.group_in(width));
    let of = |name: &str, extents: &[usize], dtype| {
        let shape = Shape::new([stack, extents].concat()).expect("it is no larger than the weight");
        (format!("{module}.{name}"), shape, dtype)
    };
    let scales = |dtype| of("weight_scale", &[rows, groups], dtype);
    let (packed, nibbles) = (
        of("weight_packed", &[rows, words], Dtype::I32),
        of("weight_packed", &[rows, width / 2], Dtype::U8),
    );
    let (stream, bytes) =
        (of("weight", &[rows, words], Dtype::U32), of("weight", &[rows, width], Dtype::F8_E4M3));
    match scheme.numbers {
        Numbers::Signed(_) => vec![packed, scales(float)],
        Numbers::ZeroPoint => {
            vec![
                packed,
                scales(float),
                of("weight_zero_point", &[rows / ZERO_ROWS, groups], Dtype::I32),
            ]
        }
        Numbers::Biased(_) => {
            vec![stream, of("scales", &[rows, groups], float), of("biases", &[rows, groups], float)]
        }
        Numbers::Fp8 => vec![bytes, scales(float)],
        Numbers::Fp8Block => {
            vec![bytes, of("weight_scale", &[rows.div_ceil(Scheme::BLOCK), groups], float)]
        }
        Numbers::Nvfp4 => {
            vec![nibbles, scales(Dtype::F8_E4M3), of("weight_global_scale", &[1], Dtype::F32)]
        }
        Numbers::Mxfp4 if scheme.loader == Loader::Mlx => {
            vec![stream, of("scales", &[rows, groups], Dtype::U8)]
        }
        Numbers::Mxfp4 => vec![nibbles, scales(Dtype::U8)],
    }
}

/// The weights of one module, or of a stack of experts. Several tensors may fill them.
pub(in crate::export) struct Packed {
    pub scheme: Scheme,
    pub destination: Destination,
    /// The [`entries`] of each weight.
    pub weights: Vec<Vec<TensorInfo>>,
    /// By their offset, the words of zero points that lack some rows, and how many zeros they have.
    pub zeros: Mutex<HashMap<usize, (Vec<u32>, usize)>>,
}

pub(in crate::export) struct Packer {
    pub packed: Arc<Packed>,
    pub pieces: Arc<Pieces>,
    pub region: Option<Range<u64>>,
}

/// Bytes, each with their offset in the file.
type Writes = Vec<(usize, Vec<u8>)>;

impl Sink for Packer {
    fn take(&self, rows: Range<usize>, tiles: &[&Tile<'_>]) -> Result<()> {
        let (scheme, width, mut writes) = (self.packed.scheme, tiles[0].width(), Writes::new());
        let (groups, codes): (Vec<_>, Vec<_>) = scheme.groups(tiles[0].bytes(), width).unzip();
        let (codes, size, mut done) = (codes.concat(), scheme.group_in(width), 0);
        for run in self.pieces.runs(rows.start * width..rows.end * width) {
            let entries = &self.packed.weights[run.part];
            let offset = entries[0].offset + run.start * scheme.bits() / 8;
            writes.push((offset, bit_stream(&codes[done..][..run.len], scheme.bits())));
            // The groups that start within the run.
            let stored = run.start.div_ceil(size)..(run.start + run.len).div_ceil(size);
            let own = &groups[done / size..][..stored.len()];
            self.packed.place_groups(entries, stored.start, own, &mut writes);
            done += run.len;
        }
        // Reordered rows or columns give many short runs, of which most have neighbours.
        writes.sort_by_key(|it| it.0);
        writes.dedup_by(|(offset, bytes), (start, kept)| {
            let follows = *offset == *start + kept.len();
            kept.extend(bytes.iter().filter(|_| follows));
            follows
        });
        let file = &self.packed.destination;
        writes.iter().try_for_each(|(offset, bytes)| file.write_at(*offset as u64, bytes))
    }

    fn region(&self) -> Option<Range<u64>> {
        self.region.clone()
    }
}

impl Packed {
    /// `groups` are those of a weight from its `first` on.
    fn place_groups(
        &self,
        entries: &[TensorInfo],
        first: usize,
        groups: &[Group],
        writes: &mut Writes,
    ) {
        let (across, size) = (entries[1].shape.width(), self.scheme.float.block_bytes());
        let floats =
            |number: fn(&Group) -> f32| floats(self.scheme.float, groups.iter().map(number));
        let scales = match self.scheme.numbers {
            Numbers::Nvfp4 => groups.iter().map(|it| nearest_e4m3(it.scale)).collect(),
            Numbers::Mxfp4 => groups.iter().map(|it| (it.scale.to_bits() >> 23) as u8).collect(),
            _ => floats(|it| it.scale),
        };
        match self.scheme.numbers {
            // A block's first row speaks for all, so that no byte is written twice.
            Numbers::Fp8Block => {
                let band = across * Scheme::BLOCK;
                for (at, scale) in
                    (first..).zip(scales.chunks(size)).filter(|it| it.0 % band < across)
                {
                    writes.push((
                        entries[1].offset + (at / band * across + at % band) * size,
                        scale.into(),
                    ));
                }
                return;
            }
            Numbers::Biased(_) => {
                writes.push((entries[2].offset + first * size, floats(|it| it.other)))
            }
            Numbers::Nvfp4 if first == 0 => {
                writes.push((entries[2].offset, groups[0].other.to_le_bytes().into()))
            }
            Numbers::ZeroPoint => self.place_zeros(&entries[2], first, groups, writes),
            _ => {}
        }
        writes.push((entries[1].offset + first * entries[1].dtype.bitsize() / 8, scales));
    }

    /// Zero points are packed down the columns, so a word waits for rows that other tiles may hold.
    fn place_zeros(&self, entry: &TensorInfo, first: usize, groups: &[Group], writes: &mut Writes) {
        let (across, mut open) =
            (entry.shape.width(), self.zeros.lock().expect("packing does not panic"));
        for (at, group) in (first..).zip(groups) {
            let (row, column) = (at / across, at % across);
            let offset = entry.offset + row / ZERO_ROWS * across * 4;
            let (words, count) = open.entry(offset).or_insert_with(|| (vec![0; across], 0));
            words[column] |= ((0.5 - group.other / group.scale) as u32) << (4 * (row % ZERO_ROWS));
            *count += 1;
            if *count == ZERO_ROWS * across {
                writes.push((offset, bytemuck::cast_slice(words).into()));
                open.remove(&offset);
            }
        }
    }
}

fn floats(kind: GgmlType, numbers: impl Iterator<Item = f32>) -> Vec<u8> {
    match kind {
        GgmlType::BF16 => numbers.flat_map(|it| bf16::from_f32(it).to_le_bytes()).collect(),
        GgmlType::F16 => numbers.flat_map(|it| f16::from_f32(it).to_le_bytes()).collect(),
        _ => numbers.flat_map(f32::to_le_bytes).collect(),
    }
}

/// Code i starts at bit i · `bits`, counted from the lowest. 8 divides the count of codes.
fn bit_stream(codes: &[u8], bits: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(codes.len() * bits / 8 + 8);
    for eight in codes.as_chunks::<8>().0 {
        let word = eight.iter().rev().fold(0, |word, &code| word << bits | u64::from(code));
        bytes.extend_from_slice(&word.to_le_bytes());
        bytes.truncate(bytes.len() - (8 - bits));
    }
    bytes
}
