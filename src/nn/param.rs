//! A tensor's description: its names, its shape, and how it lies in a checkpoint.

use super::{Layout, Lookup};

/// Starts a checkpoint's name that lacks the text model's prefix, as the head's does.
pub(crate) const OUTSIDE: char = '^';

#[derive(Clone)]
pub(crate) struct Param {
    /// Its name in GGUF.
    pub name: String,
    /// Its shape in GGUF, outermost axis first.
    pub shape: Vec<usize>,
    pub kind: Kind,
    pub presence: Presence,
    /// Whether llama.cpp has a place for a bias beside it.
    pub bias: Presence,
    /// The first that a checkpoint has is used. A tensor that is computed from the config has none.
    pub sources: Vec<Source>,
    pub edit: Edit,
    /// For a table beside the embedding, whose rows are looked up before the first block.
    pub lookup: Option<Lookup>,
}

/// One way in which checkpoints hold a tensor.
#[derive(Clone)]
pub(crate) struct Source {
    /// Its name after the model's prefix. `#` stands for the numbers of experts or of shards, and
    /// `|` parts the names of matrices that are set side by side.
    pub name: String,
    pub layout: Layout,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// It multiplies an input. With three axes it is a stack of matrices.
    Matrix,
    /// Its rows are looked up.
    Table,
    /// Its values are used one by one: gains, a kernel, a bias.
    Vector,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Presence {
    Never,
    Optional,
    Required,
    /// Files may have it, and nothing reads it. It is not converted.
    Idle,
}

/// What conversion does to each value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Edit {
    None,
    /// llama.cpp reads it only as F32, as it does the results of the next three.
    Widen,
    PlusOne,
    NegatedExp,
    Softplus,
    /// Integers become I32.
    Indices,
}

/// The name of the bias beside a weight, in GGUF or in a checkpoint.
pub(crate) fn bias_of(weight: &str) -> Option<String> {
    Some(format!("{}.bias", weight.strip_suffix(".weight")?))
}

impl Param {
    pub fn new(kind: Kind, name: String, sources: Vec<String>, shape: &[usize]) -> Self {
        let source = |name| Source { name, layout: Layout::same(shape) };
        Self {
            name,
            shape: shape.into(),
            kind,
            presence: Presence::Required,
            bias: Presence::Never,
            sources: sources.into_iter().map(source).collect(),
            edit: if kind == Kind::Vector { Edit::Widen } else { Edit::None },
            lookup: None,
        }
    }

    pub fn with_bias(self, bias: Presence) -> Self {
        Self { bias, ..self }
    }

    pub fn edited(self, edit: Edit) -> Self {
        Self { edit, ..self }
    }

    pub fn with_presence(self, presence: Presence) -> Self {
        Self { presence, ..self }
    }

    pub fn optional(self) -> Self {
        self.with_presence(Presence::Optional)
    }

    /// Changes the layout of each of its sources.
    pub fn laid_out(mut self, change: impl Fn(Layout) -> Layout) -> Self {
        self.sources.iter_mut().for_each(|source| source.layout = change(source.layout.clone()));
        self
    }

    /// Its name in checkpoints, or the first of several.
    pub fn source_name(&self) -> &str {
        self.sources[0].name.trim_start_matches(OUTSIDE)
    }

    /// The name of its bias, if it may have one.
    pub fn bias_name(&self) -> Option<String> {
        bias_of(&self.name).filter(|_| self.bias != Presence::Never)
    }

    /// A value for each row of each matrix, or for each of a norm's gains.
    pub fn bias_shape(&self) -> &[usize] {
        &self.shape[..self.shape.len().max(2) - 1]
    }

    pub fn matrices(&self) -> usize {
        self.shape.iter().rev().skip(2).product()
    }

    /// A vector's length, or the rows of one matrix.
    pub fn outputs(&self) -> usize {
        self.shape[self.shape.len().saturating_sub(2)]
    }

    pub fn inputs(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }
}
