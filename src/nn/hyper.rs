//! Manifold-constrained hyper-connections (Xie et al., 2025): several residual streams, which are
//! mixed around each module.

use super::{Edit, Hparams, Kind, Layer, Module, Moe, Norm, Param, Pass, Wiring};
use crate::autograd::Var;
use crate::error::Result;

pub(super) const OBSTACLE: &str = "it has several streams, which a norm over all of them mixes";

/// Copies the embedding into each stream, or takes their mean.
pub(crate) struct Streams {
    n_embd: usize,
    pub count: usize,
}

impl Streams {
    pub fn new(hp: &Hparams<'_>) -> Result<Self> {
        const KEY: &str = "hyper_connection.count";
        let count = Some(hp.count(KEY)?).filter(|count| (2..=64).contains(count));
        Ok(Self { n_embd: hp.n_embd, count: count.ok_or_else(|| hp.unusable(KEY))? })
    }

    pub(super) fn mean(pass: &mut Pass<'_>, streams: &Var, n_embd: usize) -> Var {
        let sum = pass.sum_into(streams, n_embd, |column| column % n_embd);
        pass.scale(sum, n_embd as f32 / streams.width as f32)
    }
}

impl Module for Streams {
    fn params(&self) -> Vec<&Param> {
        Vec::new()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        match input.width == self.n_embd {
            true => pass.take(input, self.count * self.n_embd, |column| column % self.n_embd),
            false => Self::mean(pass, input, self.n_embd),
        }
    }

    fn wiring(&self) -> Wiring<'_> {
        Wiring { obstacle: Some(OBSTACLE), ..Wiring::default() }
    }
}

/// A learned sum of the streams. Its logits may go on with those of the way back.
pub(crate) struct Collapse {
    norm: Norm,
    weight: Param,
    base: Param,
    scale: Param,
    count: usize,
    epsilon: f32,
}

impl Collapse {
    /// The one before the head.
    pub fn last(root: Layer<'_>) -> Result<Self> {
        Self::new(root, "output_hc", "hc_head", false)
    }

    fn new(layer: Layer<'_>, stem: &str, source: &str, goes_back: bool) -> Result<Self> {
        let count = Streams::new(&layer)?.count;
        let (logits, scales) = if goes_back { ((2 + count) * count, 3) } else { (count, 1) };
        let param = |kind, part, shape: &[usize]| {
            layer.bare(kind, &format!("{stem}_{part}"), &format!("{source}_{part}"), shape)
        };
        Ok(Self {
            norm: Norm::plain(layer, count * layer.n_embd),
            weight: param(Kind::Matrix, "fn", &[logits, count * layer.n_embd]).edited(Edit::Widen),
            base: param(Kind::Vector, "base", &[logits]),
            scale: param(Kind::Vector, "scale", &[scales]),
            count,
            epsilon: layer.number("hyper_connection.epsilon")?,
        })
    }

    /// The sum, and all the logits.
    fn with_logits<'t>(&'t self, pass: &mut Pass<'t>, streams: &Var) -> (Var, Var) {
        let (normed, epsilon) = (self.norm.forward(pass, streams), self.epsilon);
        let (logits, scales) =
            (pass.matmul(&self.weight, &normed), pass.values(&self.scale, streams));
        let scales = pass.take(&scales, logits.width, |column| (column / self.count).min(2));
        let logits = pass.mul(&logits, &scales);
        let logits = pass.plus(&logits, &self.base);
        let weights = pass.columns(&logits, 0..self.count);
        let weights = pass.sigmoid(&weights);
        let weights = pass.map(&weights, move |x| [x + epsilon, 1.0]);
        (pass.mix(&weights, streams, streams.width / self.count), logits)
    }
}

impl Module for Collapse {
    fn params(&self) -> Vec<&Param> {
        vec![&self.weight, &self.base, &self.scale]
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        self.with_logits(pass, input).0
    }

    fn wiring(&self) -> Wiring<'_> {
        Wiring { obstacle: Some(OBSTACLE), ..Wiring::default() }
    }
}

/// Runs a module on a sum of the streams, and adds its output to a mix of them.
pub(crate) struct Hyper {
    collapse: Collapse,
    module: Box<dyn Module>,
    iterations: usize,
}

impl Hyper {
    /// `stem` is `hc_attn` or `hc_ffn`.
    pub fn new(layer: Layer<'_>, stem: &str, module: impl Module + 'static) -> Result<Self> {
        let iterations = layer.count("hyper_connection.sinkhorn_iterations")?;
        Ok(Self {
            collapse: Collapse::new(layer, stem, stem, true)?,
            module: module.boxed(),
            iterations,
        })
    }

    /// Sinkhorn's iteration, which makes each token's square of logits doubly stochastic.
    fn sinkhorn(&self, pass: &mut Pass<'_>, logits: &Var) -> Var {
        let Collapse { count, epsilon, .. } = self.collapse;
        let rows = pass.reshape(logits, count);
        let rows = pass.softmax(&rows);
        let rows = pass.map(&rows, move |x| [x + epsilon, 1.0]);
        // Columns are normalized first and last.
        (1..2 * self.iterations).fold(pass.reshape(&rows, count * count), |square, turn| {
            let line = |at: usize| if turn % 2 == 1 { at % count } else { at / count };
            let sums = pass.sum_into(&square, count, line);
            let inverses =
                pass.map(&sums, move |x| [1.0, -1.0 / (x + epsilon)].map(|it| it / (x + epsilon)));
            let inverses = pass.take(&inverses, square.width, line);
            pass.mul(&square, &inverses)
        })
    }
}

impl Module for Hyper {
    fn moe(&self) -> Option<&Moe> {
        self.module.moe()
    }

    fn params(&self) -> Vec<&Param> {
        [self.collapse.params(), self.module.params()].concat()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, streams: &Var) -> Var {
        let ((input, logits), count) =
            (self.collapse.with_logits(pass, streams), self.collapse.count);
        let [_, spread, square] = pass.split(&logits, [count, count, count * count]);
        let (output, spread) = (self.module.forward(pass, &input), pass.sigmoid(&spread));
        let (spread, square) = (pass.scale(spread, 2.0), self.sinkhorn(pass, &square));
        // The square has a row for each stream that is read.
        let square = pass.take(&square, square.width, |at| at % count * count + at / count);
        let (added, mixed) =
            (pass.mix(&spread, &output, input.width), pass.mix(&square, streams, input.width));
        pass.add(&mixed, &added)
    }

    fn wiring(&self) -> Wiring<'_> {
        self.collapse.wiring().and(self.module.wiring())
    }
}
