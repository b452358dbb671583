//! A whole model: an embedding, blocks in order, and a head.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Block, Conversion, Hparams, Kind, Layer, Norm, NormKind, Param, Pass, Presence, ScaleGroup,
    Space,
};
use crate::autograd::Var;
use crate::error::{Result, fault, some_of};
use crate::tensor::Shape;

pub(crate) const EMBEDDING: &str = "token_embd.weight";

pub(crate) struct Tower {
    pub embedding: Param,
    pub embedding_scale: f32,
    /// Learned positions, which are added to the embedding.
    pub positions: Option<Param>,
    pub blocks: Vec<Block>,
    norm: Norm,
    /// Where a model lacks it, the embedding is the head too.
    pub head: Param,
    logit_scale: f32,
    logit_softcap: Option<f32>,
}

/// What llama.cpp demands of an architecture's head. Most may be tied or not.
pub(crate) enum Tying {
    Always,
    Never,
}

impl Tower {
    pub fn decoder(hp: &Hparams<'_>, block: impl Fn(Layer<'_>) -> Result<Block>) -> Result<Self> {
        let (root, table) = (hp.root(), [hp.n_vocab, hp.n_embd]);
        Ok(Self {
            embedding: root.param(Kind::Table, "token_embd", "embed_tokens", &table),
            embedding_scale: 1.0,
            positions: None,
            blocks: (0..hp.n_layers).map(|index| block(hp.layer(index))).collect::<Result<_>>()?,
            norm: Norm::new(root, "output_norm", "norm", hp.n_embd),
            head: root.matrix("output", "lm_head", &table).optional(),
            logit_scale: 1.0,
            logit_softcap: None,
        })
    }

    pub fn scale_embedding(self, embedding_scale: f32) -> Self {
        Self { embedding_scale, ..self }
    }

    pub fn learned_positions(self, hp: &Hparams<'_>) -> Result<Self> {
        let shape = [hp.count("context_length")?, hp.n_embd];
        let table = hp.root().param(Kind::Table, "position_embd", "embed_positions", &shape);
        Ok(Self { positions: Some(table.converted(Conversion::Widen)), ..self })
    }

    pub fn tied(mut self, tying: Tying) -> Self {
        self.head.presence = match tying {
            Tying::Always => Presence::Never,
            Tying::Never => Presence::Required,
        };
        self
    }

    pub fn head_bias(self) -> Self {
        Self { head: self.head.with_bias(Presence::Optional), ..self }
    }

    pub fn scale_logits(self, logit_scale: f32) -> Self {
        Self { logit_scale, ..self }
    }

    pub fn softcap_logits(self, logit_softcap: Option<f32>) -> Self {
        Self { logit_softcap, ..self }
    }

    pub fn final_norm(&self) -> &Param {
        &self.norm.gains
    }

    /// Every tensor but the head, each once.
    pub fn trunk(&self) -> impl Iterator<Item = &Param> {
        let mut seen = BTreeSet::new();
        let outer = [&self.embedding].into_iter().chain(&self.positions).chain([self.final_norm()]);
        let all = outer.chain(self.blocks.iter().flat_map(Block::params));
        all.filter(move |param| seen.insert(&param.name))
    }

    /// The head's input, from the last block's output.
    pub fn normed<'t>(&'t self, pass: &mut Pass<'t>, states: &Var) -> Var {
        self.norm.forward(pass, states)
    }

    /// `[tokens, n_vocab]`, from the last block's output.
    pub fn logits<'t>(&'t self, pass: &mut Pass<'t>, states: &Var) -> Var {
        let normed = self.normed(pass, states);
        let logits = pass.matmul(&self.head, &normed);
        let logits = pass.scale(logits, self.logit_scale);
        self.logit_softcap.map_or(logits.clone(), |cap| pass.softcap(&logits, cap))
    }

    /// The last is the final norm's, with the head as its consumer.
    pub fn scale_groups(&self) -> impl Iterator<Item = ScaleGroup<'_>> {
        let last = self.norm.feeding(Space::Normed, vec![&self.head]);
        self.blocks.iter().flat_map(Block::scale_groups).chain([last])
    }

    /// The matrices that write to the residual stream, or why that stream cannot be rotated. An RMS
    /// norm without gains commutes with a rotation (Ashkboos et al., SliceGPT and QuaRot).
    pub fn residual_writers(&self) -> Result<Vec<&Param>, &'static str> {
        if self.norm.kind == NormKind::Layer {
            return Err("its LayerNorm subtracts the mean, which a rotation changes");
        }
        let writers: Option<Vec<_>> = self.blocks.iter().map(Block::writers).collect();
        let why = "it has a norm after each sublayer, whose weight has no matrix to move into";
        Ok(writers.ok_or(why)?.concat())
    }

    /// Checks that these are the tower's tensors, in their shapes, and no others.
    pub fn check(&self, mut shapes: BTreeMap<&str, &Shape>) -> Result<()> {
        let mut place = |name: &str, presence, extents: &[usize]| match shapes.get(name) {
            _ if presence == Presence::Never => Ok(()),
            None if presence == Presence::Required => Err(fault!("it lacks `{name}`")),
            Some(shape) if shape.extents() != extents => Err(fault!(
                "`{name}` has the shape {shape}, and the rest of the model needs {extents:?}"
            )),
            _ => Ok(_ = shapes.remove(name)),
        };
        for param in self.trunk().chain([&self.head]) {
            place(&param.name, param.presence, &param.shape)?;
            param
                .bias_name()
                .map_or(Ok(()), |bias| place(&bias, param.bias, &[param.outputs()]))?;
        }
        match &shapes.keys().map(|name| format!("`{name}`")).collect::<Vec<_>>()[..] {
            [] => Ok(()),
            others => Err(fault!("its architecture has no place for {}", some_of(others))),
        }
    }
}
