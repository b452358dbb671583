//! A config's rope settings, as GGUF's keys and tensors.

use std::f64::consts::TAU;

use serde_json::{Map, Value as Json, json};

use super::Keys;
use super::config::Config;
use crate::error::{Result, fault};
use crate::format::gguf::Value;
use crate::nn::{ROPE_FACTORS, Rope, yarn_mscale, yarn_range};

pub(super) const DEFAULT_THETA: f64 = 10_000.0;
const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";

/// A vector of factors has an entry for each pair of a head's channels.
const MAX_DIMS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scaling {
    Linear,
    Yarn,
    /// YaRN whose temperature the architecture states in its own way, or has none of.
    BareYarn,
    /// YaRN whose betas and log multiplier llama.cpp reads.
    MistralYarn,
    Llama3,
    LongRope,
}

impl Scaling {
    /// Those that need no tensor, which llama.cpp applies to any architecture.
    pub const USUAL: &[Self] = &[Self::Linear, Self::Yarn];

    /// Phi-3 has called LongRoPE both `su` and `yarn`.
    const NAMES: [(&str, Self); 8] = [
        ("linear", Self::Linear),
        ("yarn", Self::Yarn),
        ("yarn", Self::BareYarn),
        ("yarn", Self::MistralYarn),
        ("llama3", Self::Llama3),
        ("longrope", Self::LongRope),
        ("su", Self::LongRope),
        ("yarn", Self::LongRope),
    ];
}

impl Config {
    /// The config with the rope keys of the full-attention layers at its top, however it spells
    /// them. As in transformers, an original length outside the rope's table wins.
    pub(super) fn rope(&self) -> Self {
        let tables = ["rope_parameters", "rope_scaling"].map(|key| {
            let table = self.get(key)?;
            let mut table = table
                .get("full_attention")
                .or(table.get("compress"))
                .unwrap_or(table)
                .as_object()?
                .clone();
            if let Some(kind) = table.remove("type") {
                table.entry("rope_type").or_insert(kind);
            }
            Some(table)
        });
        let outer = self.get(ORIGINAL_LENGTH).map(|it| (ORIGINAL_LENGTH.to_owned(), it.clone()));
        self.under(tables.iter().flatten().chain([&Map::from_iter(outer)]))
    }

    pub(super) fn rope_theta(&self) -> Result<f64> {
        Ok(self.number_if_stated("rope_theta")?.unwrap_or(DEFAULT_THETA))
    }

    pub(super) fn original_length(&self) -> Result<usize> {
        self.count_if_stated(ORIGINAL_LENGTH)?
            .map_or_else(|| self.count("max_position_embeddings"), Ok)
    }

    /// The stated factor, or else the ratio of the two lengths.
    pub(super) fn rope_factor(&self) -> Result<f64> {
        let ratio = self.count("max_position_embeddings")? as f64 / self.original_length()? as f64;
        Ok(self.number_if_stated("factor")?.unwrap_or(ratio))
    }

    /// What transformers multiplies YaRN's rotated vectors by.
    pub(super) fn yarn_attention_factor(&self) -> Result<f64> {
        let factor = self.rope_factor()?;
        let nonzero = |key| self.number_if_stated(key).map(|it| it.filter(|&number| number > 0.0));
        let implied = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
            (Some(one), Some(all)) => yarn_mscale(factor, one) / yarn_mscale(factor, all),
            _ => yarn_mscale(factor, 1.0),
        };
        Ok(self.number_if_stated("attention_factor")?.unwrap_or(implied))
    }
}

