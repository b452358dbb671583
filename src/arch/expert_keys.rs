//! A config's expert settings, as GGUF's keys.

use serde_json::json;

use super::Keys;
use crate::error::Result;
use crate::format::gguf::{Array, Value};
use crate::nn::Gating;

/// llama.cpp aborts on more.
const MAX_EXPERTS: usize = 1024;

impl Keys<'_> {
    /// `count` is the config's key for the number of experts.
    pub(super) fn experts(&mut self, count: &str) -> Result<()> {
        self.copy_counts(&[("expert_count", count), ("expert_used_count", "num_experts_per_tok")])?;
        if self.config.count(count)? > MAX_EXPERTS {
            self.differ(count, format!("is more than the {MAX_EXPERTS} that llama.cpp loads"));
        }
        Ok(())
    }

    /// Qwen's, which are in every layer. `normalized` is what llama.cpp does with their weights.
    pub(super) fn qwen_experts(&mut self, normalized: bool) -> Result<()> {
        self.experts("num_local_experts")?;
        self.copy_counts(&[("expert_feed_forward_length", "moe_intermediate_size")])?;
        if let Some(n_ff) = self.config.count_if_stated("shared_expert_intermediate_size")? {
            self.set_count("expert_shared_feed_forward_length", n_ff);
        }
        self.assume("norm_topk_prob", json!(normalized));
        let why = format!("{} has no dense layers", self.architecture.name);
        for (key, usual) in [("decoder_sparse_step", json!(1)), ("mlp_only_layers", json!([]))] {
            self.require(key, self.config.get(key).is_none_or(|stated| *stated == usual), &why)?;
        }
        Ok(())
    }

    /// DeepSeek-V3's: a sigmoid with a selection bias, groups, and shared experts.
    pub(super) fn biased_experts(&mut self) -> Result<()> {
        self.weighted_experts(Gating::Sigmoid)?;
        // llama.cpp aborts on groups that are all used, which is the same as having none.
        if self.config.count_or_zero("topk_group")? < self.config.count_or_zero("n_group")? {
            self.copy_counts(&[
                ("expert_group_count", "n_group"),
                ("expert_group_used_count", "topk_group"),
            ])?;
        }
        // transformers ignores these two, and DeepSeek's own code does not.
        self.assume("scoring_func", json!("sigmoid"));
        self.assume("topk_method", json!("noaux_tc"));
        Ok(())
    }

    pub(super) fn weighted_experts(&mut self, gating: Gating) -> Result<()> {
        self.experts("n_routed_experts")?;
        self.copy_counts(&[
            ("expert_feed_forward_length", "moe_intermediate_size"),
            ("expert_shared_count", "n_shared_experts"),
        ])?;
        self.set_count("expert_gating_func", gating as usize);
        self.set("expert_weights_norm", Value::Bool(self.config.flag("norm_topk_prob")?));
        let is_set = self.config.number("routed_scaling_factor")? > 0.0;
        self.require("routed_scaling_factor", is_set, "llama.cpp reads that as not set")?;
        self.copy_numbers(&[("expert_weights_scale", "routed_scaling_factor")])
    }

    /// Counts the layers without experts, which must come first.
    pub(super) fn leading_dense_layers(&mut self) -> Result<()> {
        const KINDS: &str = "mlp_layer_types";
        let mut count = self.config.count_or_zero("first_k_dense_replace")?;
        if let Some(dense) =
            self.config.layer_kinds(KINDS, &[("dense", true), ("sparse", false)])?
        {
            count = dense.iter().take_while(|&&it| it).count();
            self.require(
                KINDS,
                !dense[count..].contains(&true),
                "llama.cpp's dense layers come first",
            )?;
        }
        self.set_count("leading_dense_block_count", count);
        Ok(())
    }

    /// The bound on a gated layer's gate and up values.
    pub(super) fn swiglu_limit(&mut self) -> Result<()> {
        let limit = self.config.number("swiglu_limit")? as f32;
        self.require("swiglu_limit", limit > 1e-6, "llama.cpp reads that as no limit")?;
        for key in ["swiglu_clamp_exp", "swiglu_clamp_shexp"] {
            self.set(key, Array::F32(vec![limit; self.config.layers()? + self.n_drafts]).into());
        }
        Ok(())
    }
}
