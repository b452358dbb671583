//! Sparse attention's indexer: small heads that choose which earlier positions a token attends to.
//!
//! It chooses groups of `pool` tokens. A choice has no gradient.

use super::compressor::Compressor;
use super::router::top_k;
use super::{Edit, Kind, Layer, Module, Norm, NormKind, Param, Pass, Presence, Rope, Slot};
use crate::autograd::{Mask, Var};
use crate::error::Result;
use crate::numeric::matrix::{Matrix, View, add_product};

pub(crate) struct Selector {
    /// Absent in a block that takes an earlier block's choice.
    indexer: Option<Indexer>,
    /// For each token, the groups that the last indexer chose, counted from 1.
    slot: Option<Slot>,
    pool: usize,
    /// How many groups a token chooses.
    budget: usize,
    idle: Vec<Param>,
}

struct Indexer {
    q: Param,
    q_norm: Option<Norm>,
    /// Each head's weight. With it, q comes from attention's low-rank queries.
    weights: Option<Param>,
    keys: Keys,
    rope: Option<Rope>,
    head_dim: usize,
}

#[allow(clippy::large_enum_variant, reason = "a model has one per block")]
enum Keys {
    /// A key for each token. With a gate and a table by position, their softmax pools the keys.
    Normed(Param, Norm, Option<[Param; 2]>),
    /// The norm of the mean of a group's keys.
    Mean(Param, Norm),
    Compressed(Compressor),
}

impl Selector {
    /// How wide a slot must be to hold the choice.
    pub fn budget(layer: Layer<'_>) -> Result<usize> {
        Ok((layer.count("attention.indexer.top_k")?
            / layer.count_or("attention.indexer.kpool", 1)?)
        .max(1))
    }

    /// GLM's. The blocks that `attention.indexer.types` leaves without one read `slot`.
    pub fn lightning(
        layer: Layer<'_>,
        rope: Option<&Rope>,
        slot: Option<Slot>,
        is_own: bool,
    ) -> Result<Self> {
        let (pool, size) =
            (layer.count_or("attention.indexer.kpool", 1)?, Indexer::head_dim(layer)?);
        let k = layer.matrix("indexer.attn_k", "self_attn.indexer.wk", &[size, layer.n_embd]);
        let mut norm =
            Norm::new(layer, "indexer.k_norm", "self_attn.indexer.k_norm", size).epsilon(1e-6);
        norm.kind = NormKind::Layer;
        let pooling =
            [(Kind::Matrix, "gate", [size, layer.n_embd]), (Kind::Vector, "ape", [pool, size])]
                .map(|(kind, part, shape)| {
                    let source = format!("self_attn.indexer.index_kpool_compress_{part}");
                    layer
                        .bare(kind, &format!("indexer_compressor_{part}"), &source, &shape)
                        .edited(Edit::Widen)
                });
        let norm = norm.map_gains(|gains| gains.with_bias(Presence::Required));
        let keys = Keys::Normed(k, norm, (pool > 1).then_some(pooling));
        let indexer = Some(Indexer::weighted(layer, "self_attn.indexer", keys, rope)?);
        let own = Self { indexer, slot, pool, budget: Self::budget(layer)?, idle: Vec::new() };
        if is_own {
            return Ok(own);
        }
        let idle = own.params().into_iter().map(|it| it.clone().with_presence(Presence::Idle));
        Ok(Self { idle: idle.collect(), indexer: None, ..own })
    }

    /// qwen4exp's.
    pub fn of_means(layer: Layer<'_>, rope: &Rope, pool: usize) -> Result<Self> {
        let head_dim = Indexer::head_dim(layer)?;
        let queries = layer.count("attention.indexer.head_count")? * head_dim;
        let [q, k] = [("q", 0..queries), ("k", queries..queries + head_dim)].map(|(part, rows)| {
            let (stem, shape) = (format!("indexer.{part}_proj"), [rows.len(), layer.n_embd]);
            let param = layer.matrix(&stem, "self_attn.indexer.index_qk_proj", &shape);
            let norm =
                (format!("indexer.{part}_norm"), format!("self_attn.indexer.{part}_layernorm"));
            let param = param.laid_out(|it| it.rows(queries + head_dim, [rows.clone().into()]));
            (param, Norm::new(layer, &norm.0, &norm.1, head_dim))
        });
        let (keys, rope) = (Keys::Mean(k.0, k.1), Some(rope.within(head_dim)?));
        let indexer =
            Some(Indexer { q: q.0, q_norm: Some(q.1), weights: None, keys, rope, head_dim });
        let budget = layer.count("attention.indexer.top_k")? / pool;
        Ok(Self { indexer, slot: None, pool, budget: budget.max(1), idle: Vec::new() })
    }

