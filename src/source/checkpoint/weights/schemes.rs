//! compressed-tensors' `config_groups`: how each module's weights were quantized.

use std::collections::BTreeMap;

use fancy_regex::Regex;
use serde::Deserialize;

use super::method::Method;
use super::scaled::{Block, MATRIX, ROW};
use crate::error::{Result, fault};

const FORMATS: [&str; 9] = [
    "pack-quantized",
    "int-quantized",
    "naive-quantized",
    "float-quantized",
    "mxfp8-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
    "dense",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Scheme {
    pub bits: usize,
    pub is_float: bool,
    pub is_symmetric: bool,
    pub block: Block,
}

pub(super) struct Schemes {
    /// By a module's name or its class.
    named: BTreeMap<String, Scheme>,
    /// Sorted by their text, which is the library's order of precedence.
    patterns: Vec<(Regex, Scheme)>,
}

#[derive(Deserialize)]
struct Group {
    targets: Vec<String>,
    format: Option<String>,
    weights: Option<Stated>,
}

#[derive(Deserialize)]
struct Stated {
    num_bits: Option<usize>,
    r#type: Option<String>,
    symmetric: Option<bool>,
    strategy: Option<String>,
    group_size: Option<i64>,
    block_structure: Option<Block>,
}

impl Schemes {
    pub fn new(method: &Method) -> Result<Self> {
        let require_known = |format: Option<&str>| match format {
            Some(format) if !FORMATS.contains(&format) => {
                Err(method.refusal(&format!("its format is `{format}`")))
            }
            _ => Ok(()),
        };
        require_known(method.keys["format"].as_str())?;
        let mut named = BTreeMap::new();
        for (name, group) in method.keys["config_groups"].as_object().into_iter().flatten() {
            let about = format!("config.json: the config group `{name}`");
            let group = Group::deserialize(group).map_err(|cause| fault!("{about}: {cause}"))?;
            require_known(group.format.as_deref())?;
            let Some(weights) = group.weights else { continue };
            let scheme = weights.scheme().map_err(|fault| fault.about(about))?;
            named.extend(group.targets.into_iter().map(|target| (target, scheme)));
        }
        let mut patterns = Vec::new();
        for (target, &scheme) in &named {
            let Some(pattern) = target.strip_prefix("re:") else { continue };
            let pattern = Regex::new(&format!("^(?:{pattern})"))
                .map_err(|cause| fault!("config.json: the target `{target}`: {cause}"))?;
            patterns.push((pattern, scheme));
        }
        Ok(Self { named, patterns })
    }

    /// The scheme that targets the module's name, or else its class. Modules may be saved under
    /// other names than they were targeted by, so the only scheme of their kind will do too.
    pub fn of(&self, module: &str, is_of_kind: impl Fn(&Scheme) -> bool) -> Option<Scheme> {
        let matches = |(pattern, _): &&(Regex, _)| pattern.is_match(module).unwrap_or(false);
        let class = if module.contains("embed") { "Embedding" } else { "Linear" };
        let targeted = (self.named.get(module))
            .or_else(|| self.patterns.iter().find(matches).map(|(_, scheme)| scheme))
            .or_else(|| self.named.get(class));
        targeted.copied().filter(&is_of_kind).or_else(|| {
            let mut schemes = self.named.values().copied().filter(&is_of_kind);
            schemes.next().filter(|&first| schemes.all(|other| other == first))
        })
    }
}

impl Stated {
    /// With the library's defaults.
    fn scheme(&self) -> Result<Scheme> {
        let bits = self.num_bits.unwrap_or(8);
        if !(1..=8).contains(&bits) {
            return Err(fault!("`num_bits` is {bits}, not 1 to 8"));
        }
        let is_float = match self.r#type.as_deref() {
            None | Some("int") => false,
            Some("float") => true,
            Some(other) => return Err(fault!("pipe does not read weights of the type `{other}`")),
        };
        let block = match (self.strategy.as_deref(), self.group_size, self.block_structure) {
            (Some("tensor"), ..) | (None, None, _) => MATRIX,
            (Some("channel"), ..) | (None, Some(-1), _) => ROW,
            (Some("group" | "tensor_group") | None, Some(size @ 1..), _) => [1, size as usize],
            (Some("block"), _, Some(block)) if !block.contains(&0) => block,
            (strategy, ..) => {
                let strategy = strategy.unwrap_or("group");
                return Err(fault!("the strategy `{strategy}` is unknown, or lacks a valid size"));
            }
        };
        Ok(Scheme { bits, is_float, is_symmetric: self.symmetric.unwrap_or(true), block })
    }
}
