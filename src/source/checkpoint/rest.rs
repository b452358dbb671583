//! Accounts for the checkpoint's tensors that no param has taken, and for the params that found none.

use super::tensors::Converter;
use crate::arch::towers;
use crate::error::{Result, fault, some_of};
use crate::model::Tensor;

/// The name suffixes of tensors that are not weights: masks, rope tables and activation scales.
const BUFFERS: &[&str] = &[
    ".attn.bias",
    ".attn.masked_bias",
    "rotary_emb.inv_freq",
    ".position_ids",
    ".input_scale",
    ".activation_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    // DeepSeek-V4's selection bias for image tokens.
    ".gate.bias_vl",
];

/// Parts of the names of tensors that the converted model never reads: BERT's pooler without a
/// classifier, and SigLIP's.
const UNREAD: &[&str] = &["pooler.dense.", "vision_model.head.", "vision_tower.head."];

fn is_unread(name: &str) -> bool {
    UNREAD.iter().any(|part| name.contains(part))
}

fn quoted(names: Vec<&String>) -> Vec<String> {
    names.into_iter().map(|name| format!("`{name}`")).collect()
}

impl Converter<'_> {
    fn rest(&self) -> impl Iterator<Item = &String> {
        let is_buffer = |name: &str| BUFFERS.iter().any(|end| name.ends_with(end));
        self.parts
            .keys()
            .filter(move |it| !self.used.contains(*it) && !is_buffer(it) && !is_unread(it))
    }

    /// Skips the tensors outside the language model, as transformers does: a value head, towers,
    /// draft layers. An unknown tensor inside it may change the result, and is an error.
    pub fn account_for_the_rest(&mut self, n_layers: usize) -> Result<()> {
        let layers = format!("{}{}.", self.prefix, self.architecture.naming.layers);
        let drafts = n_layers..n_layers + self.config.count_or_zero("num_nextn_predict_layers")?;
        let is_extra = |name: &str| match name.strip_prefix(&layers) {
            Some(rest) => {
                let number = rest.split('.').next().and_then(|number| number.parse().ok());
                number.is_some_and(|number| drafts.contains(&number))
            }
            None => {
                self.prefix.is_empty() || !name.starts_with(self.prefix) || name.contains("mtp.")
            }
        };
        let (in_towers, rest): (Vec<_>, Vec<_>) = self.rest().partition(|name| towers::holds(name));
        // When weights are missing, the unused tensors may be those weights under other names.
        let (extra, unknown) =
            rest.into_iter().partition(|name| self.absent.is_empty() && is_extra(name));
        let unread = self.parts.keys().filter(|it| is_unread(it) && !self.used.contains(*it));
        let kept = in_towers.into_iter().chain(unread);
        let kept = Vec::from_iter(kept.map(|name| Tensor::new(name, self.parts[name].clone())));
        let [extra, unknown] = [extra, unknown].map(quoted);
        self.check(&unknown)?;
        if !extra.is_empty() {
            let names = some_of(&extra);
            self.warnings.push(fault!("left out, since not part of the text model: {names}"));
        }
        self.model.unconverted.extend(kept);
        Ok(())
    }

    /// An unknown tensor in a tower may change its result too.
    pub fn account_for_towers(&mut self) -> Result<()> {
        self.check(&quoted(self.rest().filter(|name| towers::holds(name)).collect()))
    }

    /// For a part that leaves the rest of the checkpoint alone.
    pub fn check_wanted(&mut self) -> Result<()> {
        self.check(&[])
    }

    fn check(&mut self, unknown: &[String]) -> Result<()> {
        let lists = [("absent: ", &self.absent[..]), ("", &self.unfit), ("unknown: ", unknown)];
        let lines: Vec<_> = (lists.into_iter().filter(|(_, items)| !items.is_empty()))
            .map(|(label, items)| format!("{label}{}", some_of(items)))
            .collect();
        if !lines.is_empty() {
            return Err(fault!("the weights do not fit config.json:\n{}", lines.join("\n")));
        }
        for ((setting, problem), names) in &self.odd_biases {
            self.model.differ(setting, fault!("`{setting}`: {problem} {}", some_of(names)));
        }
        Ok(())
    }
}
