//! config.json in the spelling that mlx-lm reads. It falls back on defaults of its own, in silence,
//! for keys that transformers saves under other names or leaves out.

use serde_json::{Map, Value, json};

use super::Mlx;
use crate::arch::config::{Config, TIED};
use crate::error::{Result, fault};

type Table = Map<String, Value>;

const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";
const FULL: &str = "full_attention";

impl Mlx {
    /// `stated` is the config for transformers. Fails where mlx-lm would compute something else.
    pub fn config(&self, mut stated: Table, is_tied: bool) -> Result<Table> {
        let model_type = self.architecture.model_type;
        if self.family.is_tied == Some(!is_tied) {
            let what = if is_tied { "a head of its own" } else { "the embedding as the head" };
            return Err(fault!("mlx-lm always gives `{model_type}` {what}, unlike this model"));
        }
        stated.retain(|key, _| !matches!(key.as_str(), "vision_config" | "audio_config"));
        let nested = stated.shift_remove("text_config").and_then(|it| it.as_object().cloned());
        let mut text = nested.clone().unwrap_or_else(|| stated.clone());
        self.fill_in(&mut text)?;
        self.restate_rope(&mut text)?;
        text.insert(TIED.into(), is_tied.into());
        (self.family.amend)(&mut text, &self.config)?;
        text.values_mut().for_each(without_infinity);
        if nested.is_none() && self.wrapper.is_none() {
            return Ok(text);
        }
        if nested.is_none() {
            stated.retain(|key, _| key.ends_with("dtype") || key.ends_with("_token_id"));
        }
        text.insert("model_type".into(), model_type.into());
        stated.extend(self.wrapper.map(|name| ("model_type".into(), name.into())));
        stated.insert("vocab_size".into(), text["vocab_size"].clone());
        stated.insert(TIED.into(), is_tied.into());
        stated.insert("text_config".into(), text.into());
        Ok(stated)
    }

    fn fill_in(&self, text: &mut Table) -> Result<()> {
        let parse = |json| serde_json::from_str::<Table>(json).expect("defaults are a JSON object");
        let (usual, config) = (parse(self.architecture.defaults), &self.config);
        let aliased =
            self.architecture.aliases.iter().filter(|it| config.get(it.1).is_some()).map(|it| it.0);
        for key in usual.keys().map(String::as_str).chain(aliased).chain(["vocab_size"]) {
            if !text.contains_key(key) {
                copy(text, config, &[key]);
            }
        }
        if let Some(experts) = config
            .get("num_local_experts")
            .filter(|_| self.architecture.aliases.iter().any(|it| it.1 == "num_experts"))
        {
            text.insert("num_experts".into(), experts.clone());
        }
        for (key, value) in parse(self.family.defaults) {
            text.entry(key).or_insert(value);
        }
        text.entry("model_type").or_insert(self.architecture.model_type.into());
        let heads = config.count("num_attention_heads")?;
        let kv_heads = config.count_if_stated("num_key_value_heads")?.unwrap_or(heads);
        text.insert("num_key_value_heads".into(), kv_heads.into());
        text.insert("head_dim".into(), config.head_dim()?.into());
        Ok(())
    }

    /// Most of its models read only `rope_theta` and `rope_scaling`, and not `rope_parameters`.
    fn restate_rope(&self, text: &mut Table) -> Result<()> {
        let rope = self.config.rope();
        text.insert("rope_theta".into(), rope.rope_theta()?.into());
        copy(text, &rope, &["partial_rotary_factor"]);
        let kind = rope.text("rope_type").filter(|it| !matches!(*it, "default" | "mrope"));
        let Some(kind) = kind else {
            text.entry("rope_scaling").or_insert(Value::Null);
            return Ok(());
        };
        let model_type = self.architecture.model_type;
        if !self.family.scalings.contains(&kind) {
            return Err(fault!(
                "mlx-lm does not apply the rope scaling `{kind}` to `{model_type}`"
            ));
        }
        let table = self.config.get("rope_scaling").or(self.config.get("rope_parameters"));
        let table = table.and_then(|it| it.get(FULL).unwrap_or(it).as_object());
        let mut scaling = table.cloned().unwrap_or_default();
        scaling.extend(["type", "rope_type"].map(|key| (key.into(), kind.into())));
        scaling.retain(|key, value| key != "rope_theta" && !value.is_null());
        copy(&mut scaling, &rope, &[ORIGINAL_LENGTH]);
        if kind == "yarn" {
            scaling.insert("factor".into(), rope.rope_factor()?.into());
            scaling.insert(ORIGINAL_LENGTH.into(), rope.original_length()?.into());
            // mlx-lm takes the gain from the factor and these two alone.
            let gain = |key, usual| -> Result<f64> {
                let weight = rope.number_if_stated(key)?.unwrap_or(usual);
                Ok(crate::nn::yarn_mscale(rope.rope_factor()?, weight))
            };
            let (taken, wanted) = (
                gain("mscale", 1.0)? / gain("mscale_all_dim", 0.0)?,
                rope.yarn_attention_factor()?,
            );
            if (taken / wanted - 1.0).abs() > 1e-3 {
                return Err(fault!(
                    "mlx-lm would take {taken:.4} for YaRN's attention factor of {wanted:.4}"
                ));
            }
        }
        text.insert("rope_scaling".into(), scaling.into());
        Ok(())
    }
}

