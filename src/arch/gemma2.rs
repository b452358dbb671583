//! Gemma 2: a norm on both sides of each sublayer, sliding windows and soft caps.

use serde_json::json;

use super::rope_keys::DEFAULT_THETA;
use super::{Architecture, DECODER, Keys, Scaling};
use crate::error::{Result, fault};
use crate::nn::{
    Activation, Attention, Block, Hparams, Layer, Mlp, Naming, Rope, RopeStyle, Tower, Tying,
};

pub(super) const GEMMA2: Architecture = Architecture {
    name: "gemma2",
    model_type: "gemma2",
    classes: &["Gemma2ForCausalLM", "Gemma2Model"],
    defaults: r#"{
        "max_position_embeddings": 8192, "num_key_value_heads": 4, "head_dim": 256,
        "rms_norm_eps": 1e-6, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
        "sliding_window": 4096, "attn_logit_softcapping": 50, "final_logit_softcapping": 30
    }"#,
    naming: &Naming { norm_plus_one: Some(&[]), ..Naming::LLAMA },
    keys,
    build,
    ..DECODER
};

const FAMILY: Family = Family { period: 2, layers_of_27b: 46 };

/// The keys of the soft caps, and what llama.cpp takes without them. It cannot turn them off.
const SOFTCAPS: [(&str, f32); 2] =
    [("attn_logit_softcapping", 50.0), ("final_logit_softcapping", 30.0)];

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    let config = keys.config;
    // llama.cpp's converter leaves the default base out.
    match config.rope().rope_theta()? == DEFAULT_THETA {
        true => keys.rope_scaling(Scaling::USUAL, config.head_dim()?)?,
        false => keys.rope(Scaling::USUAL, config.head_dim()?)?,
    };
    match FAMILY.keys(keys, FAMILY.period)? {
        // llama.cpp aborts on a Gemma 2 with no window. One as long as the context hides nothing.
        1 => keys.copy_counts(&[("attention.sliding_window", "max_position_embeddings")])?,
        period => FAMILY.set_period(keys, period),
    }
    for (key, usual) in SOFTCAPS {
        match keys.config.number_if_stated(key)?.filter(|&cap| cap > 0.0) {
            Some(cap) => keys.set_number(key, cap),
            None => keys.differ(key, format!("is off, but llama.cpp takes {usual}")),
        }
    }
    Ok(())
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let rope = Rope::new(hp, RopeStyle::NeoX)?;
    let [scores, logits] = SOFTCAPS.map(|(key, usual)| hp.number_if_set(key).unwrap_or(usual));
    let tower = FAMILY.tower(hp, |layer, _| Attention::new(layer).rope(&rope).softcap(scores))?;
    Ok(tower.softcap_logits(Some(logits)).tied(Tying::Always))
}

/// What llama.cpp knows of a Gemma generation without any key.
pub(super) struct Family {
    /// The last of each this many blocks has no sliding window.
    pub period: usize,
    /// The 27B model, known by its depth, scales queries by n_embd / n_heads and not by head_dim.
    pub layers_of_27b: usize,
}

impl Family {
    fn query_scalar(
        &self,
        n_layers: usize,
        n_embd: usize,
        n_heads: usize,
        head_dim: usize,
    ) -> usize {
        if n_layers == self.layers_of_27b { n_embd / n_heads } else { head_dim }
    }

    /// `period` is the checkpoint's where it has no `layer_types`. Returns the true one.
    pub fn keys(&self, keys: &mut Keys<'_>, period: usize) -> Result<usize> {
        let config = keys.config;
        keys.trunk()?;
        keys.head_dim()?;
        let period = config.sliding_layers()?.map_or(Ok(period), |it| self.period_of(&it))?;
        if period != 1 {
            keys.copy_counts(&[("attention.sliding_window", "sliding_window")])?;
            // llama.cpp's window would look back only, where transformers' looks both ways.
            keys.assume("is_causal", json!(true));
        }
        let [n_layers, n_embd, n_heads] =
            ["num_hidden_layers", "hidden_size", "num_attention_heads"]
                .map(|key| config.count(key));
        let scalar = self.query_scalar(n_layers?, n_embd?, n_heads?, config.head_dim()?);
        keys.assume("query_pre_attn_scalar", json!(scalar));
        keys.assume("use_bidirectional_attention", json!(false));
        keys.assume_activation("hidden_activation", Activation::Gelu);
        Ok(period)
    }

    pub fn set_period(&self, keys: &mut Keys<'_>, period: usize) {
        if period != self.period {
            keys.set_count("attention.sliding_window_pattern", period);
        }
    }

    fn period_of(&self, sliding: &[bool]) -> Result<usize> {
        let fits = |&period: &usize| {
            (1..).zip(sliding).all(|(layer, slides)| *slides == (layer % period != 0))
        };
        std::iter::once(self.period).chain(1..=sliding.len() + 1).find(fits).ok_or_else(|| {
            fault!("config.json: the full-attention layers of `layer_types` are not evenly spaced")
        })
    }

    /// `attention` is told whether the block has a sliding window.
    pub fn tower(
        &self,
        hp: &Hparams<'_>,
        attention: impl Fn(Layer<'_>, bool) -> Attention,
    ) -> Result<Tower> {
        let scalar = self.query_scalar(hp.n_layers, hp.n_embd, hp.n_heads, hp.head_dim()?);
        let tower = Tower::decoder(hp, |layer| {
            let window = layer.sliding_window(self.period)?;
            let attention = attention(layer, window.is_some()).sliding_window(window);
            let attention = attention.scale(Some(1.0 / (scalar as f32).sqrt()));
            Ok(Block::sandwich_norm(
                layer,
                attention,
                Mlp::gated(layer, Activation::Gelu)?,
                layer.post_norms(),
            ))
        });
        Ok(tower?.scale_embedding((hp.n_embd as f32).sqrt()))
    }
}
