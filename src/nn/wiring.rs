//! Which tensors feed which. A change of basis must reach both sides of a set of channels.

use super::Param;

/// How a module joins the residual stream, and the scale groups inside it.
#[derive(Default)]
pub(crate) struct Wiring<'a> {
    /// The matrices that multiply the module's input.
    pub readers: Vec<&'a Param>,
    /// The matrices whose rows are the module's output.
    pub writers: Vec<&'a Param>,
    pub groups: Vec<ScaleGroup<'a>>,
    /// Why the stream that it joins cannot be rotated.
    pub obstacle: Option<&'static str>,
}

impl<'a> Wiring<'a> {
    pub(super) fn new(
        readers: Vec<&'a Param>,
        writer: &'a Param,
        group: Option<ScaleGroup<'a>>,
    ) -> Self {
        Self { readers, writers: vec![writer], groups: group.into_iter().collect(), obstacle: None }
    }

    pub(super) fn and(mut self, other: Self) -> Self {
        self.readers.extend(other.readers);
        self.writers.extend(other.writers);
        self.groups.extend(other.groups);
        Self { obstacle: self.obstacle.or(other.obstacle), ..self }
    }
}

/// A producer and its consumers, as in AWQ (Lin et al.). The channels between them are linear in
/// the producer's last rows, and nothing else reads them.
pub(crate) struct ScaleGroup<'a> {
    pub space: Space,
    pub producer: &'a Param,
    pub consumers: Vec<&'a Param>,
    pub channels: Channels,
}

/// What a scale group's channels are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    /// The residual stream after a norm.
    Normed,
    /// The attention heads' values.
    Values,
    /// Channels that a gate multiplies, as inside a feed-forward layer. Each expert has its own.
    Hidden,
    /// Other channels inside a module, such as a low-rank projection after its norm.
    Latent,
}

/// How the consumers' columns map to the producer's channels.
#[derive(Clone, Copy)]
pub(crate) struct Channels {
    /// How many the producer has, in each matrix of a stack.
    pub count: usize,
    /// The channels of one head, or else all.
    pub head_dim: usize,
    /// How many of the consumers' heads read each of the producer's.
    pub repeats: usize,
}

impl Channels {
    pub fn of_column(self, column: usize) -> usize {
        column / (self.head_dim * self.repeats) * self.head_dim + column % self.head_dim
    }
}

impl<'a> ScaleGroup<'a> {
    /// A group of `count` channels, each of which one column reads.
    pub(super) fn new(
        space: Space,
        producer: &'a Param,
        consumers: Vec<&'a Param>,
        count: usize,
    ) -> Self {
        Self {
            space,
            producer,
            consumers,
            channels: Channels { count, head_dim: count, repeats: 1 },
        }
    }

    /// Values of `n_kv_heads` heads, which attention repeats for `n_heads` before `output`.
    pub(super) fn values(
        producer: &'a Param,
        output: &'a Param,
        n_heads: usize,
        n_kv_heads: usize,
    ) -> Self {
        let head_dim = output.inputs() / n_heads;
        let channels =
            Channels { count: n_kv_heads * head_dim, head_dim, repeats: n_heads / n_kv_heads };
        Self { space: Space::Values, producer, consumers: vec![output], channels }
    }
}
