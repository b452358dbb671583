//! The vision and audio towers, as the keys and tensors of an mmproj file. pipe does not run them.

mod gemma3;
mod gemma4;
mod pixtral;
mod qwen3_vl;

pub(super) use gemma3::GEMMA3;
pub(super) use gemma4::GEMMA4;
pub(super) use pixtral::PIXTRAL;
pub(super) use qwen3_vl::{QWEN3_VL, QWEN35};

use super::config::Config;
use super::{Architecture, Checkpoint, Keys};
use crate::error::{Result, fault};
use crate::format::gguf::{Array, Value};
use crate::nn::{Edit, Kind, Layout, OUTSIDE, Param, Presence};

/// Words in the names of towers' tensors, in any architecture.
const MODULES: &[&str] = &[
    "visual",
    "vision_tower",
    "vision_model",
    "audio_tower",
    "multi_modal_projector",
    "embed_vision",
    "embed_audio",
    "vision_adapter",
    "vision_projection",
];

/// A config with more layers is damaged.
const MAX_LAYERS: usize = 512;

pub(crate) fn holds(name: &str) -> bool {
    name.split('.').any(|word| MODULES.contains(&word))
}

pub(crate) struct Projector {
    /// What transformers takes for keys that `vision_config` leaves out, as JSON.
    defaults: &'static str,
    describe: fn(&mut Towers<'_>) -> Result<()>,
}

/// What the rest of the folder says.
pub(crate) struct Surroundings<'a> {
    pub config: &'a Config,
    /// The image processor's settings.
    pub processor: &'a Config,
    pub tokens: &'a [Vec<u8>],
}

/// An mmproj as it is being described. Its keys read the vision config.
pub(crate) struct Towers<'a> {
    pub keys: Keys<'a>,
    pub params: Vec<Param>,
    outer: &'a Surroundings<'a>,
}

impl Projector {
    /// The vision config with its defaults, if the model has one.
    pub fn config(&self, outer: &Config) -> Option<Config> {
        let mut config = outer.table("vision_config")?;
        config.fill_in(
            &[("num_attention_heads", "num_heads"), ("num_hidden_layers", "depth")],
            self.defaults,
        );
        Some(config)
    }

    pub fn describe<'a>(
        &self,
        architecture: &'static Architecture,
        vision: &'a Config,
        outer: &'a Surroundings<'a>,
        checkpoint: &'a Checkpoint<'a>,
    ) -> Result<Towers<'a>> {
        let keys = Keys::new(architecture, ["clip", "mmproj"], vision, checkpoint);
        let mut towers = Towers { keys, params: Vec::new(), outer };
        (self.describe)(&mut towers).map(|()| towers)
    }
}

/// The sizes of a tower.
#[derive(Clone, Copy)]
struct Sizes {
    layers: usize,
    n_embd: usize,
    n_ff: usize,
    n_heads: usize,
    /// The text model's width.
    n_out: usize,
}

impl Towers<'_> {
    /// States what every tower has. `tower` is `vision` or `audio`.
    fn sizes(&mut self, tower: &str, config: &Config, n_ff: usize) -> Result<Sizes> {
        let sizes = Sizes {
            layers: config.count("num_hidden_layers")?,
            n_embd: config.count("hidden_size")?,
            n_ff,
            n_heads: config.count("num_attention_heads")?,
            n_out: self.outer.config.count("hidden_size")?,
        };
        if sizes.layers > MAX_LAYERS || !sizes.n_embd.is_multiple_of(sizes.n_heads) {
            return Err(fault!(
                "config.json: the {tower} tower's layers, width and heads make no model"
            ));
        }
        self.keys.set(&format!("has_{tower}_encoder"), Value::Bool(true));
        for (key, count) in [
            ("projection_dim", sizes.n_out),
            ("embedding_length", sizes.n_embd),
            ("feed_forward_length", n_ff),
            ("block_count", sizes.layers),
            ("attention.head_count", sizes.n_heads),
        ] {
            self.keys.set_count(&format!("{tower}.{key}"), count);
        }
        Ok(sizes)
    }

    /// States what every vision tower has. Returns its sizes, and the side of a patch.
    fn vision(&mut self, image_size: usize, epsilon: f64) -> Result<(Sizes, usize)> {
        let (config, processor) = (self.keys.config, self.outer.processor);
        let (sizes, patch) = (
            self.sizes("vision", config, config.count("intermediate_size")?)?,
            config.count("patch_size")?,
        );
        self.keys.require("patch_size", patch < 1 << 12, "no image has such patches")?;
        self.keys.set_count("vision.image_size", image_size);
        self.keys.set_count("vision.patch_size", patch);
        self.keys.set_number("vision.attention.layer_norm_epsilon", epsilon);
        let is_plain = processor.get("do_normalize").is_some_and(|flag| *flag == false);
        for (key, plain) in [("image_mean", 0.0), ("image_std", 1.0)] {
            let values = if is_plain { Some(vec![plain; 3]) } else { processor.numbers(key).ok() };
            let values = values.filter(|values| values.len() == 3).ok_or_else(|| {
                fault!("neither preprocessor_config.json nor processor_config.json has three numbers as `{key}`")
                    .hint("copy those files from the model that this one was made from")
            })?;
            self.keys.set(
                &format!("vision.{key}"),
                Array::F32(values.iter().map(|&it| it as f32).collect()).into(),
            );
        }
        Ok((sizes, patch))
    }

    /// Adds a tensor under its whole names. `|` parts the spellings of `source`.
    fn add(&mut self, name: &str, source: &str, shape: &[usize]) -> &mut Param {
        let kind = if shape.len() == 2 { Kind::Matrix } else { Kind::Vector };
        let sources = source.split('|').map(|name| format!("{OUTSIDE}{name}")).collect();
        self.params.push(Param::new(kind, name.into(), sources, shape));
        self.params.last_mut().expect("it was just added")
    }

    /// Adds a module's weight, and its bias if `has_bias`.
    fn module(&mut self, name: &str, source: &str, shape: &[usize], has_bias: bool) -> &mut Param {
        let source = source.replace('|', ".weight|");
        if has_bias {
            let source = format!("{source}.weight").replace(".weight", ".bias");
            self.add(&format!("{name}.bias"), &source, &shape[..1]);
        }
        self.add(&format!("{name}.weight"), &format!("{source}.weight"), shape)
    }
}

impl Param {
    /// mtmd reads it as floats, though it has two axes.
    fn widen(&mut self) {
        self.edit = Edit::Widen;
    }

    fn lay_out(&mut self, change: impl Fn(Layout) -> Layout) {
        *self = self.clone().laid_out(change);
    }

    fn ignore(&mut self) {
        self.presence = Presence::Idle;
    }
}
