//! Where a GGUF tensor's values lie in a checkpoint's tensor.

use crate::tensor::Strided;

/// The checkpoint's tensor is a stack of matrices. GGUF's takes some rows and columns of each.
#[derive(Clone)]
pub(crate) struct Layout {
    /// The shape that the checkpoint's tensor must have, apart from axes of length 1.
    pub stored: Vec<usize>,
    pub matrices: usize,
    /// The stored rows and columns of a matrix, counted after any transposition.
    height: usize,
    width: usize,
    rows: Vec<Strided>,
    columns: Strided,
    is_transposed: bool,
}

impl Layout {
    /// The checkpoint has the same values in the same order.
    pub fn same(shape: &[usize]) -> Self {
        let mut axes = shape.iter().copied().rev();
        let (width, height) = (axes.next().unwrap_or(1), axes.next().unwrap_or(1));
        Self {
            stored: shape.into(),
            matrices: axes.product(),
            height,
            width,
            rows: vec![(0..height).into()],
            columns: (0..width).into(),
            is_transposed: false,
        }
    }

    /// Takes these of `height` stored rows.
    pub fn rows(self, height: usize, rows: impl IntoIterator<Item = Strided>) -> Self {
        Self { height, rows: rows.into_iter().collect(), ..self }.with_its_shape()
    }

    /// Takes these of `width` stored columns, or of a vector's values.
    pub fn columns(self, width: usize, columns: Strided) -> Self {
        Self { width, columns, ..self }.with_its_shape()
    }

    /// Takes one of `parts` equal stretches of rows.
    pub fn part(self, part: usize, parts: usize) -> Self {
        let height = self.height;
        self.rows(parts * height, [(part * height..(part + 1) * height).into()])
    }

    /// Takes every second row.
    pub fn alternate(self, first: usize) -> Self {
        let height = self.height;
        self.rows(2 * height, [Strided::new(first, &[(height, 2)])])
    }

    /// Rows go from transformers' NeoX order to the interleaved order of rope, head by head.
    pub fn permuted(self, head_dim: usize) -> Self {
        let (height, half) = (self.height, head_dim / 2);
        self.rows(height, [Strided::new(0, &[(height / head_dim, head_dim), (half, 1), (2, half)])])
    }

    /// The checkpoint has one row per input.
    pub fn transposed(self) -> Self {
        Self { is_transposed: true, ..self }.with_its_shape()
    }

    /// For a checkpoint that divides the same values among other axes. This comes last.
    pub fn stored_as(self, shape: &[usize]) -> Self {
        Self { stored: shape.into(), ..self }
    }

    fn with_its_shape(self) -> Self {
        let mut stored = vec![self.matrices, self.height, self.width];
        if self.is_transposed {
            stored.swap(1, 2);
        }
        stored.retain(|&extent| extent != 1);
        Self { stored, ..self }
    }

    /// The layout of the bias, whose values go with the rows.
    pub fn of_bias(&self) -> Self {
        Self { is_transposed: false, ..self.clone() }.columns(1, (0..1).into())
    }

    /// The layout of one matrix that is stored by itself.
    pub fn of_one_matrix(&self) -> Self {
        Self { matrices: 1, ..self.clone() }.with_its_shape()
    }

    /// Views of the stored values, which take turns for each matrix.
    pub fn views(&self) -> Vec<Strided> {
        let (row_step, column_step) =
            if self.is_transposed { (1, self.height) } else { (self.width, 1) };
        let columns = self.columns.around(column_step, &(0..1).into());
        let matrices = Strided::from(0..self.matrices);
        let view = |rows: &Strided| {
            matrices.around(self.height * self.width, &rows.around(row_step, &columns))
        };
        self.rows.iter().map(view).collect()
    }
}
