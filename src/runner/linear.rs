//! A matrix of the model, held as 16-bit integers.

use std::sync::{Arc, OnceLock};

use rayon::prelude::*;

use super::Network;
use super::tape::{Tape, Use, Var};
use crate::error::Result;
use crate::model::rotation::Spec;
use crate::numeric::functions::{ROUNDER, dot, peak};
use crate::numeric::least_common_multiple;
use crate::numeric::matrix::{Matrix, View, add_multiple, stretches};
use crate::numeric::simd::dispatch;
use crate::numeric::vectors::Vectors;
use crate::quant::Encoding;

/// The rows of a slab and the tokens of a band. Their products stay in the second cache.
const SLAB: usize = 256;
const BAND: usize = 128;

/// On a CPU, llama.cpp rounds the input of a quantized matrix to 8 bits, in blocks of this length.
pub(crate) fn activation_block(encoding: Encoding) -> Option<usize> {
    match encoding {
        Encoding::Ggml(kind) if kind.block() == 256 => Some(256),
        Encoding::Ggml(kind) if kind.is_quantized() => Some(32),
        _ => None,
    }
}

pub(super) struct Linear<'a> {
    tensor: usize,
    expert: usize,
    outputs: usize,
    slabs: Vec<Slab>,
    bias: Option<Vec<f32>>,
    rotation: Option<&'a Spec>,
    activation_block: Option<usize>,
}

struct Slab {
    rows: Vectors,
    /// What `rows` lack of the weights, for [`Linear::refine_first`].
    remainder: Option<Vectors>,
    /// For a gradient: its columns, and each row's squared length.
    backward: Option<(Vectors, Vec<f32>)>,
}

impl Slab {
    fn of(rows: View<'_>, backward: bool, refined: bool) -> Self {
        let square = |row| dispatch!(simd => dot(simd, rows.row(row), rows.row(row)));
        let backward = backward
            .then(|| (Vectors::of(rows.transposed().view()), (0..rows.rows).map(square).collect()));
        let remainder = refined.then(|| Vectors::of_remainder(rows));
        Self { rows: Vectors::of(rows), remainder, backward }
    }
}

impl<'a> Linear<'a> {
    pub fn load(network: &'a Network, index: usize, expert: usize, backward: bool) -> Result<Self> {
        let tensor = &network.model.tensors[index];
        let (outputs, width) = (tensor.shape().matrix_rows(), tensor.shape().width());
        let step = least_common_multiple(SLAB, tensor.node.row_multiple());
        let parts: Vec<_> = stretches(expert * outputs..(expert + 1) * outputs, step).collect();
        let activation_block = activation_block(tensor.node.encoding());
        let refined = !backward && activation_block.is_none() && index != network.head_index();
        let slabs_of = |rows| {
            let values = tensor.rows(rows)?.values;
            Ok(values
                .chunks(SLAB * width)
                .map(|rows| Slab::of(View::of(rows, width), backward, refined))
                .collect())
        };
        let slabs: Vec<Result<Vec<_>>> = parts.into_par_iter().map(slabs_of).collect();
        Ok(Self {
            tensor: index,
            expert,
            outputs,
            slabs: slabs.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect(),
            bias: network.vector(&tensor.name.replace(".weight", ".bias"))?,
            rotation: network.rotations.get(&tensor.name),
            activation_block,
        })
    }