impl Keys<'_> {
    /// States a rope over a share of each head, which is `usual` unless the config says otherwise.
    pub(super) fn partial_rope(&mut self, usual: f64) -> Result<()> {
        let share = self.config.rope().number_if_stated("partial_rotary_factor")?.unwrap_or(usual);
        let dims = (self.config.head_dim()? as f64 * share.min(1.0)) as usize;
        self.set_count("rope.dimension_count", dims);
        self.rope(Scaling::USUAL, dims).map(drop)
    }

    /// States the base of the layers with a sliding window, which llama.cpp never scales.
    pub(super) fn local_rope(&mut self, usual: f64) -> Result<f64> {
        let local =
            self.config.table("rope_parameters").and_then(|it| it.table("sliding_attention"));
        let theta = local
            .as_ref()
            .map_or(Ok(None), |it| it.number_if_stated("rope_theta"))?
            .unwrap_or(usual);
        self.set_number("rope.freq_base_swa", theta);
        let kind = local.as_ref().and_then(|it| it.get("rope_type").or(it.get("type")));
        if kind.is_some_and(|kind| kind != "default") {
            self.differ("sliding_attention", "has a rope scaling, which llama.cpp never gives it");
        }
        Ok(theta)
    }

    /// States how M-RoPE divides the frequencies among an image's axes.
    pub(super) fn rope_sections(&mut self, usual: &[usize]) -> Result<()> {
        let stated = self.config.rope().indices("mrope_section")?;
        let sections = if stated.is_empty() { usual.to_vec() } else { stated };
        if sections.len() > 4 || sections.iter().sum::<usize>() == 0 {
            return Err(fault!(
                "config.json: `mrope_section` must have up to four numbers, not all 0"
            ));
        }
        self.set_counts("rope.dimension_sections", sections.into_iter().chain([0; 3]).take(4));
        Ok(())
    }

    /// States a rope over `dims` channels of each head. llama.cpp can apply `scalings` to it.
    pub(super) fn rope(&mut self, scalings: &[Scaling], dims: usize) -> Result<Option<Scaling>> {
        self.set_number("rope.freq_base", self.config.rope().rope_theta()?);
        self.rope_scaling(scalings, dims)
    }

    /// The same without its base.
    pub(super) fn rope_scaling(
        &mut self,
        scalings: &[Scaling],
        dims: usize,
    ) -> Result<Option<Scaling>> {
        if dims % 2 == 1 || !(2..=MAX_DIMS).contains(&dims) {
            return Err(fault!(
                "config.json: rope rotates pairs of channels, and a head has {dims}"
            )
            .hint("check `head_dim` and `partial_rotary_factor`"));
        }
        let rope = self.config.rope();
        let scaling = self.scaling(&rope, scalings)?;
        self.check_both_tables(&rope)?;
        match scaling {
            None => {}
            Some(Scaling::Linear) => self.stretch("linear", rope.number("factor")?)?,
            Some(kind @ (Scaling::Yarn | Scaling::BareYarn | Scaling::MistralYarn)) => {
                self.yarn(&rope, dims, kind)?
            }
            Some(Scaling::Llama3) => self.factors(ROPE_FACTORS[0], llama3_factors(&rope, dims)?),
            Some(Scaling::LongRope) => self.long_rope(&rope, dims)?,
        }
        Ok(scaling)
    }

    fn scaling(&self, rope: &Config, scalings: &[Scaling]) -> Result<Option<Scaling>> {
        let Some(kind) = rope.get("rope_type") else {
            let fault = fault!("config.json: the rope scaling has a `factor` but no `rope_type`");
            return rope.get("factor").map_or(Ok(None), |_| Err(fault));
        };
        let name = kind.as_str().unwrap_or_default().to_lowercase();
        let known = Scaling::NAMES.iter().filter(|(_, scaling)| scalings.contains(scaling));
        match known.clone().find(|(known, _)| *known == name) {
            Some(&(_, scaling)) => Ok(Some(scaling)),
            None if name == "default" || name == "mrope" => Ok(None),
            // Dynamic NTK scaling starts only past the stated context length.
            None if name == "dynamic" && scalings.contains(&Scaling::Linear) => Ok(None),
            None => {
                let known: Vec<_> = ["default"].into_iter().chain(known.map(|it| it.0)).collect();
                let class = self.architecture.classes[0];
                Err(fault!("config.json: GGUF cannot state the rope scaling {kind} for {class}")
                    .hint(format!("it can state these as `rope_type`: {}", known.join(", "))))
            }
        }
    }

    /// A `rope_scaling` replaces a flat `rope_parameters` in transformers, base and all. Whoever added
    /// one to a newer config hardly meant that, so pipe does not choose.
    fn check_both_tables(&mut self, merged: &Config) -> Result<()> {
        let table =
            |key| self.config.get(key).and_then(Json::as_object).filter(|it| !it.is_empty());
        let (Some(scaling), Some(parameters)) = (table("rope_scaling"), table("rope_parameters"))
        else {
            return Ok(());
        };
        let (meant, taken) = (merged.rope_theta()?, self.config.under([scaling]).rope_theta()?);
        if parameters.contains_key("rope_theta") && meant != taken {
            let what = format!(
                "hides `rope_parameters` from transformers, which then takes a `rope_theta` of \
                 {taken} and not {meant}: move its keys into `rope_parameters`"
            );
            self.differ("rope_scaling", what);
        }
        Ok(())
    }

    fn stretch(&mut self, kind: &str, factor: f64) -> Result<()> {
        if factor == 0.0 {
            return Err(fault!("config.json: the rope scaling's `factor` is 0"));
        }
        self.set("rope.scaling.type", kind.into());
        self.set_number("rope.scaling.factor", factor);
        Ok(())
    }

    fn factors(&mut self, stem: &str, values: Vec<f32>) {
        self.tensors.push((format!("{stem}.weight"), values));
    }

    fn yarn(&mut self, rope: &Config, dims: usize, kind: Scaling) -> Result<()> {
        let (factor, length) = (rope.rope_factor()?, rope.original_length()?);
        self.stretch("yarn", factor)?;
        self.set_count("rope.scaling.original_context_length", length);
        // llama.cpp multiplies this key by the paper's temperature.
        let mut attn_factor = rope.yarn_attention_factor()? / yarn_mscale(factor, 1.0);
        if let (Scaling::MistralYarn, Some(all_dim)) =
            (kind, rope.number_if_stated("mscale_all_dim")?)
        {
            self.set_number("rope.scaling.yarn_log_multiplier", all_dim);
            attn_factor *= yarn_mscale(factor, all_dim);
        }
        if attn_factor as f32 != 1.0 && kind != Scaling::BareYarn {
            self.set_number("rope.scaling.attn_factor", attn_factor);
        }
        // It ignores the betas and always truncates, which matters only if the ramp then moves.
        let theta = rope.rope_theta()?;
        let range = |betas, truncate| yarn_range(dims, theta, length, betas, truncate);
        let usual = range(Rope::YARN_BETAS, true);
        let mut stated = vec![("truncate", json!(true), Rope::YARN_BETAS)];
        if let Some(&Json::Bool(truncate)) = rope.get("truncate") {
            self.set("rope.scaling.yarn_truncate", Value::Bool(truncate));
        }
        for (at, key) in ["beta_fast", "beta_slow"].into_iter().enumerate() {
            let Some(beta) = rope.number_if_stated(key)?.filter(|&beta| beta > 0.0) else {
                continue;
            };
            self.set_number(&format!("rope.scaling.yarn_{key}"), beta);
            let mut betas = Rope::YARN_BETAS;
            betas[at] = beta;
            if kind != Scaling::MistralYarn {
                stated.push((key, json!(Rope::YARN_BETAS[at]), betas));
            }
        }
        for (key, taken, betas) in stated {
            let Some(value) = rope.get(key) else { continue };
            if range(betas, *value != json!(false)) != usual {
                self.differ(key, format!("is {value}, but llama.cpp's YaRN takes {taken}"));
            }
        }
        Ok(())
    }

    fn long_rope(&mut self, rope: &Config, dims: usize) -> Result<()> {
        let (factor, length) = (rope.rope_factor()?.max(1.0), rope.original_length()? as f64);
        let implied = (1.0 + libm::log(factor) / libm::log(length)).sqrt();
        let attn_factor = rope.number_if_stated("attention_factor")?.unwrap_or(implied);
        self.set_number("rope.scaling.attn_factor", attn_factor);
        for (stem, key) in ROPE_FACTORS[1..].iter().zip(["long_factor", "short_factor"]) {
            let (factors, pairs) = (rope.numbers(key)?, dims / 2);
            if factors.len() != pairs {
                let found = factors.len();
                return Err(fault!("config.json: `{key}` has {found} numbers instead of {pairs}"));
            }
            self.factors(stem, factors.into_iter().map(|factor| factor as f32).collect());
        }
        Ok(())
    }
}

/// What divides each frequency: 1 for short waves, `factor` for long ones, and a blend between.
/// The steps and their precision are torch's, so that the bits are the converter's.
fn llama3_factors(rope: &Config, dims: usize) -> Result<Vec<f32>> {
    let number = |key, default| rope.number_if_stated(key).map(|number| number.unwrap_or(default));
    let (factor, length) = (number("factor", 8.0)? as f32, rope.original_length()? as f64);
    let (low, high) = (number("low_freq_factor", 1.0)?, number("high_freq_factor", 4.0)?);
    let base = rope.rope_theta()?;
    let of_pair = |first: usize| {
        let power = libm::pow(base, f64::from(first as f32 / dims as f32)) as f32;
        let wavelength = power.recip().recip() * TAU as f32;
        if wavelength < (length / high) as f32 {
            1.0
        } else if wavelength > (length / low) as f32 {
            factor
        } else {
            let blend = (wavelength.recip() * length as f32 - low as f32) / (high - low) as f32;
            ((1.0 - blend) / factor + blend).recip()
        }
    };
    Ok((0..dims).step_by(2).map(of_pair).collect())
}
