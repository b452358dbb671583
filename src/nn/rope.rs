//! Rotary position embeddings, with the scalings that GGUF can state.

use std::f64::consts::TAU;
use std::sync::{Arc, OnceLock};

use super::{Hparams, Kind, Param, Pass, RopeStyle};
use crate::autograd::{RopeTable, Rotation, Var};
use crate::error::{Result, fault};
use crate::format::gguf::Value;

/// The stems of the tensors that divide the frequencies: Llama 3's, then LongRoPE's two.
pub(crate) const ROPE_FACTORS: [&str; 3] =
    ["rope_freqs", "rope_factors_long", "rope_factors_short"];

const DEFAULT_BASE: f32 = 10_000.0;

/// Blocks share one through clones, and so compute its table once.
#[derive(Clone)]
pub(crate) struct Rope(Arc<Settings>, Arc<OnceLock<RopeTable>>);

#[derive(Clone)]
struct Settings {
    style: RopeStyle,
    dims: usize,
    /// Whether it rotates the last channels of a head, and not the first.
    is_trailing: bool,
    base: f64,
    /// How many times longer the context has become.
    factor: f64,
    /// YaRN's `beta_fast` and `beta_slow`. Without them, all frequencies are stretched alike.
    betas: Option<[f64; 2]>,
    /// The length of a rotated unit vector.
    gain: f64,
    n_ctx_orig: Option<usize>,
    factors: Vec<Param>,
}

/// YaRN's attention temperature (Peng et al., equation 21).
pub(crate) fn yarn_mscale(factor: f64, multiplier: f64) -> f64 {
    1.0 + 0.1 * multiplier * libm::log(factor.max(1.0))
}

/// The pairs over which YaRN ramps from the original frequency to the interpolated one: those that
/// turn between `beta_fast` and `beta_slow` times in the original context.
pub(crate) fn yarn_range(
    dims: usize,
    base: f64,
    n_ctx_orig: usize,
    betas: [f64; 2],
    truncate: bool,
) -> [f64; 2] {
    let dims = dims as f64;
    let pair =
        |turns| dims * libm::log(n_ctx_orig as f64 / (turns * TAU)) / (2.0 * libm::log(base));
    let [low, high] = betas.map(pair);
    let (low, high) = if truncate { (low.floor(), high.ceil()) } else { (low, high) };
    [low.max(0.0), high.min(dims - 1.0)]
}

impl Rope {
    /// `beta_fast` and `beta_slow`. llama.cpp reads other values for few architectures.
    pub const YARN_BETAS: [f64; 2] = [32.0, 1.0];

    pub fn new(hp: &Hparams<'_>, style: RopeStyle) -> Result<Self> {
        let dims = hp.count_or("rope.dimension_count", hp.head_dim()?)?;
        let kind = hp.get("rope.scaling.type").and_then(Value::as_str);
        let factor =
            hp.number_if_set("rope.scaling.factor").or(hp.number_if_set("rope.scale_linear"));
        let factor = factor.filter(|_| kind != Some("none")).map_or(1.0, f64::from);
        let betas = (kind == Some("yarn")).then_some(Self::YARN_BETAS);
        let stated = hp.number("rope.scaling.attn_factor").map_or(1.0, f64::from);
        let n_ctx_orig = hp.count_if_set("rope.scaling.original_context_length")?;
        let factors = |stem| hp.root().param(Kind::Vector, stem, "", &[dims / 2]).optional();
        let settings = Settings {
            style,
            dims,
            is_trailing: false,
            base: hp.number_if_set("rope.freq_base").unwrap_or(DEFAULT_BASE).into(),
            factor,
            betas,
            gain: stated * betas.map_or(1.0, |_| yarn_mscale(factor, 1.0)),
            n_ctx_orig: n_ctx_orig.or(hp.get("context_length").and_then(Value::as_usize)),
            factors: ROPE_FACTORS.map(factors).into(),
        };
        Self(settings.into(), Arc::default()).within(hp.head_dim()?)
    }

    fn changed(&self, change: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = Settings::clone(&self.0);
        change(&mut settings);
        Self(settings.into(), Arc::default())
    }

    /// Checks that it fits a head of this size.
    pub fn within(&self, head_dim: usize) -> Result<Self> {
        match self.0.dims {
            dims if dims <= head_dim && dims % 2 == 0 => Ok(self.clone()),
            dims => Err(fault!("rope rotates {dims} channels in pairs, and a head has {head_dim}")),
        }
    }