    pub fn apply<'t>(&'t self, tape: &mut Tape<'t>, input: &Var) -> Var {
        let (seen, pull) = (rotated(&input.value, self.rotation), Arc::new(OnceLock::new()));
        let (product, width) = (self.times(&seen), input.width);
        tape.uses.push(Use {
            tensor: self.tensor,
            expert: self.expert,
            input: seen,
            pull: pull.clone(),
        });
        tape.step([input], product, move |gradient| {
            let _ = pull.set(gradient.each_row().map(|row| self.pull(row)).collect());
            [self.back(&gradient, width)]
        })
    }

    fn times(&self, input: &Matrix) -> Matrix {
        let mut out = Matrix::zeros(input.rows(), self.outputs);
        let bands = out.values.par_chunks_mut(BAND * self.outputs);
        bands.zip(input.values.par_chunks(BAND * input.width)).for_each(|(out, band)| {
            let rounded = self.activation_block.map(|block| rounded(band, block));
            let tokens = Vectors::of(View::of(rounded.as_deref().unwrap_or(band), input.width));
            let mut products = vec![0.0; band.len() / input.width * SLAB];
            for (slab, columns) in self.slabs.iter().zip(stretches(0..self.outputs, SLAB)) {
                tokens.add_dots(&slab.rows, &mut products, SLAB);
                for (out, products) in out.chunks_mut(self.outputs).zip(products.chunks_mut(SLAB)) {
                    out[columns.clone()].copy_from_slice(&products[..columns.len()]);
                    products.fill(0.0);
                }
            }
            if let Some(bias) = &self.bias {
                out.chunks_mut(self.outputs).for_each(|row| add_multiple(row, bias, 1.0));
            }
        });
        if input.rows() > 0 {
            self.refine_first(View::of(input.row(0), input.width), out.row_mut(0));
        }
        out
    }

    /// A chunk's first token has huge outliers, and an idle head attends to it alone. Its error
    /// would be the same for every token and so not average out of that head's importance.
    fn refine_first(&self, input: View<'_>, out: &mut [f32]) {
        let (token, token_remainder) = (Vectors::of(input), Vectors::of_remainder(input));
        for (slab, out) in self.slabs.iter().zip(out.chunks_mut(SLAB)) {
            let Some(remainder) = &slab.remainder else { return };
            token_remainder.add_dots(&slab.rows, out, SLAB);
            token.add_dots(remainder, out, SLAB);
        }
    }

    fn backward_slabs(&self) -> impl Iterator<Item = &(Vectors, Vec<f32>)> {
        self.slabs.iter().map(|slab| slab.backward.as_ref().expect("it was loaded for a gradient"))
    }

    fn back(&self, gradient: &Matrix, width: usize) -> Matrix {
        let mut out = Matrix::zeros(gradient.rows(), width);
        let bands = out.values.par_chunks_mut(BAND * width);
        bands.zip(gradient.values.par_chunks(BAND * self.outputs)).for_each(|(out, band)| {
            for ((columns, _), rows) in self.backward_slabs().zip(stretches(0..self.outputs, SLAB))
            {
                Vectors::of(View::of(band, self.outputs).columns(rows))
                    .add_dots(columns, out, width);
            }
        });
        self.rotation.inspect(|spec| spec.unrotate(&mut out.values));
        out
    }

    fn pull(&self, gradient: &[f32]) -> f32 {
        let of_slab = |((_, squares), gradient): (&(Vectors, Vec<f32>), &[f32])| {
            let weighted: Vec<_> =
                gradient.iter().zip(squares).map(|(value, square)| value * square).collect();
            dispatch!(simd => dot(simd, &weighted, gradient))
        };
        self.backward_slabs().zip(gradient.chunks(SLAB)).map(of_slab).sum()
    }
}

pub(super) fn rotated(input: &Arc<Matrix>, rotation: Option<&Spec>) -> Arc<Matrix> {
    let mut input = input.clone();
    rotation.inspect(|spec| spec.rotate(&mut Arc::make_mut(&mut input).values));
    input
}

fn rounded(values: &[f32], block: usize) -> Vec<f32> {
    let mut values = values.to_vec();
    dispatch!(simd => for block in values.chunks_mut(block) {
        let step = peak(simd, block) / 127.0;
        if step.is_normal() {
            let inverse = 1.0 / step;
            for value in block {
                *value = (*value * inverse + ROUNDER - ROUNDER) * step;
            }
        }
    });
    values
}