fn copy(text: &mut Table, config: &Config, keys: &[&str]) {
    text.extend(keys.iter().filter_map(|&key| Some((key.into(), config.get(key)?.clone()))));
}

/// JSON has no infinity, and a limit this large does as well.
fn without_infinity(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(without_infinity),
        _ if value["__float__"] == "Infinity" || *value == "Infinity" => *value = json!(1e38),
        _ => {}
    }
}

/// States `layer_types` as the period of its full-attention layers.
fn period(text: &mut Table, config: &Config, key: &str) -> Result<()> {
    let Some(kinds) = config.get("layer_types").and_then(Value::as_array) else { return Ok(()) };
    let period = 1 + kinds.iter().position(|it| it == FULL).unwrap_or(kinds.len());
    if (1..).zip(kinds).any(|(layer, kind)| (kind == FULL) != (layer % period == 0)) {
        return Err(fault!(
            "mlx-lm takes `layer_types` only with full attention at even distances"
        ));
    }
    text.insert(key.into(), period.into());
    Ok(())
}

pub(super) fn attention_interval(text: &mut Table, config: &Config) -> Result<()> {
    let share = text.entry("partial_rotary_factor").or_insert(json!(0.25)).clone();
    let mut rope = text["rope_scaling"].as_object().cloned().unwrap_or_default();
    rope.entry("rope_type").or_insert("default".into());
    rope.insert("rope_theta".into(), text["rope_theta"].clone());
    let stated = text.entry("rope_parameters").or_insert(rope.into());
    stated.as_object_mut().map(|it| it.entry("partial_rotary_factor").or_insert(share));
    period(text, config, "full_attention_interval")
}

pub(super) fn window_pattern(text: &mut Table, config: &Config) -> Result<()> {
    period(text, config, "sliding_window_pattern")
}

pub(super) fn gemma3(text: &mut Table, config: &Config) -> Result<()> {
    let local =
        config.get("rope_parameters").and_then(|it| it.pointer("/sliding_attention/rope_theta"));
    text.extend(local.map(|theta| ("rope_local_base_freq".into(), theta.clone())));
    window_pattern(text, config)
}

pub(super) fn gemma4(text: &mut Table, config: &Config) -> Result<()> {
    copy(text, config, &["layer_types", "global_head_dim", "num_global_key_value_heads"]);
    text.shift_remove("rope_scaling");
    text.entry("final_logit_softcapping").or_insert(Value::Null);
    text.entry("num_kv_shared_layers").or_insert(0.into());
    text.entry("use_double_wide_mlp").or_insert(false.into());
    Ok(())
}

pub(super) fn minimax(text: &mut Table, config: &Config) -> Result<()> {
    let share = config.rope().number_if_stated("partial_rotary_factor")?.unwrap_or(1.0);
    text.entry("rotary_dim").or_insert(((config.head_dim()? as f64 * share) as usize).into());
    text.entry("shared_intermediate_size").or_insert(0.into());
    Ok(())
}

pub(super) fn gpt2(text: &mut Table, config: &Config) -> Result<()> {
    text.entry("n_ctx").or_insert(config.count("max_position_embeddings")?.into());
    Ok(())
}

pub(super) fn lfm2(text: &mut Table, config: &Config) -> Result<()> {
    text.entry("block_dim").or_insert(config.count("hidden_size")?.into());
    Ok(())
}

pub(super) fn deepseek(text: &mut Table, config: &Config) -> Result<()> {
    let indexers = config.get("indexer_types").and_then(Value::as_array);
    if indexers.is_some_and(|it| it.iter().any(|kind| kind == "shared")) {
        return Err(fault!(
            "mlx-lm needs an indexer in each layer, and `indexer_types` shares some"
        ));
    }
    if config.get("rope_interleave").is_some_and(|it| *it == false) {
        return Err(fault!("mlx-lm always interleaves this rope, and `rope_interleave` is false"));
    }
    let rope = json!({ "rope_type": "default", "rope_theta": text["rope_theta"] });
    if text["rope_scaling"].is_null() {
        text.entry("rope_parameters").or_insert(rope);
    }
    Ok(())
}

pub(super) fn nemotron(text: &mut Table, config: &Config) -> Result<()> {
    copy(text, config, &["n_groups", "conv_kernel", "time_step_limit"]);
    for key in ["attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias"] {
        text.entry(key).or_insert(false.into());
    }
    Ok(())
}

pub(super) fn granite_hybrid(text: &mut Table, config: &Config) -> Result<()> {
    let kinds = config.get("layer_types").and_then(Value::as_array).into_iter().flatten();
    let old_name =
        |kind: &Value| if kind == FULL || kind == "attention" { "attention" } else { "mamba" };
    text.insert("layer_types".into(), kinds.map(old_name).collect());
    text.entry("time_step_limit").or_insert(json!([0.0, 1e38]));
    let positions = config.text("position_embedding_type").unwrap_or("nope");
    text.insert("position_embedding_type".into(), positions.into());
    Ok(())
}
