//! The stage's work on tiles: rounding, and measuring what that lost.

use std::ops::Range;

use super::choice::Choice;
use crate::error::{Result, fault};
use crate::flow::{Fact, Fold, Job, Map, Tile, finite, position};
use crate::model::{Rounding, Tensor};
use crate::quant::{Effort, Encoding, GgmlType, Importance, Loss, Overflow, Request, Weights};
use crate::tensor::Shape;

/// The tensor in its chosen type.
pub(super) fn apply(choice: &Choice<'_>, effort: Effort) -> Tensor {
    let Choice { tensor, encoding, fell_back_from, .. } = *choice;
    let (exact, reason) = (tensor.node.clone(), choice.reason.clone());
    let rows = Rows { shape: tensor.shape().clone(), importance: tensor.importance.clone() };
    if choice.is_copy() {
        let loss = Fact::known(Loss::default());
        let rounding =
            fell_back_from.map(|_| Rounding { exact: exact.clone(), loss, fell_back_from });
        let node = exact.map(encoding, CheckedCopy(rows.shape));
        return Tensor { node, rounding, reason, ..tensor.clone() };
    }
    let node = exact.map(encoding, Round { rows: rows.clone(), encoding, effort });
    let loss = Fact::fold(&tensor.name, vec![exact.clone(), node.clone()], rows);
    let rounding = Some(Rounding { exact, loss, fell_back_from });
    Tensor { node, rounding, reason, ..tensor.clone() }
}

/// The rows of a tensor and their importance. As a fold, it compares exact with rounded rows.
#[derive(Clone)]
struct Rows {
    shape: Shape,
    importance: Option<Fact<Importance>>,
}

impl Rows {
    fn by_expert(
        &self,
        rows: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, Option<Weights<'_>>)> {
        Importance::parts(self.importance.as_ref().map(Fact::get), &self.shape, rows)
    }
}

impl Fold for Rows {
    type Part = Loss;

    fn group(&self, rows: Range<usize>, values: &[&[f32]]) -> Result<Loss> {
        let mut loss = Loss::default();
        for (part, weights) in self.by_expert(rows) {
            loss +=
                Loss::of(&values[0][part.clone()], &values[1][part], self.shape.width(), weights);
        }
        Ok(loss)
    }

    fn merge(&self, total: &mut Loss, next: Loss) {
        *total += next;
    }

    fn needs(&self) -> Vec<Job> {
        self.importance.as_ref().map(Fact::needs).unwrap_or_default()
    }
}

struct Round {
    rows: Rows,
    encoding: Encoding,
    effort: Effort,
}

impl Map for Round {
    fn apply(&self, rows: Range<usize>, input: &Tile<'_>) -> Result<Tile<'static>> {
        let (shape, encoding) = (&self.rows.shape, self.encoding);
        let (width, row_bytes) = (shape.width(), encoding.row_bytes(shape.width()));
        let values = input.values();
        let mut bytes = vec![0; rows.len() * row_bytes];
        for (part, weights) in self.rows.by_expert(rows.clone()) {
            let request =
                Request { values: &values[part.clone()], width, weights, effort: self.effort };
            let bytes = &mut bytes[part.start / width * row_bytes..part.end / width * row_bytes];
            if let Err(Overflow(index)) = encoding.encode(request, bytes) {
                finite(shape, &rows, values)?;
                let position = position(shape, &rows, part.start + index);
                let fault =
                    fault!("{:e} at {position} is too large for {encoding}", request.values[index]);
                return Err(
                    fault.hint("give the tensor a rule with `type = \"keep\"` or `type = \"F32\"`")
                );
            }
        }
        Ok(Tile::encoded(encoding, width, bytes))
    }

    fn needs(&self) -> Vec<Job> {
        Fold::needs(&self.rows)
    }

    fn cost(&self) -> f32 {
        use GgmlType::*;
        let searching = match self.encoding {
            Encoding::Ggml(F32 | F16 | BF16) => return 0.3,
            Encoding::Ggml(Q8_0 | Q1_0) => 1.0,
            Encoding::Ggml(IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S) => 20.0,
            _ => 3.0,
        };
        match self.effort {
            Effort::Fast => searching * 0.6,
            Effort::Default => searching,
            Effort::Max => searching * 3.0,
        }
    }
}

/// Passes the bytes on, so that a NaN is refused whether or not its tensor changes type.
struct CheckedCopy(Shape);

impl Map for CheckedCopy {
    fn is_copy(&self) -> bool {
        true
    }

    fn apply(&self, rows: Range<usize>, input: &Tile<'_>) -> Result<Tile<'static>> {
        finite(&self.0, &rows, input.values())?;
        Ok(Tile::encoded(input.encoding(), input.width(), input.bytes().to_vec()))
    }
}
