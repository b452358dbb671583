//! Types and presets, as a recipe writes them.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use super::presets::Preset;
use crate::error::{Result, fault};
use crate::format::parse_size;
use crate::quant::{Encoding, GgmlType, Grid, Scales, Scheme};

/// A type in any of its forms. `KEEP` says whether `"keep"` is one.
#[derive(Debug, serde::Deserialize, JsonSchema)]
#[serde(untagged)]
#[schemars(inline)]
pub(crate) enum Type<const KEEP: bool = false> {
    Named(TypeName<KEEP>),
    Grid(GridType),
}

/// MNN's grid.
#[derive(Debug, serde::Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct GridType {
    /// The bits of a weight.
    #[schemars(range(min = 1, max = 8))]
    bits: u8,
    /// The input channels that share a scale: a multiple of 16. Without it, each output channel has one.
    #[schemars(range(min = 1))]
    block: Option<u32>,
    /// Whether a group has only a scale, and no least value.
    #[serde(default)]
    symmetric: bool,
    #[serde(default)]
    scales: Scales,
}

impl GridType {
    fn parse(&self) -> Result<Grid> {
        let Self { bits, block, symmetric, scales } = *self;
        match block.map(|block| block as usize) {
            Some(block) if !block.is_multiple_of(Grid::BLOCK_MULTIPLE) => {
                Err(fault!("MNN's low-memory mode would misread blocks of {block}")
                    .hint("use a multiple of 16, such as 32 or 64, or leave `block` out"))
            }
            block => Ok(Grid { bits, block, area: 1, symmetric, scales }),
        }
    }
}

impl<const KEEP: bool> Type<KEEP> {
    /// `None` is `"keep"`.
    pub fn encoding(&self) -> Result<Option<Encoding>> {
        match self {
            Self::Named(name) => name.parse(),
            Self::Grid(grid) => Ok(Some(Encoding::Grid(grid.parse()?))),
        }
    }
}

#[derive(Debug, serde::Deserialize)]
pub(crate) struct TypeName<const KEEP: bool>(String);

impl<const KEEP: bool> TypeName<KEEP> {
    fn known() -> impl Iterator<Item = &'static str> {
        let types = GgmlType::ALL.iter().filter(|kind| kind.can_encode());
        types
            .map(|kind| kind.name())
            .chain(Scheme::all().map(|it| it.0))
            .chain(KEEP.then_some("keep"))
    }

    pub fn parse(&self) -> Result<Option<Encoding>> {
        let name = self.0.as_str();
        match Self::known().any(|known| known.eq_ignore_ascii_case(name)) {
            true => Ok(GgmlType::from_name(name)
                .map(Encoding::Ggml)
                .or(Scheme::from_name(name).map(Encoding::Scheme))),
            false => Err(fault!("unknown type `{name}`").suggest(name, Self::known())),
        }
    }
}

#[derive(Debug, serde::Deserialize)]
pub(crate) struct PresetName(String);

impl PresetName {
    pub fn parse(&self) -> Result<&'static Preset> {
        let name = self.0.as_str();
        Preset::from_name(name)
            .ok_or_else(|| fault!("unknown preset `{name}`").suggest(name, Preset::names()))
    }
}

/// A size, in bytes or as that of a preset.
pub(crate) enum Aim {
    Preset(&'static Preset),
    Bytes(u64),
}

impl Aim {
    pub fn parse(text: &str) -> Result<Self> {
        match Preset::from_name(text) {
            Some(preset) => Ok(Self::Preset(preset)),
            None if text.starts_with(char::is_alphabetic) => {
                Err(fault!("`{text}` is not a size or a preset")
                    .hint("write one such as 4GB or Q4_K_M")
                    .suggest(text, Preset::names()))
            }
            None => Ok(Self::Bytes(parse_size(text)? as u64)),
        }
    }
}

impl<const KEEP: bool> JsonSchema for TypeName<KEEP> {
    fn schema_name() -> Cow<'static, str> {
        if KEEP { "TypeNameOrKeep" } else { "TypeName" }.into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        names_in_any_case(
            "A type of ggml, compressed-tensors or MLX, in any letter case.",
            Self::known(),
        )
    }
}

impl JsonSchema for PresetName {
    fn schema_name() -> Cow<'static, str> {
        "PresetName".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        names_in_any_case(
            "A preset of llama-quantize, its `_L` or `_XL` variant, or one for compressed-tensors or MLX, in any letter case.",
            Preset::names(),
        )
    }
}

/// A JSON schema's `enum` cannot ignore case, so a pattern admits the other spellings.
fn names_in_any_case(description: &str, names: impl Iterator<Item = &'static str>) -> Schema {
    let names: Vec<_> = names.collect();
    let either_case = |letter: char| match letter.is_ascii_alphabetic() {
        true => format!("[{}{}]", letter.to_ascii_uppercase(), letter.to_ascii_lowercase()),
        false => letter.to_string(),
    };
    let choices: Vec<String> =
        names.iter().map(|name| name.chars().map(either_case).collect()).collect();
    json_schema!({
        "description": description,
        "anyOf": [{ "enum": names }, { "type": "string", "pattern": format!("^({})$", choices.join("|")) }],
    })
}