    /// The same with no scaling of any kind.
    pub fn unscaled(&self) -> Self {
        self.changed(|it| (it.factor, it.betas, it.gain, it.factors) = (1.0, None, 1.0, Vec::new()))
    }

    /// For blocks with a sliding window, where those have their own base and are never scaled.
    pub fn local(&self, hp: &Hparams<'_>) -> Result<Self> {
        let dims = hp.count_or("rope.dimension_count_swa", self.0.dims)?;
        let rope = self.unscaled().changed(|it| it.dims = dims);
        let head_dim = hp.count_or("attention.key_length_swa", hp.head_dim()?)?;
        rope.base(hp.number_if_set("rope.freq_base_swa").unwrap_or(DEFAULT_BASE)).within(head_dim)
    }

    pub fn base(&self, base: f32) -> Self {
        self.changed(|it| it.base = base.into())
    }

    pub fn trailing(&self) -> Self {
        self.changed(|it| it.is_trailing = true)
    }

    /// Without YaRN's temperature, for a module that has none or puts it in its softmax scale.
    pub fn without_mscale(&self) -> Self {
        self.changed(|it| it.gain /= it.betas.map_or(1.0, |_| yarn_mscale(it.factor, 1.0)))
    }

    /// With the betas and the log multiplier of the keys, which llama.cpp reads for Mistral 3.
    pub fn stated_yarn(&self, hp: &Hparams<'_>) -> Self {
        let stated = |key| hp.number_if_set(&format!("rope.scaling.yarn_{key}")).map(f64::from);
        self.changed(|it| {
            let Some([fast, slow]) = it.betas else { return };
            it.betas =
                Some([stated("beta_fast").unwrap_or(fast), stated("beta_slow").unwrap_or(slow)]);
            it.gain /= yarn_mscale(it.factor, stated("log_multiplier").unwrap_or(0.0));
        })
    }

    pub(super) fn style(&self) -> RopeStyle {
        self.0.style
    }

    pub(super) fn dims(&self) -> usize {
        self.0.dims
    }

    pub(super) fn factor(&self) -> f64 {
        self.0.factor
    }

    pub(super) fn gain(&self) -> f64 {
        self.0.gain
    }

    pub(super) fn params(&self) -> &[Param] {
        &self.0.factors
    }

    /// Row i is at position i.
    pub(super) fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var, head_dim: usize) -> Var {
        self.forward_every(pass, input, head_dim, 1)
    }

    /// Row i is at position i · `step`.
    pub(super) fn forward_every<'t>(
        &'t self,
        pass: &mut Pass<'t>,
        input: &Var,
        head_dim: usize,
        step: usize,
    ) -> Var {
        self.rotate(pass, input, Rotation { head_dim, first: 0, step, direction: 1.0 })
    }

    pub(super) fn inverse<'t>(&'t self, pass: &mut Pass<'t>, input: &Var, head_dim: usize) -> Var {
        self.rotate(pass, input, Rotation { head_dim, first: 0, step: 1, direction: -1.0 })
    }

    fn rotate<'t>(&'t self, pass: &mut Pass<'t>, input: &Var, rotation: Rotation) -> Var {
        let table = self.1.get_or_init(|| self.0.table(pass));
        let first = if self.0.is_trailing { rotation.head_dim - self.0.dims } else { 0 };
        pass.rope(input, table, Rotation { first, ..rotation })
    }
}

impl Settings {
    fn table(&self, pass: &Pass<'_>) -> RopeTable {
        let n_ctx = pass.weights.n_ctx;
        let n_ctx_orig = self.n_ctx_orig.unwrap_or(n_ctx);
        let [always, long, short] = [0, 1, 2].map(|at| pass.vector(&self.factors.get(at)?.name));
        let divisors = always.or(if n_ctx > n_ctx_orig { long } else { short });
        let range =
            self.betas.map(|betas| yarn_range(self.dims, self.base, n_ctx_orig, betas, true));
        let frequency = |pair: usize| {
            let ramp = |[low, high]: [f64; 2]| (pair as f64 - low) / (high - low).max(0.001);
            let interpolated = range.map_or(1.0, ramp).clamp(0.0, 1.0);
            let divisor = divisors.map_or(1.0, |divisors| divisors.values[pair].into());
            libm::pow(self.base, -2.0 * pair as f64 / self.dims as f64) / divisor
                * (1.0 - interpolated + interpolated / self.factor)
        };
        let frequencies: Vec<_> = (0..self.dims / 2).map(frequency).collect();
        RopeTable::new(self.style, &frequencies, self.gain, n_ctx)
    }
}
