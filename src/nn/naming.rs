//! The names of a block's tensors, in GGUF and in an architecture's checkpoints.

use super::{Kind, Layer, Layout, OUTSIDE, Param};

/// How an architecture names and stores its tensors, where that differs from Llama.
pub(crate) struct Naming {
    /// What comes before a block's number.
    pub layers: &'static str,
    /// From a GGUF stem to its name in checkpoints, which is tried before the module's own. An empty
    /// name says that the tensor is computed from the config. `ffn_gate_up` names a matrix that
    /// holds both, and `ffn_gate_up_stack` and `ffn_down_stack` the tensors that hold all experts.
    pub sources: &'static [(&'static str, &'static str)],
    /// From a usual GGUF stem to this architecture's.
    pub stems: &'static [(&'static str, &'static str)],
    /// The blocks' matrices are transposed.
    pub conv1d: bool,
    /// The rows of q and k are already in the order of an interleaved rope.
    pub interleaved: bool,
    /// Norms multiply by 1 + weight, except those with these stems.
    pub norm_plus_one: Option<&'static [&'static str]>,
    /// Whether a LayerNorm has a bias.
    pub norm_bias: bool,
    pub stacks: Stacks,
    pub drafts: Drafts,
}

/// How a tensor that holds all experts' gate and up projections is laid out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stacks {
    /// Each expert has the gate's rows and then up's.
    Halves,
    /// The same with one row per input. The down projections are transposed too.
    Transposed,
    /// Either of those. As in transformers, the first wins where the shape fits both.
    Either,
    /// Gate and up alternate. Floats are transposed, and MXFP4 is not.
    Alternating,
}

/// Where a checkpoint has its draft (MTP) layers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Drafts {
    /// They are numbered on from the last block.
    Trailing,
    /// There is one, with this prefix.
    Under(&'static str),
    /// The same, and llama.cpp takes it only in a file of its own.
    Apart(&'static str),
}

impl Naming {
    pub const LLAMA: Self = Self {
        layers: "layers",
        sources: &[],
        stems: &[],
        conv1d: false,
        interleaved: false,
        norm_plus_one: None,
        norm_bias: true,
        stacks: Stacks::Halves,
        drafts: Drafts::Trailing,
    };

    /// For [`Self::stems`], where the norm before the feed-forward layer keeps transformers' name.
    pub const POST_ATTENTION_NORM: &[(&str, &str)] = &[("ffn_norm", "post_attention_norm")];
}

impl Layer<'_> {
    /// A stem takes `.weight` unless it has another of GGUF's endings.
    pub(super) fn gguf_name(self, stem: &str) -> String {
        let stem = self.naming.stems.iter().find(|pair| pair.0 == stem).map_or(stem, |pair| pair.1);
        let block = self.index.map_or(String::new(), |index| format!("blk.{index}."));
        let is_whole = stem.ends_with(".bias") || stem.ends_with(".scale");
        let ending = if is_whole || matches!(stem, "ssm_a" | "ssm_d") { "" } else { ".weight" };
        format!("{block}{stem}{ending}")
    }

    /// The checkpoint's names for a stem: the architecture's, then `usual` if it is not empty.
    pub(super) fn source_names(self, stem: &str, usual: &str, ending: &str) -> Vec<String> {
        let own = self.naming.sources.iter().filter(|pair| pair.0 == stem).map(|pair| pair.1);
        let full = |name: &str| match (self.index, self.prefix) {
            _ if name.starts_with(OUTSIDE) => format!("{name}{ending}"),
            (_, Some(prefix)) => format!("{OUTSIDE}{prefix}{name}{ending}"),
            (Some(index), None) => format!("{}.{index}.{name}{ending}", self.naming.layers),
            (None, None) => format!("{name}{ending}"),
        };
        let joined = |name: &str| Vec::from_iter(name.split('|').map(full)).join("|");
        own.chain([usual]).take_while(|name| !name.is_empty()).map(joined).collect()
    }

    /// `stem` is GGUF's name and `source` is the usual one in checkpoints, both without the block
    /// and `.weight`.
    pub fn param(self, kind: Kind, stem: &str, source: &str, shape: &[usize]) -> Param {
        Param::new(kind, self.gguf_name(stem), self.source_names(stem, source, ".weight"), shape)
    }

    /// The same for a parameter that is no module's `weight`, so that `source` is its whole name.
    pub fn bare(self, kind: Kind, stem: &str, source: &str, shape: &[usize]) -> Param {
        Param::new(kind, self.gguf_name(stem), self.source_names(stem, source, ""), shape)
    }

    pub fn matrix(self, stem: &str, source: &str, shape: &[usize]) -> Param {
        let param = self.param(Kind::Matrix, stem, source, shape);
        let is_transposed = self.naming.conv1d && self.index.is_some();
        if is_transposed { param.laid_out(Layout::transposed) } else { param }
    }
}
