//! Rotary position embeddings, with the scalings that GGUF can state.

use std::f64::consts::TAU;
use std::sync::{Arc, OnceLock};

use super::{Hparams, Kind, Param, Pass, RopeStyle};
use crate::autograd::{RopeTable, Var};
use crate::error::{Result, fault};
use crate::format::gguf::Value;

/// The stems of the tensors that divide the frequencies: Llama 3's, then LongRoPE's two.
pub(crate) const ROPE_FACTORS: [&str; 3] =
    ["rope_freqs", "rope_factors_long", "rope_factors_short"];

const DEFAULT_BASE: f32 = 10_000.0;

/// Blocks share one through clones, and so compute its table once.
#[derive(Clone)]
pub(crate) struct Rope(Arc<Inner>);

struct Inner {
    style: RopeStyle,
    dims: usize,
    base: f64,
    /// How many times longer the context has become.
    factor: f64,
    is_yarn: bool,
    attn_factor: f64,
    n_ctx_orig: Option<usize>,
    factors: [Param; 3],
    table: OnceLock<RopeTable>,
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
        let factor = hp.number_if_set("rope.scaling.factor");
        Self::with(hp, style, "rope.freq_base", factor.or(hp.number_if_set("rope.scale_linear")))
    }

    /// For blocks with a sliding window, where those have their own base and are never scaled.
    pub fn local(hp: &Hparams<'_>, style: RopeStyle) -> Result<Self> {
        Self::with(hp, style, "rope.freq_base_swa", None)
    }

    fn with(hp: &Hparams<'_>, style: RopeStyle, base: &str, factor: Option<f32>) -> Result<Self> {
        let dims = hp.count_or("rope.dimension_count", hp.head_dim)?;
        if dims > hp.head_dim || dims % 2 == 1 {
            let head_dim = hp.head_dim;
            return Err(fault!("rope rotates {dims} channels in pairs, and a head has {head_dim}"));
        }
        let kind = hp.get("rope.scaling.type").and_then(Value::as_str);
        let n_ctx_orig = hp.count_if_set("rope.scaling.original_context_length")?;
        let factors = ROPE_FACTORS.map(|stem| Param {
            sources: Vec::new(),
            ..hp.root().param(Kind::Vector, stem, "", &[dims / 2]).optional()
        });
        Ok(Self(Arc::new(Inner {
            style,
            dims,
            base: hp.number_if_set(base).unwrap_or(DEFAULT_BASE).into(),
            factor: factor.filter(|_| kind != Some("none")).map_or(1.0, f64::from),
            is_yarn: kind == Some("yarn"),
            attn_factor: hp.number("rope.scaling.attn_factor").map_or(1.0, f64::from),
            n_ctx_orig: n_ctx_orig.or(hp.get("context_length").and_then(Value::as_usize)),
            factors,
            table: OnceLock::new(),
        })))
    }

    /// The same without YaRN's temperature, for a module that puts it in its softmax scale.
    pub(super) fn without_mscale(hp: &Hparams<'_>, style: RopeStyle) -> Result<Self> {
        let mut rope = Self::new(hp, style)?;
        let inner = Arc::get_mut(&mut rope.0).expect("it has no clone yet");
        if inner.is_yarn {
            inner.attn_factor /= yarn_mscale(inner.factor, 1.0);
        }
        Ok(rope)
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

    /// What the stated factor contributes to the length of a rotated vector.
    pub(super) fn attn_factor(&self) -> f64 {
        self.0.attn_factor
    }

    pub(super) fn params(&self) -> &[Param] {
        &self.0.factors
    }

    /// Rotates the first channels of each head.
    pub(super) fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var, head_dim: usize) -> Var {
        let table = self.0.table.get_or_init(|| self.0.table(pass));
        pass.rope(input, table, head_dim)
    }
}

impl Inner {
    fn table(&self, pass: &Pass<'_>) -> RopeTable {
        let n_ctx = pass.weights.n_ctx;
        let n_ctx_orig = self.n_ctx_orig.unwrap_or(n_ctx);
        let [always, long, short] = self.factors.each_ref().map(|it| pass.vector(&it.name));
        let divisors = always.or(if n_ctx > n_ctx_orig { long } else { short });
        let [low, high] = yarn_range(self.dims, self.base, n_ctx_orig, Rope::YARN_BETAS, true);
        let frequency = |pair: usize| {
            let ramp = ((pair as f64 - low) / (high - low).max(0.001)).clamp(0.0, 1.0);
            let interpolated = if self.is_yarn { ramp } else { 1.0 };
            let divisor = divisors.map_or(1.0, |divisors| divisors.values[pair].into());
            libm::pow(self.base, -2.0 * pair as f64 / self.dims as f64) / divisor
                * (1.0 - interpolated + interpolated / self.factor)
        };
        let frequencies: Vec<_> = (0..self.dims / 2).map(frequency).collect();
        let mscale = if self.is_yarn { yarn_mscale(self.factor, 1.0) } else { 1.0 };
        RopeTable::new(self.style, &frequencies, mscale * self.attn_factor, n_ctx)
    }
}
