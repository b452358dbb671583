//! What turns a sequence's last states into one embedding, or into a reranker's scores.

use super::{Hparams, Param, Pass, Presence};
use crate::autograd::Var;
use crate::error::Result;
use crate::format::gguf::{Array, Value};

/// The matrix that gives a reranker's scores.
pub(crate) const CLASSIFIER: &str = "cls.output.weight";

pub(crate) struct Pooling {
    tokens: Tokens,
    /// A dense layer with tanh, if the model has it, and the matrix of the scores.
    pub(super) classifier: Vec<Param>,
}

enum Tokens {
    Mean,
    First,
    Last,
}

impl Pooling {
    /// GGUF's `pooling_type` for a reranker.
    pub const RANK: usize = 4;

    /// Absent for a model that predicts tokens. An encoder that states none takes the mean.
    pub(super) fn new(hp: &Hparams<'_>, is_encoder: bool) -> Result<Option<Self>> {
        let (root, n_embd) = (hp.root(), hp.n_embd);
        let usual = if root.has("cls.output") { Self::RANK } else { usize::from(is_encoder) };
        let kind = hp.count_or("pooling_type", usual)?;
        let tokens = match kind {
            0 => return Ok(None),
            1 => Tokens::Mean,
            2 => Tokens::First,
            Self::RANK if is_encoder => Tokens::First,
            3 | Self::RANK => Tokens::Last,
            _ => return Err(hp.unusable("pooling_type")),
        };
        let labels = match hp.get("classifier.output_labels").and_then(Value::as_array) {
            Some(Array::String(labels)) => labels.len(),
            _ => 1,
        };
        let dense = root.has("cls").then(|| root.matrix("cls", "", &[n_embd, n_embd]));
        let scores =
            root.has("cls.output").then(|| root.matrix("cls.output", "", &[labels, n_embd]));
        let classifier = dense.into_iter().chain(scores).map(|it| it.with_bias(Presence::Optional));
        Ok(Some(Self { tokens, classifier: classifier.collect() }))
    }

    pub fn gives_scores(&self) -> bool {
        !self.classifier.is_empty()
    }

    /// One row for the whole sequence.
    pub(super) fn forward(&self, pass: &mut Pass<'_>, states: &Var) -> Var {
        let (tokens, width) = (states.rows(), states.width);
        let pooled = match self.tokens {
            Tokens::First => pass.gather(states, vec![0]),
            Tokens::Last => pass.gather(states, vec![tokens - 1]),
            Tokens::Mean => {
                let all = pass.reshape(states, tokens * width);
                let sum = pass.sum_into(&all, width, |at| at % width);
                pass.scale(sum, 1.0 / tokens as f32)
            }
        };
        self.classifier.iter().fold(pooled, |value, matrix| {
            let value = pass.matmul(matrix, &value);
            if matrix.name == CLASSIFIER { value } else { pass.softcap(&value, 1.0) }
        })
    }
}
