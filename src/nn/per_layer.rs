//! Gemma's per-layer embeddings: each block gates a small vector of its own for each token.

use super::{
    Activation, Hparams, Kind, Layer, Lookup, Module, Norm, Normed, Param, Pass, Slot, Wiring,
};
use crate::autograd::Var;

/// Makes all blocks' vectors from a table and from the embedding, and leaves the stream as it is.
pub(crate) struct PerLayerInputs {
    table: Param,
    projection: Param,
    norm: Norm,
    slot: Slot,
    size: usize,
}

impl PerLayerInputs {
    pub fn new(hp: &Hparams<'_>, size: usize) -> Self {
        let (root, slot) = (hp.root(), hp.slot(hp.n_layers * size));
        let shape = [hp.n_vocab, slot.len()];
        let table =
            root.param(Kind::Table, "per_layer_token_embd", "embed_tokens_per_layer", &shape);
        let shape = [slot.len(), hp.n_embd];
        Self {
            table: Param { lookup: Some(Lookup { slot: slot.clone(), hash: None }), ..table },
            projection: root.matrix("per_layer_model_proj", "per_layer_model_projection", &shape),
            norm: Norm::new(root, "per_layer_proj_norm", "per_layer_projection_norm", size),
            slot,
            size,
        }
    }

    /// The module that adds a block's vector to the stream.
    pub fn gate(&self, layer: Layer<'_>) -> Normed {
        let (first, size) = (self.slot.start + layer.index() * self.size, self.size);
        let gate = Gate {
            gate: layer.matrix("inp_gate", "per_layer_input_gate", &[size, layer.n_embd]),
            output: layer.matrix("proj", "per_layer_projection", &[layer.n_embd, size]),
            slot: first..first + size,
        };
        Normed::new(None, gate, Some(layer.stream_norm("post_norm", "post_per_layer_input_norm")))
    }
}

impl Module for PerLayerInputs {
    fn params(&self) -> Vec<&Param> {
        [&self.table, &self.projection].into_iter().chain(self.norm.params()).collect()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        let (rows, projected) = (pass.read(&self.slot), pass.matmul(&self.projection, input));
        let rows = pass.scale(rows, (self.size as f32).sqrt());
        let projected = pass.scale(projected, 1.0 / (input.width as f32).sqrt());
        let projected = self.norm.forward(pass, &projected);
        let sum = pass.add(&rows, &projected);
        let vectors = pass.scale(sum, std::f32::consts::FRAC_1_SQRT_2);
        pass.write(&self.slot, vectors);
        input.clone()
    }

    fn wiring(&self) -> Wiring<'_> {
        Wiring { readers: vec![&self.projection], ..Wiring::default() }
    }
}

struct Gate {
    gate: Param,
    output: Param,
    slot: Slot,
}

impl Module for Gate {
    fn params(&self) -> Vec<&Param> {
        vec![&self.gate, &self.output]
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        let (gate, vector) = (pass.matmul(&self.gate, input), pass.read(&self.slot));
        let gate = pass.activate(&gate, Activation::Gelu);
        let gated = pass.mul(&gate, &vector);
        pass.matmul(&self.output, &gated)
    }

    fn wiring(&self) -> Wiring<'_> {
        Wiring::new(vec![&self.gate], &self.output, None)
    }
}
