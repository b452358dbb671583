//! The `quantization_config` of compressed-tensors.

use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};

use super::{no_online_rotation, size_limit};
use crate::arch::dialect::Vllm;
use crate::error::{Fault, Result};
use crate::export::checkpoint::Group;
use crate::export::{Export, Exporter};
use crate::model::Model;
use crate::quant::{Loader, Numbers, Scheme};

/// A folder for vLLM, and for transformers with the compressed-tensors package.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
pub(in crate::export) struct CompressedTensors {
    split: Option<String>,
}

impl Exporter for CompressedTensors {
    fn check(&self, faults: &mut Vec<Fault>) {
        faults.extend(size_limit(self.split.as_deref()).err());
    }

    fn loader(&self, _: &str, _: bool) -> Option<Loader> {
        Some(Loader::Vllm)
    }

    fn check_online_rotation(&self) -> Result<()> {
        Err(no_online_rotation())
    }

    fn export(&self, model: &Model, export: &mut Export<'_>) -> Result<()> {
        let limit = size_limit(self.split.as_deref())?;
        super::export(model, Loader::Vllm, limit, export, |mut config, groups, _| {
            config.insert(
                "quantization_config".into(),
                quantization_config(groups, model.has_towers()),
            );
            Ok(config)
        })
    }
}

fn quantization_config(groups: &[Group<'_>], has_towers: bool) -> Value {
    let mut targets = IndexMap::<String, (Scheme, IndexSet<String>)>::new();
    let mut ignore = IndexSet::from([Vllm::head().to_owned()]);
    // transformers unpacks experts by the first group with a pattern that mentions them.
    let has_experts = |group: &&Group<'_>| Vllm::is_of_experts(&group.parts()[0].0);
    for group in groups.iter().filter(has_experts).chain(groups) {
        let list = group.scheme().map_or(&mut ignore, |it| {
            &mut targets.entry(it.to_string()).or_insert((it, IndexSet::new())).1
        });
        let matrices = group.parts().iter().filter(|(_, shape)| shape.extents().len() > 1);
        list.extend(matrices.filter_map(|(name, _)| Vllm::target(name, has_towers)));
    }
    let formats = IndexSet::<_>::from_iter(targets.values().map(|it| format(it.0)));
    let is_uniform = targets.len() == 1;
    let group = |(number, (scheme, targets)): (usize, (Scheme, IndexSet<String>))| {
        let targets = if is_uniform { vec!["Linear".into()] } else { Vec::from_iter(targets) };
        let group = json!({
            "targets": targets,
            "format": format(scheme),
            "weights": weights(scheme),
            "input_activations": activations(scheme),
        });
        (format!("group_{number}"), group)
    };
    json!({
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": if formats.len() == 1 { formats[0] } else { "mixed-precision" },
        "config_groups": Value::from_iter(targets.into_values().enumerate().map(group)),
        "ignore": Vec::from_iter(ignore),
    })
}

fn format(scheme: Scheme) -> &'static str {
    match scheme.numbers {
        Numbers::Fp8 | Numbers::Fp8Block => "float-quantized",
        Numbers::Nvfp4 => "nvfp4-pack-quantized",
        Numbers::Mxfp4 => "mxfp4-pack-quantized",
        _ => "pack-quantized",
    }
}

fn weights(scheme: Scheme) -> Value {
    let (strategy, more) = match scheme.numbers {
        Numbers::Fp8 => ("channel", None),
        Numbers::Fp8Block => {
            ("block", Some(("block_structure", json!([Scheme::BLOCK, Scheme::BLOCK]))))
        }
        Numbers::Nvfp4 => ("tensor_group", Some(("scale_dtype", json!("torch.float8_e4m3fn")))),
        Numbers::Mxfp4 => ("group", Some(("scale_dtype", json!("torch.uint8")))),
        _ => ("group", None),
    };
    let mut keys = json!({
        "num_bits": scheme.bits(),
        "type": if scheme.is_of_integers() { "int" } else { "float" },
        "symmetric": scheme.numbers != Numbers::ZeroPoint,
        "strategy": strategy,
        "dynamic": false,
    });
    let group = strategy.ends_with("group").then(|| ("group_size", json!(scheme.group)));
    group.into_iter().chain(more).for_each(|(key, value)| keys[key] = value);
    keys
}

/// The runtime takes their scales as it goes, so nothing is stored for them.
fn activations(scheme: Scheme) -> Value {
    let mut keys = json!({ "num_bits": 8, "type": "float", "symmetric": true, "dynamic": true });
    match scheme.numbers {
        Numbers::Fp8 => keys["strategy"] = "token".into(),
        Numbers::Fp8Block => {
            (keys["strategy"], keys["group_size"]) = ("group".into(), Scheme::BLOCK.into())
        }
        _ => keys = Value::Null,
    }
    keys
}