    /// DeepSeek-V4's, which chooses among compressed keys.
    pub(super) fn compressed(layer: Layer<'_>, rope: &Rope, pool: usize) -> Result<Self> {
        let names = ["indexer", "attn.indexer.compressor"];
        let keys =
            Keys::Compressed(Compressor::new(layer, names, pool, Indexer::head_dim(layer)?, rope));
        let indexer = Some(Indexer::weighted(layer, "attn.indexer", keys, Some(rope))?);
        Ok(Self { indexer, slot: None, pool, budget: Self::budget(layer)?, idle: Vec::new() })
    }

    pub(super) fn params(&self) -> Vec<&Param> {
        let Some(indexer) = &self.indexer else { return self.idle.iter().collect() };
        let of_keys = match &indexer.keys {
            Keys::Normed(k, norm, pooling) => {
                [k].into_iter().chain(norm.params()).chain(pooling.iter().flatten()).collect()
            }
            Keys::Mean(k, norm) => [k].into_iter().chain(norm.params()).collect(),
            Keys::Compressed(compressor) => compressor.params(),
        };
        let norm = indexer.q_norm.iter().flat_map(Norm::params);
        [&indexer.q].into_iter().chain(&indexer.weights).chain(norm).chain(of_keys).collect()
    }

    /// The matrices that read the block's input.
    pub(super) fn readers(&self) -> Vec<&Param> {
        let is_reader = |param: &&Param| {
            param.kind == Kind::Matrix
                && param.presence != Presence::Idle
                && self.latent_reader().is_none_or(|q| q.name != param.name)
        };
        self.params().into_iter().filter(is_reader).collect()
    }

    /// The one that reads attention's low-rank queries.
    pub(super) fn latent_reader(&self) -> Option<&Param> {
        self.indexer.as_ref().filter(|it| it.weights.is_some()).map(|it| &it.q)
    }

    /// Whether each token chose each group, as `[tokens][groups]`. Absent if all groups fit.
    pub(super) fn choose<'t>(
        &'t self,
        pass: &mut Pass<'t>,
        input: &Var,
        latent: &Var,
    ) -> Option<Vec<Vec<bool>>> {
        // The products run in any case, so that they get their importance.
        let parts = self.indexer.as_ref().and_then(|it| it.project(pass, input, latent, self.pool));
        let groups = Some(input.rows() / self.pool).filter(|&groups| groups > self.budget)?;
        let mut chosen = Matrix::zeros(input.rows(), self.budget);
        match (parts, &self.slot) {
            (Some(parts), slot) => {
                for (token, row) in chosen.each_row_mut().enumerate() {
                    let best = top_k(&scores(&parts, token, (token + 1) / self.pool), self.budget);
                    row.iter_mut().zip(best).for_each(|(entry, group)| *entry = (group + 1) as f32);
                }
                if let Some(slot) = slot {
                    let value = pass.constant(chosen.clone());
                    pass.write(slot, value);
                }
            }
            (None, slot) => chosen = Matrix::clone(&pass.read(slot.as_ref()?)),
        }
        let flags = |row: &[f32]| {
            let mut flags = vec![false; groups + 1];
            row.iter().for_each(|&group| flags[((group + 0.5) as usize).min(groups)] = true);
            flags.split_off(1)
        };
        Some(chosen.each_row().map(flags).collect())
    }

    /// A token sees the groups that it chose, and those tokens of its own that make no group yet.
    pub(super) fn mask<'t>(
        &'t self,
        pass: &mut Pass<'t>,
        input: &Var,
        latent: &Var,
    ) -> Option<Mask> {
        let (chosen, pool) = (self.choose(pass, input, latent)?, self.pool);
        let sees =
            |q: usize, k: usize| k <= q && (k / pool == (q + 1) / pool || chosen[q][k / pool]);
        Some(Mask::new(input.rows(), input.rows(), sees))
    }
}

