//! A whole model: an embedding, blocks in order, and a head.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::{
    Block, Edit, Hparams, Kind, Layer, Module, Norm, NormKind, Param, Pass, Pooling, Presence,
    ScaleGroup, Space, Streams, Wiring,
};
use crate::autograd::Var;
use crate::error::{Result, fault, some_of};
use crate::tensor::{Shape, Strided};

pub(crate) const EMBEDDING: &str = "token_embd.weight";

/// Its states have the residual stream, and then the slots.
pub(crate) struct Tower {
    pub embedding: Param,
    pub embedding_scale: f32,
    /// Learned positions, which are added to the embedding.
    pub positions: Option<Param>,
    /// So is the first row of these.
    pub token_types: Option<Param>,
    /// What comes between the embedding and the first block. It is not calibrated.
    pub entry: Block,
    pub blocks: Vec<Block>,
    /// What comes between the last block and the final norm.
    exit: Block,
    norm: Option<Norm>,
    /// Where a model lacks it, the embedding is the head too.
    pub head: Param,
    logit_scale: f32,
    logit_softcap: Option<f32>,
    /// With it, the model gives one vector for a sequence, and the head is not used.
    pub pooling: Option<Pooling>,
    pub n_stream: usize,
    pub n_slots: usize,
    /// The draft layers are not run, but they read the final states and share the head.
    pub n_drafts: usize,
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
            token_types: None,
            entry: Block::empty(),
            blocks: (0..hp.n_layers).map(|index| block(hp.layer(index)?)).collect::<Result<_>>()?,
            exit: Block::empty(),
            norm: Some(root.stream_norm("output_norm", "norm")),
            head: root.matrix("output", "^lm_head", &table).optional(),
            logit_scale: 1.0,
            logit_softcap: None,
            pooling: Pooling::new(hp, false)?,
            n_stream: hp.n_embd,
            n_slots: hp.n_slots.get(),
            n_drafts: hp.n_drafts,
        })
    }

    /// BERT's: a norm after the embedding and none at the end, and no head.
    pub fn encoder(hp: &Hparams<'_>, block: impl Fn(Layer<'_>) -> Result<Block>) -> Result<Self> {
        let root = hp.root();
        let types = root.rows_of("token_types").map(|rows| {
            root.param(Kind::Table, "token_types", "", &[rows, hp.n_embd]).edited(Edit::Widen)
        });
        let tower = Self::decoder(hp, block)?.learned_positions(hp)?.tied(Tying::Always);
        let tower = tower.entering(root.stream_norm("token_embd_norm", "embeddings.LayerNorm"));
        Ok(Self { token_types: types, norm: None, pooling: Pooling::new(hp, true)?, ..tower })
    }

    pub fn scale_embedding(self, embedding_scale: f32) -> Self {
        Self { embedding_scale, ..self }
    }

    pub fn learned_positions(self, hp: &Hparams<'_>) -> Result<Self> {
        let rows = hp.count("context_length")?;
        let table =
            hp.root().param(Kind::Table, "position_embd", "embed_positions", &[rows, hp.n_embd]);
        // RoBERTa's checkpoints have rows before that of position 0.
        let stored = hp.root().rows_of("position_embd").unwrap_or(rows).max(rows);
        let table = table.laid_out(|it| it.rows(stored, [Strided::from(stored - rows..stored)]));
        Ok(Self { positions: Some(table.edited(Edit::Widen)), ..self })
    }

    pub fn entering(self, module: impl Module + 'static) -> Self {
        Self { entry: self.entry.then(module), ..self }
    }

    /// With several residual streams, of which `collapse` makes one at the end.
    pub fn streams(self, hp: &Hparams<'_>, collapse: impl Module + 'static) -> Result<Self> {
        let streams = Streams::new(hp)?;
        let (n_stream, exit) = (streams.count * hp.n_embd, Block::empty().then(collapse));
        Ok(Self { n_stream, exit, ..self.entering(streams) })
    }

    pub fn without_final_norm(self) -> Self {
        Self { norm: None, ..self }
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

    /// The tensors after the last block, but for the head.
    pub fn ending(&self) -> Vec<&Param> {
        let classifier = self.pooling.iter().flat_map(|pooling| &pooling.classifier);
        let norm = self.norm.iter().flat_map(Norm::params);
        self.exit.params().into_iter().chain(norm).chain(classifier).collect()
    }

    /// Every tensor but the head, each once.
    pub fn trunk(&self) -> impl Iterator<Item = &Param> {
        let mut seen = BTreeSet::new();
        let tables = [&self.embedding].into_iter().chain(&self.positions).chain(&self.token_types);
        let blocks = [&self.entry].into_iter().chain(&self.blocks).flat_map(Block::params);
        tables.chain(self.ending()).chain(blocks).filter(move |param| seen.insert(&param.name))
    }

    /// Takes states through some steps of the entry or a block.
    pub fn run<'t>(
        &'t self,
        block: &'t Block,
        steps: Range<usize>,
        pass: &mut Pass<'t>,
        states: &Var,
    ) -> Var {
        let middle = states.width - self.n_slots;
        pass.slots = (self.n_slots > 0).then(|| pass.columns(states, middle..states.width));
        let stream = pass.columns(states, 0..middle);
        let stream = block.run(steps, pass, &stream);
        let parts: Vec<_> = [stream].into_iter().chain(pass.slots.take()).collect();
        pass.concat(&parts)
    }

    /// From the last block's output: the head's input, or else the one row that the model gives.
    pub fn ended<'t>(&'t self, pass: &mut Pass<'t>, states: &Var) -> Var {
        let stream = pass.columns(states, 0..self.n_stream);
        let stream = self.exit.forward(pass, &stream);
        let normed = self.norm.as_ref().map_or(stream.clone(), |norm| norm.forward(pass, &stream));
        self.pooling.as_ref().map_or(normed.clone(), |pooling| pooling.forward(pass, &normed))
    }

    /// From the head's input: the logits of those of its rows that are loaded.
    pub fn logits(&self, pass: &mut Pass<'_>, ended: &Var) -> Var {
        let logits = pass.matmul(&self.head, ended);
        let logits = pass.scale(logits, self.logit_scale);
        self.logit_softcap.map_or(logits.clone(), |cap| pass.softcap(&logits, cap))
    }

    fn wiring(&self) -> Wiring<'_> {
        let blocks = [&self.entry].into_iter().chain(&self.blocks).chain([&self.exit]);
        blocks.fold(Wiring::default(), |all, block| all.and(block.wiring()))
    }

    /// Why the final states must stay as they are, if they must.
    fn final_readers(&self) -> Option<&'static str> {
        let drafts = (self.n_drafts > 0).then_some("its draft layers read the final states");
        self.pooling.as_ref().map(|_| "its final states are its result").or(drafts)
    }

    /// The last is the final norm's, with the head as its consumer, unless more read those states.
    pub fn scale_groups(&self) -> impl Iterator<Item = ScaleGroup<'_>> {
        let norm = self.norm.as_ref().filter(|_| self.final_readers().is_none());
        let last = norm.and_then(|norm| norm.feeding(Space::Normed, vec![&self.head]));
        self.wiring().groups.into_iter().chain(last)
    }

    /// The matrices that write to the residual stream, or why that stream cannot be rotated. An RMS
    /// norm without gains commutes with a rotation (Ashkboos et al., SliceGPT and QuaRot).
    pub fn residual_writers(&self) -> Result<Vec<&Param>, &'static str> {
        if self.norm.as_ref().is_some_and(|norm| norm.kind == NormKind::Layer) {
            return Err("its LayerNorm subtracts the mean, which a rotation changes");
        }
        let wiring = self.wiring();
        wiring.obstacle.or(self.final_readers()).map_or(Ok(wiring.writers), Err)
    }

    /// Checks that these are the tower's tensors, in their shapes, and no others.
    pub fn check(&self, mut shapes: BTreeMap<&str, &Shape>) -> Result<()> {
        let drafts: Vec<_> =
            (0..self.n_drafts).map(|at| format!("blk.{}.", self.blocks.len() + at)).collect();
        shapes.retain(|name, _| !drafts.iter().any(|prefix| name.starts_with(prefix)));
        // llama.cpp's converter leaves some stacks as one matrix.
        let fits = |shape: &Shape, extents: &[usize]| match extents {
            &[matrices, rows, width] if shape.extents() == [matrices * rows, width] => true,
            _ => shape.is_like(extents),
        };
        let mut place = |name: &str, presence, extents: &[usize]| match shapes.get(name) {
            _ if presence == Presence::Never => Ok(()),
            None if presence == Presence::Required => Err(fault!("it lacks `{name}`")),
            Some(shape) if !fits(shape, extents) => Err(fault!(
                "`{name}` has the shape {shape}, and the rest of the model needs {extents:?}"
            )),
            _ => Ok(_ = shapes.remove(name)),
        };
        for param in self.trunk().chain([&self.head]) {
            place(&param.name, param.presence, &param.shape)?;
            let bias = if param.presence == Presence::Idle { Presence::Idle } else { param.bias };
            param.bias_name().map_or(Ok(()), |name| place(&name, bias, param.bias_shape()))?;
        }
        match &shapes.keys().map(|name| format!("`{name}`")).collect::<Vec<_>>()[..] {
            [] => Ok(()),
            others => Err(fault!("its architecture has no place for {}", some_of(others))),
        }
    }
}
