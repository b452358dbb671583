//! qwen4exp's n-gram embeddings: hashed rows for the last few tokens, gated into each stream.

use super::hyper::OBSTACLE;
use super::lookup::NgramHash;
use super::{Activation, Kind, Layer, Lookup, Module, Norm, Param, Pass, Slot, Streams, Wiring};
use crate::autograd::Var;
use crate::error::{Result, fault};

const TABLE: &str = "per_layer_token_embd";

pub(crate) struct Ngrams {
    table: Param,
    slot: Slot,
    key: Param,
    value: Param,
    /// Those of the key, of the streams as its query, and before the convolution.
    norms: [Norm; 3],
    conv: Param,
    dilation: usize,
}

impl Ngrams {
    pub fn new(layer: Layer<'_>) -> Result<Self> {
        let (hash, size) = (hash(layer)?, layer.count("embedding_length_per_layer_input")?);
        let (n_embd, dilation) = (layer.n_embd, hash.multipliers.len());
        if hash.heads.len() * size != n_embd {
            return Err(layer.unusable("embedding_length_per_layer_input"));
        }
        // The table may be padded.
        let needed = hash.heads.iter().map(|(first, count)| (first + count) as usize).max();
        let rows = needed.max(layer.root().rows_of(TABLE)).unwrap_or(0);
        let source =
            layer.source_names(TABLE, "ple.ple_embedding.ngram_embedding.shard_#", ".weight");
        let whole = layer.source_names(TABLE, "ple.ple_embedding.ngram_embedding", ".weight");
        let table = Param::new(
            Kind::Table,
            layer.root().gguf_name(TABLE),
            [source, whole].concat(),
            &[rows, size],
        );
        let (slot, width) = (layer.slot(n_embd), Streams::new(&layer)?.count * n_embd);
        let norm = |part| {
            Norm::new(layer, &format!("ple_norm_{part}"), &format!("ple.norm_{part}"), width)
                .in_groups(n_embd)
        };
        let kernel = [width, layer.count("ple.conv_kernel")?];
        Ok(Self {
            table: Param { lookup: Some(Lookup { slot: slot.clone(), hash: Some(hash) }), ..table },
            slot,
            key: layer.matrix("ple_key", "ple.key_proj", &[width, n_embd]),
            value: layer.matrix("ple_value", "ple.value_proj", &[n_embd, n_embd]),
            norms: ["key", "query", "conv"].map(norm),
            conv: layer.param(Kind::Vector, "ple_conv1d", "ple.conv1d", &kernel),
            dilation,
        })
    }
}

fn hash(layer: Layer<'_>) -> Result<NgramHash> {
    let (length, per_length) =
        (layer.count("ple.ngram_size")?, layer.count("ple.heads_per_ngram")?);
    let list = |key, count: usize| match layer.list(key)?.get(..count) {
        Some(numbers @ [_, ..]) => Ok(Vec::from_iter(numbers.iter().map(|&it| it as u64))),
        _ => Err(layer.unusable(key)),
    };
    let [firsts, counts] = ["ple.head_offsets", "ple.head_vocab_sizes"]
        .map(|key| list(key, (length - 1) * per_length));
    let heads: Vec<_> = firsts?.into_iter().zip(counts?).collect();
    if heads.iter().any(|&(first, count)| count == 0 || first.saturating_add(count) >= 1 << 31) {
        return Err(fault!("a head of its n-gram table has no rows, or ends past row 2^31"));
    }
    let eos = layer.count_or("ple.eos_token_id", 0)? as u32;
    Ok(NgramHash { multipliers: list("ple.layer_multipliers", length)?, heads, eos })
}

impl Module for Ngrams {
    fn params(&self) -> Vec<&Param> {
        let own = [&self.table, &self.key, &self.value, &self.conv];
        own.into_iter().chain(self.norms.iter().flat_map(Norm::params)).collect()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, streams: &Var) -> Var {
        let (rows, n_embd) = (pass.read(&self.slot), self.slot.len());
        let (key, value) = (pass.matmul(&self.key, &rows), pass.matmul(&self.value, &rows));
        let (key, query) =
            (self.norms[0].forward(pass, &key), self.norms[1].forward(pass, streams));
        let products = pass.mul(&key, &query);
        let scores = pass.sum_into(&products, streams.width / n_embd, |column| column / n_embd);
        let scores = pass.scale(scores, 1.0 / (n_embd as f32).sqrt());
        let roots = pass.map(&scores, |x| {
            let root = x.abs().max(1e-6).sqrt();
            [root.copysign(x), 0.5 / root]
        });
        let gates = pass.sigmoid(&roots);
        let gated = pass.mix(&gates, &value, n_embd);
        let normed = self.norms[2].forward(pass, &gated);
        let convolved = pass.conv(&self.conv, &normed, self.dilation);
        let convolved = pass.activate(&convolved, Activation::Silu);
        pass.add(&gated, &convolved)
    }

    fn wiring(&self) -> Wiring<'_> {
        Wiring { obstacle: Some(OBSTACLE), ..Wiring::default() }
    }
}
