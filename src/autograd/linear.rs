//! The product with a weight matrix, which is held as 16-bit integers. All hooks attach here.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rayon::prelude::*;

use super::norm::column_sums;
use super::{InputRounding, Tape, Var, Vector};
use crate::error::Result;
use crate::numeric::functions::dot;
use crate::numeric::least_common_multiple;
use crate::numeric::matrix::{Matrix, View, add_multiple, add_product, stretches};
use crate::numeric::simd::dispatch;
use crate::numeric::vectors::Vectors;

/// The weight rows of a slab and the tokens of a band. Their products fit the L2 cache.
const SLAB: usize = 256;
const BAND: usize = 128;

/// One product of a weight matrix with its input.
pub(crate) struct Matmul {
    /// The weight's index among the model's tensors.
    pub tensor: usize,
    /// Which matrix of a stacked tensor: an expert, or a head of latent attention.
    pub matrix: usize,
    /// `[tokens, columns]`, after any online rotation.
    pub input: Arc<Matrix>,
    pub backward: Arc<OnceLock<Backward>>,
}

/// What the backward pass found at a product's output.
pub(crate) struct Backward {
    /// For each token, Σ g[row]²·‖W[row]‖² of the gradient g: the diagonal Fisher information,
    /// weighted by the rows' squared norms.
    pub fisher: Vec<f32>,
    /// `[tokens, rows]`, if the matrix keeps it.
    pub gradient: Option<Matrix>,
}

/// An orthogonal map of rows, which a runtime applies to a matrix's input.
pub(crate) trait Orthogonal: Send + Sync {
    fn apply(&self, rows: &mut Matrix);
    fn invert(&self, rows: &mut Matrix);
}

pub(crate) struct LinearOptions<'a> {
    /// As in [`Matmul`].
    pub tensor: usize,
    pub matrix: usize,
    pub bias: Option<Vector>,
    pub rotation: Option<&'a dyn Orthogonal>,
    pub input_rounding: Option<InputRounding>,
    /// Whether to keep the transpose too, for a backward pass.
    pub backward: bool,
    pub keeps_gradient: bool,
    /// Whether to compute the first token at twice the precision. It has huge outliers, and an
    /// idle head attends to it alone, so its error would not average out of that head's importance.
    pub refine_first_token: bool,
}

/// One weight matrix in memory, or some of its rows.
pub(crate) struct Linear<'a> {
    options: LinearOptions<'a>,
    outputs: usize,
    slabs: Vec<Slab>,
}

struct Slab {
    rows: Vectors,
    /// The rounding error of `rows`, for the first token.
    remainder: Option<Vectors>,
    /// For a backward pass: the columns, and each row's squared norm.
    backward: Option<(Vectors, Vec<f32>)>,
}

impl Slab {
    fn of(rows: View<'_>, options: &LinearOptions<'_>) -> Self {
        let square = |row| dispatch!(simd => dot(simd, rows.row(row), rows.row(row)));
        let backward = (options.backward)
            .then(|| (Vectors::of_columns(rows), (0..rows.rows).map(square).collect()));
        let remainder = options.refine_first_token.then(|| Vectors::of_remainder(rows));
        Self { rows: Vectors::of(rows), remainder, backward }
    }
}

impl<'a> Linear<'a> {
    /// `read` computes some of the tensor's rows, and is cheapest for multiples of `row_multiple`.
    pub fn load(
        options: LinearOptions<'a>,
        rows: Range<usize>,
        row_multiple: usize,
        read: impl Fn(Range<usize>) -> Result<Matrix> + Sync,
    ) -> Result<Self> {
        let outputs = rows.len();
        let parts: Vec<_> = stretches(rows, least_common_multiple(SLAB, row_multiple)).collect();
        let slabs_of = |rows| {
            let Matrix { width, values } = read(rows)?;
            let slabs = values.chunks(SLAB * width);
            Ok(slabs.map(|rows| Slab::of(View::of(rows, width), &options)).collect())
        };
        let slabs: Vec<Result<Vec<_>>> = parts.into_par_iter().map(slabs_of).collect();
        let slabs = slabs.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
        Ok(Self { options, outputs, slabs })
    }

