//! An operation that is computed off the tape, for many tapes at once.

use std::sync::{Arc, OnceLock};

use super::{Tape, Var};
use crate::numeric::matrix::Matrix;

/// It takes two backward passes: one finds the gradient at its value, and the other carries on from
/// the gradients at its inputs.
pub(crate) struct Detour {
    pub value: Arc<Matrix>,
    pub at_value: OnceLock<Matrix>,
    pub at_inputs: Option<[Matrix; 2]>,
}

impl Detour {
    pub fn new(value: Matrix) -> Self {
        Self { value: value.into(), at_value: OnceLock::new(), at_inputs: None }
    }
}

impl<'a> Tape<'a> {
    pub fn detour(&mut self, inputs: [&Var; 2], detour: &'a Detour) -> Var {
        let shapes = inputs.map(|input| (input.rows(), input.width));
        self.step(inputs, detour.value.clone(), move |gradient| {
            detour.at_inputs.clone().unwrap_or_else(|| {
                let _ = detour.at_value.set(gradient);
                shapes.map(|(rows, width)| Matrix::zeros(rows, width))
            })
        })
    }
}
