//! The `match` and `layers` keys, which pick tensors by name.

use std::ops::RangeInclusive;

use globset::{Glob, GlobBuilder, GlobSet};

use crate::arch::role::layer_of;
use crate::error::{Fault, Result, fault};
use crate::model::Tensor;

/// globset compiles a glob to a regex, whose size it limits.
const MAX_GLOB_BYTES: usize = 16 << 10;
const MAX_GLOBS: usize = 4096;
const SHORTER: &str = "use `*` and `layers` instead of naming each tensor";

/// A glob, or a list of globs, over the whole GGUF or checkpoint name of a tensor. `*` crosses dots
/// and `{a,b}` chooses.
#[derive(Clone, Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(untagged)]
pub(crate) enum Match {
    One(String),
    Any(#[schemars(length(min = 1))] Vec<String>),
}

/// Layer numbers and inclusive ranges, counted from 0: `"0-2,29"`.
#[derive(Clone, Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(untagged)]
pub(crate) enum Layers {
    List(String),
    One(u32),
}

/// A [`Match`] and its [`Layers`], parsed.
pub(crate) struct Matcher {
    globs: Vec<Glob>,
    compiled: GlobSet,
    layers: Option<Vec<RangeInclusive<usize>>>,
    /// The JSON pointer of the table that holds the keys.
    table: String,
}

impl Matcher {
    /// `table` points to the table that holds the keys: `/rules/0`, or nothing for the stage's own.
    pub fn new(globs: &Match, layers: Option<&Layers>, table: &str) -> Result<Self> {
        let globs = match globs {
            Match::One(glob) => vec![parse(glob, format!("{table}/match"))?],
            Match::Any(globs) if globs.len() > MAX_GLOBS => {
                let fault =
                    fault!("`match` has {} globs, and the limit is {MAX_GLOBS}", globs.len());
                return Err(fault.hint(SHORTER).at(format!("{table}/match")));
            }
            Match::Any(globs) => (globs.iter().enumerate())
                .map(|(index, glob)| parse(glob, format!("{table}/match/{index}")))
                .collect::<Result<_>>()?,
        };
        let compiled = GlobSet::new(&globs).map_err(|cause| {
            fault!("`match` cannot be compiled: {}", cause.kind()).at(format!("{table}/match"))
        })?;
        let layers = layers.map(Layers::ranges).transpose();
        let layers = layers.map_err(|fault| fault.at(format!("{table}/layers")))?;
        Ok(Self { globs, compiled, layers, table: table.to_owned() })
    }

    pub fn matches(&self, tensor: &Tensor) -> bool {
        tensor.names().any(|name| self.matches_name(name))
    }

    pub fn matches_name(&self, name: &str) -> bool {
        let in_layers = |ranges: &[RangeInclusive<usize>]| {
            layer_of(name).is_some_and(|layer| ranges.iter().any(|range| range.contains(&layer)))
        };
        self.globs_match(name) && self.layers.as_deref().is_none_or(in_layers)
    }

    fn globs_match(&self, name: &str) -> bool {
        self.compiled.is_match(name)
    }

    /// The fault for matching none of `tensors`, with the nearest name as its hint.
    pub fn nothing_in(&self, tensors: &[Tensor]) -> Fault {
        let names = || tensors.iter().flat_map(Tensor::names);
        let outside_layers = names().filter(|name| self.globs_match(name));
        if let Some(last) = outside_layers.max_by_key(|name| layer_of(name)) {
            let hint = match layer_of(last) {
                Some(layer) => format!("it matches up to layer {layer}: did you mean `{last}`?"),
                None => format!("`{last}` is in no layer: leave out `layers`"),
            };
            let fault = fault!("{self} matches no tensor in these layers");
            return fault.hint(hint).at(format!("{}/layers", self.table));
        }
        let fault = fault!("{self} matches no tensor").at(format!("{}/match", self.table));
        // Similarity by shared bigrams, unlike edit distance, tolerates the text that a `*`
        // matches.
        let likeness = |name: &str| {
            let each =
                self.globs.iter().take(16).map(|glob| strsim::sorensen_dice(glob.glob(), name));
            each.fold(0.0, f64::max)
        };
        match names().min_by(|a, b| likeness(b).total_cmp(&likeness(a))) {
            Some(near) => {
                fault.hint(format!("did you mean `{near}`? A glob covers the whole name"))
            }
            None => fault,
        }
    }
}

impl std::fmt::Display for Matcher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let globs: Vec<_> = self.globs.iter().map(|glob| format!("`{}`", glob.glob())).collect();
        f.write_str(&globs.join(" or "))
    }
}