    fn forward(&self, input: &Matrix) -> Matrix {
        let mut out = Matrix::zeros(input.rows(), self.outputs);
        let bands = out.values.par_chunks_mut(BAND * self.outputs);
        bands.zip(input.values.par_chunks(BAND * input.width)).for_each(|(out, band)| {
            let rounded = self.options.input_rounding.map(|it| it.apply(band));
            let tokens = Vectors::of(View::of(rounded.as_deref().unwrap_or(band), input.width));
            let mut products = vec![0.0; band.len() / input.width * SLAB];
            for (slab, columns) in self.slabs.iter().zip(stretches(0..self.outputs, SLAB)) {
                tokens.add_dots(&slab.rows, &mut products, SLAB);
                for (out, products) in out.chunks_mut(self.outputs).zip(products.chunks_mut(SLAB)) {
                    out[columns.clone()].copy_from_slice(&products[..columns.len()]);
                    products.fill(0.0);
                }
            }
            if let Some(bias) = &self.options.bias {
                out.chunks_mut(self.outputs).for_each(|row| add_multiple(row, &bias.values, 1.0));
            }
        });
        if input.rows() > 0 {
            self.refine(View::of(input.row(0), input.width), out.row_mut(0));
        }
        out
    }

    /// Adds the first-order terms of both rounding errors to one token's output.
    fn refine(&self, input: View<'_>, out: &mut [f32]) {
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

    fn input_gradient(&self, gradient: &Matrix, width: usize) -> Matrix {
        let mut out = Matrix::zeros(gradient.rows(), width);
        let bands = out.values.par_chunks_mut(BAND * width);
        bands.zip(gradient.values.par_chunks(BAND * self.outputs)).for_each(|(out, band)| {
            for ((columns, _), rows) in self.backward_slabs().zip(stretches(0..self.outputs, SLAB))
            {
                Vectors::of(View::of(band, self.outputs).columns(rows))
                    .add_dots(columns, out, width);
            }
        });
        self.options.rotation.inspect(|rotation| rotation.invert(&mut out));
        out
    }

    fn fisher(&self, gradient: &[f32]) -> f32 {
        let of_slab = |((_, squares), gradient): (&(Vectors, Vec<f32>), &[f32])| {
            let weighted: Vec<_> =
                gradient.iter().zip(squares).map(|(value, square)| value * square).collect();
            dispatch!(simd => dot(simd, &weighted, gradient))
        };
        self.backward_slabs().zip(gradient.chunks(SLAB)).map(of_slab).sum()
    }
}

impl Matmul {
    /// Rotates the input, if the runtime would.
    pub fn new(tensor: usize, matrix: usize, x: &Var, rotation: Option<&dyn Orthogonal>) -> Self {
        let mut input = x.value.clone();
        rotation.inspect(|rotation| rotation.apply(Arc::make_mut(&mut input)));
        Self { tensor, matrix, input, backward: Arc::default() }
    }
}

impl<'a> Tape<'a> {
    /// x·Wᵀ + b.
    pub fn linear(&mut self, x: &Var, weight: &'a Linear<'_>) -> Var {
        let LinearOptions { tensor, matrix, rotation, ref bias, .. } = weight.options;
        let matmul = Matmul::new(tensor, matrix, x, rotation);
        let (input, backward) = (matmul.input.clone(), matmul.backward.clone());
        self.matmuls.push(matmul);
        self.weighted_step([x.step], weight.forward(&input), move |gradient, found| {
            let whole = || {
                let mut sum = Matrix::zeros(gradient.width, input.width);
                let transposed = gradient.view().transposed();
                add_product(&mut sum.values, input.width, transposed.view(), input.view(), 1.0);
                sum
            };
            if found.wants_matrices() {
                found.add(tensor, matrix, whole);
            }
            if let Some(bias) = bias {
                found.add(bias.tensor, matrix, || column_sums(&gradient.values, gradient.width));
            }
            let passed = weight.input_gradient(&gradient, input.width);
            let fisher = gradient.each_row().map(|row| weight.fisher(row)).collect();
            let gradient = weight.options.keeps_gradient.then_some(gradient);
            let _ = backward.set(Backward { fisher, gradient });
            [passed]
        })
    }
}
