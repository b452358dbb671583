//! `equalize`: scales up important input channels and scales down what produces them, as AWQ does.

use super::{Binder, Edge, Stage};
use crate::error::{Fault, Result, fault};
use crate::model::Model;
use crate::transform::equalize::equalize;

/// Rescales channels so that the important ones are rounded more finely. The model computes the
/// same, and runs anywhere. It needs importance.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Equalize {
    strength: Option<Strength>,
}

/// From 0, which changes nothing, to 1. By default "auto": for each input, the one that suits its
/// weights and the types that they get downstream.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(untagged)]
enum Strength {
    Number(#[schemars(range(min = 0, max = 1))] f64),
    /// "auto", or a number as text, which is what `--set` makes of a variable that is "auto".
    Text(String),
}

impl Equalize {
    /// `None` is "auto".
    fn strength(&self) -> Result<Option<f64>> {
        match &self.strength {
            None => Ok(None),
            Some(Strength::Number(number)) => Ok(Some(*number)),
            Some(Strength::Text(text)) if text == "auto" => Ok(None),
            Some(Strength::Text(text)) => match text.parse() {
                Ok(number @ 0.0..=1.0) => Ok(Some(number)),
                _ => Err(fault!("`{text}` is not a strength")
                    .hint("write \"auto\", or a number from 0 to 1")
                    .at("/strength")),
            },
        }
    }
}

impl Stage for Equalize {
    fn check(&self, input: Edge, faults: &mut Vec<Fault>) -> Edge {
        let misplaced = [
            (input.quantized, "the input is already quantized", "put `equalize` before `quantize`"),
            (
                !input.weighted,
                "`equalize` needs importance",
                "put a `calibrate` or `imatrix-weight` stage before it",
            ),
            (
                input.rotated_online,
                "an online rotation has mixed the channels",
                "put `equalize` before `rotate`",
            ),
        ];
        let first = misplaced.into_iter().find(|(holds, ..)| *holds);
        faults.extend(first.map(|(_, message, hint)| Fault::new(message).hint(hint).at("/input")));
        faults.extend(self.strength().err());
        Edge { transformed: true, ..input }
    }

    fn bind(&self, input: &Model, _: &mut Binder<'_>) -> Result<Model> {
        equalize(input, self.strength()?)
    }
}