fn parse(glob: &str, key: String) -> Result<Glob> {
    if glob.len() > MAX_GLOB_BYTES {
        let fault = fault!("this glob has {} bytes, and the limit is {MAX_GLOB_BYTES}", glob.len());
        return Err(fault.hint(SHORTER).at(key));
    }
    // The default for backslashes differs between operating systems.
    let built = GlobBuilder::new(glob).backslash_escape(true).empty_alternates(true).build();
    built.map_err(|cause| fault!("`{glob}` is not a glob: {}", cause.kind()).at(key))
}

impl Layers {
    fn ranges(&self) -> Result<Vec<RangeInclusive<usize>>> {
        let list = match self {
            Self::One(layer) => return Ok(vec![*layer as usize..=*layer as usize]),
            Self::List(list) => list,
        };
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let range = first.trim().parse().ok()?..=last.trim().parse().ok()?;
            (!range.is_empty()).then_some(range)
        };
        list.split(',').map(range).collect::<Option<_>>().ok_or_else(|| {
            fault!("`{list}` is not a list of layers")
                .hint("write numbers and rising ranges, as in \"0-2,29\"")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flow::Node;
    use crate::tensor::Shape;

    fn matcher(glob: &str, layers: Option<&str>) -> Result<Matcher> {
        let layers = layers.map(|list| Layers::List(list.into()));
        Matcher::new(&Match::One(glob.into()), layers.as_ref(), "/rules/0")
    }

    fn tensors() -> Vec<Tensor> {
        let node = Node::constant(Shape::new(vec![1]).unwrap(), vec![0.0]);
        let names = ["output", "blk.0.ffn_up", "blk.0.ffn_down", "blk.1.ffn_up", "blk.1.ffn_down"];
        names.map(|name| Tensor::new(format!("{name}.weight"), node.clone())).into()
    }

    #[test]
    fn a_glob_covers_the_whole_of_either_name() {
        let mut tensor = tensors().remove(2);
        tensor.checkpoint_name = Some("model.layers.0.mlp.down_proj.weight".into());
        let matches = |glob| matcher(glob, None).unwrap().matches(&tensor);
        assert!(
            ["*", "blk.*.ffn_{up,down}{,_exps}.weight", "*.down_proj.*"].into_iter().all(matches)
        );
        assert!(!["ffn_down", "blk.*.ffn_down", "*.up_proj.*"].into_iter().any(matches));
    }

    #[test]
    fn layers_narrow_a_match() {
        let matcher = matcher("*", Some("0-2, 29")).unwrap();
        let layers = (0..40).filter(|layer| matcher.matches_name(&format!("blk.{layer}.x")));
        assert_eq!(layers.collect::<Vec<_>>(), [0, 1, 2, 29]);
        assert!(!matcher.matches_name("output.weight"));
    }

    #[test]
    fn malformed_keys_are_blamed() {
        for layers in ["", "2-1", "1-", "-1", "a", "1,,2"] {
            assert_eq!(matcher("*", Some(layers)).err().unwrap().key.unwrap(), "/rules/0/layers");
        }
        assert_eq!(matcher("{a", None).err().unwrap().key.unwrap(), "/rules/0/match");
    }

    #[test]
    fn any_glob_within_the_limit_compiles_or_is_refused() {
        for unit in ["*a", "?", "[!ab]", "{a,b}"] {
            assert!(matcher(&unit.repeat(MAX_GLOB_BYTES / unit.len()), None).is_ok(), "{unit}");
        }
        let nested = |depth| format!("{}a{}", "{b,".repeat(depth), "}".repeat(depth));
        assert!(matcher(&nested(32), None).unwrap().matches_name("a"));
        assert!(matcher(&nested(101), None).is_err());
    }

    #[test]
    fn no_match_suggests_the_nearest_name() {
        let hint =
            |glob, layers| matcher(glob, layers).unwrap().nothing_in(&tensors()).hint.unwrap();
        for typo in ["blk.*.ffn_dwon.weight", "*ffn_dwon*", "ffn_down"] {
            assert!(hint(typo, None).contains("`blk.0.ffn_down.weight`"), "{typo}");
        }
        assert!(hint("*ffn_down*", Some("9")).contains("`blk.1.ffn_down.weight`"));
    }
}
