//! The `quantization` of an MLX folder.

use serde_json::{Value, json};

use super::{no_online_rotation, size_limit};
use crate::arch::dialect;
use crate::error::{Fault, Result};
use crate::export::checkpoint::{Group, most_by_bytes};
use crate::export::{Export, Exporter, unless_bare};
use crate::model::Model;
use crate::quant::{Loader, Scheme};

/// A folder for mlx-lm, and the programs built on it.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
pub(in crate::export) struct Mlx {
    split: Option<String>,
}

impl Exporter for Mlx {
    fn check(&self, faults: &mut Vec<Fault>) {
        faults.extend(size_limit(self.split.as_deref()).err());
    }

    fn loader(&self, _: &str, _: bool) -> Option<Loader> {
        Some(Loader::Mlx)
    }

    fn check_online_rotation(&self) -> Result<()> {
        Err(no_online_rotation())
    }

    fn export(&self, model: &Model, export: &mut Export<'_>) -> Result<()> {
        let limit = size_limit(self.split.as_deref())?;
        super::export(model, Loader::Mlx, limit, export, |config, groups, export| {
            let dialect = dialect::Mlx::of(model.checkpoint_config(Loader::Mlx)?)?;
            let mut config = match dialect.config(config.clone(), model.is_tied()) {
                Err(_) if export.bare => config,
                restated => restated.map_err(|it| unless_bare(it, "write another format"))?,
            };
            let quantization = quantization(groups);
            config.insert("quantization".into(), quantization.clone());
            config.insert("quantization_config".into(), quantization);
            Ok(config)
        })
    }
}

/// The usual type, and an entry for each module in another.
fn quantization(groups: &[Group<'_>]) -> Value {
    let keys = |scheme: Scheme| {
        let mode = if scheme.is_of_integers() { "affine" } else { "mxfp4" };
        json!({ "group_size": scheme.group, "bits": scheme.bits(), "mode": mode })
    };
    let usual = most_by_bytes(groups, Group::scheme).expect("some matrix is quantized");
    let mut quantization = keys(usual);
    for group in groups {
        let Some(scheme) = group.scheme().filter(|it| *it != usual) else { continue };
        for (name, _) in group.parts() {
            quantization[name.trim_end_matches(".weight")] = keys(scheme);
        }
    }
    quantization
}
