//! A tensor's description: its names, its shape, and how it lies in a checkpoint.

use super::Layer;

pub(crate) struct Param {
    /// Its name in GGUF.
    pub name: String,
    /// Its shape in GGUF, outermost axis first.
    pub shape: Vec<usize>,
    pub kind: Kind,
    pub presence: Presence,
    /// Whether llama.cpp has a place for a bias beside it.
    pub bias: Presence,
    /// Its names in checkpoints, after the model's prefix. The first that is found is used.
    /// A tensor that is computed from the config has none.
    pub sources: Vec<String>,
    pub conversion: Conversion,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// It multiplies an input. With three axes it is a stack of matrices.
    Matrix,
    /// Its rows are looked up.
    Table,
    Vector,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Presence {
    Never,
    Optional,
    Required,
}

/// How GGUF's tensor is made from the checkpoint's.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Conversion {
    None,
    /// llama.cpp reads it only as F32.
    Widen,
    /// The checkpoint holds the weight minus 1.
    PlusOne,
    /// Rows go from transformers' NeoX order to the interleaved order of rope, head by head.
    Permute {
        head_dim: usize,
    },
    /// The checkpoint has one row per input, as transformers' `Conv1D` does.
    Transpose,
    /// The checkpoint has one tensor per expert, with its number where the source has `#`. Or it
    /// has all in `stacked`, where each expert has `parts` matrices and this is number `part`.
    Experts {
        stacked: String,
        part: usize,
        parts: usize,
    },
    /// Each matrix of the stack starts at `offset` in a group of `stride` rows of one matrix.
    Slice {
        offset: usize,
        stride: usize,
        transposed: bool,
    },
}

/// How an architecture's checkpoints name and store their tensors, where that differs from Llama's.
pub(crate) struct Naming {
    /// What comes before a block's number.
    pub layers: &'static str,
    /// From a GGUF stem to its name in checkpoints, which is tried before Llama's.
    pub sources: &'static [(&'static str, &'static str)],
    /// The blocks' matrices are transposed.
    pub conv1d: bool,
    /// Norms multiply by 1 + weight.
    pub norm_plus_one: bool,
}

impl Naming {
    pub const LLAMA: Self =
        Self { layers: "layers", sources: &[], conv1d: false, norm_plus_one: false };
}

/// The name of the bias beside a weight, in GGUF or in a checkpoint.
pub(crate) fn bias_of(weight: &str) -> Option<String> {
    Some(format!("{}.bias", weight.strip_suffix(".weight")?))
}

impl Param {
    pub(super) fn with_bias(self, bias: Presence) -> Self {
        Self { bias, ..self }
    }

    pub(super) fn converted(self, conversion: Conversion) -> Self {
        Self { conversion, ..self }
    }

    pub(super) fn optional(self) -> Self {
        Self { presence: Presence::Optional, ..self }
    }

    /// The name of its bias, if it may have one.
    pub fn bias_name(&self) -> Option<String> {
        bias_of(&self.name).filter(|_| self.bias != Presence::Never)
    }

    /// A vector's length, or the rows of one matrix.
    pub fn outputs(&self) -> usize {
        self.shape[self.shape.len().saturating_sub(2)]
    }

    pub fn inputs(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }
}

impl Layer<'_> {
    pub(super) fn gguf_name(self, stem: &str) -> String {
        let block = self.index.map_or(String::new(), |index| format!("blk.{index}."));
        format!("{block}{stem}.weight")
    }

    pub(super) fn source_name(self, name: &str) -> String {
        let layers = self.naming.layers;
        self.index.map_or(name.into(), |index| format!("{layers}.{index}.{name}"))
    }

    /// `stem` is GGUF's name and `source` is Llama's, both without the block and `.weight`.
    pub(super) fn param(self, kind: Kind, stem: &str, source: &str, shape: &[usize]) -> Param {
        let own = self.naming.sources.iter().filter(|(gguf, _)| *gguf == stem).map(|pair| pair.1);
        let sources = own.chain([source]).map(|name| self.source_name(&format!("{name}.weight")));
        Param {
            name: self.gguf_name(stem),
            shape: shape.into(),
            kind,
            presence: Presence::Required,
            bias: Presence::Never,
            sources: sources.collect(),
            conversion: if kind == Kind::Vector { Conversion::Widen } else { Conversion::None },
        }
    }

    pub(super) fn matrix(self, stem: &str, source: &str, shape: &[usize]) -> Param {
        let param = self.param(Kind::Matrix, stem, source, shape);
        let is_transposed = self.naming.conv1d && self.index.is_some();
        if is_transposed { param.converted(Conversion::Transpose) } else { param }
    }
}
