//! A tower's scale groups, bound to a model's tensors.

use super::{Model, Tensor};
use crate::arch;
use crate::error::{Fault, Result, fault};
use crate::flow::Fact;
use crate::nn::{Channels, Param, Space};

/// A [`crate::nn::ScaleGroup`] as indices of tensors.
#[derive(Clone)]
pub(crate) struct Group {
    pub space: Space,
    /// A weight, then its bias if it has one. The channels are a matrix's last rows, or a vector's
    /// last elements.
    pub producers: Vec<usize>,
    /// Matrices whose columns read the channels.
    pub consumers: Vec<usize>,
    pub channels: Channels,
}

/// A group that `equalize` has scaled at the greatest strength, which `quantize` may still lower.
#[derive(Clone)]
pub(crate) struct OpenGroup {
    pub group: Group,
    pub factors: Fact<Vec<f32>>,
    /// The group's consumers before they were equalized.
    pub consumers: Vec<Tensor>,
}

pub(crate) struct ScaleGroups {
    /// The last is the final norm's, if it has one. With a tied head that has no consumer.
    pub groups: Vec<Group>,
    pub embedding: usize,
    /// The head's name in GGUF and in checkpoints, also where it is tied.
    pub head_names: [String; 2],
    /// The weights and biases whose rows are added to the residual stream, or why that stream cannot
    /// be rotated.
    pub writers: Result<Vec<usize>, &'static str>,
}

impl ScaleGroups {
    /// Fails unless the architecture accounts for every tensor, since rescaling or rotating
    /// channels must reach every tensor that uses them.
    pub fn of(model: &Model) -> Result<Self> {
        let tower = model.tower().ok_or_else(|| unknown(model))?.map_err(|fault| {
            fault.about("a change might alter what the model computes").hint("leave this stage out")
        })?;
        let indices = model.indices();
        let weight = |param: &Param| indices.get(&param.name).copied();
        let with_bias = |param: &Param| {
            let bias = param.bias_name().and_then(|name| indices.get(&name).copied());
            weight(param).into_iter().chain(bias)
        };
        let groups = tower.scale_groups().map(|group| Group {
            space: group.space,
            producers: with_bias(group.producer).collect(),
            consumers: group.consumers.into_iter().filter_map(weight).collect(),
            channels: group.channels,
        });
        let writers = match model.has_towers() {
            true => Err("its towers write to that stream too"),
            false => tower.residual_writers(),
        };
        Ok(Self {
            groups: groups.collect(),
            embedding: indices[&tower.embedding.name],
            head_names: [tower.head.name.clone(), tower.head.source_name().into()],
            writers: writers.map(|it| it.into_iter().flat_map(with_bias).collect()),
        })
    }
}

fn unknown(model: &Model) -> Fault {
    let fault = match model.architecture_name() {
        Some(name) => {
            fault!("pipe does not know which tensors feed which in the architecture `{name}`")
        }
        None => fault!("the model names no architecture, so which tensors feed which is unknown"),
    };
    fault.hint(format!("leave this stage out; it works on {}", arch::names()))
}