/// The queries, the transposed keys, and the heads' weights.
type Projected = (Var, Matrix, Option<Var>);

/// Σ weight·relu(q·k) over the heads, for a token and the first `groups` keys.
fn scores((q, keys, weights): &Projected, token: usize, groups: usize) -> Vec<f32> {
    let heads = View::of(q.row(token), keys.rows());
    let (mut products, mut scores) = (vec![0.0; heads.rows * groups], vec![0.0; groups]);
    if groups > 0 {
        add_product(&mut products, groups, heads, keys.view().columns(0..groups), 1.0);
        for (head, products) in products.chunks(groups).enumerate() {
            let weight = weights.as_ref().map_or(1.0, |weights| weights.row(token)[head]);
            scores.iter_mut().zip(products).for_each(|(score, it)| *score += weight * it.max(0.0));
        }
    }
    scores
}

impl Indexer {
    fn head_dim(layer: Layer<'_>) -> Result<usize> {
        layer.count("attention.indexer.key_length")
    }

    fn weighted(layer: Layer<'_>, source: &str, keys: Keys, rope: Option<&Rope>) -> Result<Self> {
        let (n_heads, head_dim) =
            (layer.count("attention.indexer.head_count")?, Self::head_dim(layer)?);
        let shape = [n_heads * head_dim, layer.count("attention.q_lora_rank")?];
        let weights = layer.matrix(
            "indexer.proj",
            &format!("{source}.weights_proj"),
            &[n_heads, layer.n_embd],
        );
        Ok(Self {
            q: layer.matrix("indexer.attn_q_b", &format!("{source}.wq_b"), &shape),
            q_norm: None,
            weights: Some(weights.edited(Edit::Widen)),
            keys,
            rope: rope.map(|rope| rope.within(head_dim)).transpose()?,
            head_dim,
        })
    }

    /// Absent if the tokens make no whole group.
    fn project<'t>(
        &'t self,
        pass: &mut Pass<'t>,
        input: &Var,
        latent: &Var,
        pool: usize,
    ) -> Option<Projected> {
        let size = self.head_dim;
        let rotated = |pass: &mut Pass<'t>, heads: Var, step| match &self.rope {
            Some(rope) => rope.forward_every(pass, &heads, size, step),
            None => heads,
        };
        let q = pass.matmul(&self.q, latent);
        let q = self.q_norm.as_ref().map_or(q.clone(), |norm| norm.forward(pass, &q));
        let (q, weights) =
            (rotated(pass, q, 1), self.weights.as_ref().map(|it| pass.matmul(it, input)));
        let keys = match &self.keys {
            Keys::Compressed(compressor) => compressor.forward(pass, input)?,
            Keys::Mean(k, norm) => {
                let keys = pass.matmul(k, input);
                let groups = pass.grouped(&keys, pool)?;
                let sums = pass.sum_into(&groups, size, |column| column % size);
                let means = pass.scale(sums, 1.0 / pool as f32);
                let keys = norm.forward(pass, &means);
                rotated(pass, keys, pool)
            }
            Keys::Normed(k, norm, pooling) => {
                let keys = pass.matmul(k, input);
                let keys = norm.forward(pass, &keys);
                match pooling {
                    None => rotated(pass, keys, 1),
                    Some([gate, positions]) => {
                        let logits = pass.matmul(gate, input);
                        let (keys, logits) =
                            (pass.grouped(&keys, pool)?, pass.grouped(&logits, pool)?);
                        let logits = pass.plus(&logits, positions);
                        pass.pool(&keys, &logits, size)
                    }
                }
            }
        };
        Some((q, keys.view().transposed(), weights))
    }
}
