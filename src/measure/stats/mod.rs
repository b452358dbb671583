//! Statistics of tensors and of their inputs, after gemma.cpp's `tensor_stats`.

pub(crate) mod activations;
pub(crate) mod difference;
pub(crate) mod dump;
mod group;
pub(crate) mod layers;
mod measures;
mod moments;
mod reference;
mod tally;
#[cfg(test)]
mod tests;

pub(crate) use measures::Measures;
use moments::Moments;
pub(crate) use reference::counterparts;
pub(crate) use tally::EXPONENTS;

/// What makes a value an outlier. The default is `{ sigma = 6 }`.
#[derive(Clone, Copy, Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(untagged, deny_unknown_fields)]
pub(crate) enum Big {
    Magnitude(#[schemars(extend("exclusiveMinimum" = 0))] f64),
    Relative {
        /// A multiple of the tensor's root mean square.
        #[schemars(extend("exclusiveMinimum" = 0))]
        sigma: f64,
    },
}

impl Default for Big {
    fn default() -> Self {
        Self::Relative { sigma: 6.0 }
    }
}

impl Big {
    fn threshold(self, values: &Moments) -> Option<f64> {
        match self {
            Self::Magnitude(magnitude) => Some(magnitude),
            Self::Relative { sigma } => Some(sigma * values.root_mean_square()?),
        }
    }
}
