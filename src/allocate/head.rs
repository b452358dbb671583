//! Estimates the importance of an output head that has none, as llama-imatrix leaves it out.
//!
//! The head reads γ·z + β, where γ and β are the final norm's and z is the normalised residual
//! stream, so E[x²] ≈ γ²·E[z²] + β². The stream's large channels last from layer to layer. So E[z²]
//! comes from the importance behind the last block's norm, or is 1 where there is none.

use crate::arch::role::{self, EMBEDDING, FINAL_NORM, Role, block_of};
use crate::flow::{Fact, Job, Node};
use crate::model::{Model, Tensor, rotation};
use crate::numeric::functions::median;
use crate::quant::Importance;

/// `None` unless the tensor is the head, has no importance and reads the final norm directly.
pub(super) fn estimate(model: &Model, tensor: &Tensor) -> Option<Fact<Importance>> {
    let is_head = match tensor.name.as_str() {
        EMBEDDING => model.is_tied() && model.hyperparameter("pooling_type").unwrap_or(0) == 0,
        name => Role::of(name) == Role::Head,
    };
    let shape = tensor.shape();
    if !is_head || tensor.importance.is_some() || shape.matrices() > 1 || is_rotated(model, tensor)
    {
        return None;
    }
    let width = shape.width();
    let (norm, stream) = (Norm::find(model, FINAL_NORM, width)?, stream_moments(model, width));
    let needs = [norm.needs(), stream.needs()].concat();
    Some(Fact::after(needs, move || {
        let mut moments = norm.output_moments(stream.get());
        // This is only an estimate, so no channel may get an importance near zero, especially in a
        // head that is also the embedding.
        let floor = median(&moments);
        moments.iter_mut().for_each(|moment| *moment += floor);
        Importance::from_moments(&moments, width)
    }))
}

/// Whether the tensor was rotated, by this recipe or before the model was saved.
fn is_rotated(model: &Model, tensor: &Tensor) -> bool {
    let mut online = rotation::read(model).into_iter().flatten();
    tensor.rotations() > 0 || online.any(|rotation| rotation.tensors.contains(&tensor.name))
}

/// E[z²] for each channel, with a mean of 1.
fn stream_moments(model: &Model, width: usize) -> Fact<Vec<f64>> {
    let measured = model.tensors.iter().filter(|tensor| tensor.importance.is_some());
    let last = measured.filter_map(|tensor| block_of(&tensor.name)).max();
    let found = last.into_iter().flat_map(role::norms_and_readers).find_map(|(norm, reader)| {
        let reader = model.tensor(&reader).filter(|it| it.rotations() == 0)?;
        let importance = reader.importance.clone().filter(|_| reader.shape().width() == width)?;
        Some((Norm::find(model, norm, width)?, importance))
    });
    let ones = vec![1.0; width];
    let Some((norm, importance)) = found else { return Fact::known(ones) };
    Fact::after([norm.needs(), importance.needs()].concat(), move || {
        let gains = norm.output_moments(&ones);
        let divide = |(h, gain): (&f32, f64)| if gain > 0.0 { f64::from(*h) / gain } else { 0.0 };
        let moments: Vec<_> = importance.get().channels.iter().zip(gains).map(divide).collect();
        Importance::from_moments(&moments, width).channels.into_iter().map(f64::from).collect()
    })
}

struct Norm {
    weight: Node,
    bias: Option<Node>,
}

impl Norm {
    fn find(model: &Model, names: [impl AsRef<str>; 2], width: usize) -> Option<Self> {
        let [weight, bias] = names.map(|name| {
            let node = &model.tensor(name.as_ref())?.node;
            (width > 0 && node.shape().extents() == [width]).then(|| node.clone())
        });
        Some(Self { weight: weight?, bias })
    }

    fn needs(&self) -> Vec<Job> {
        self.bias.iter().chain([&self.weight]).flat_map(Node::needs).collect()
    }

    /// γ²·E[z²] + β² for each channel. γ and β are read directly, not by a job, to save a pass.
    fn output_moments(&self, stream: &[f64]) -> Vec<f64> {
        // A vector that cannot be read fails the run when it is copied to the output.
        let squares = |node: Option<&Node>| match node.map(|node| node.rows(0..1)) {
            Some(Ok(row)) => row.values.iter().map(|&x| f64::from(x) * f64::from(x)).collect(),
            _ => vec![0.0; stream.len()],
        };
        let (gains, biases) = (squares(Some(&self.weight)), squares(self.bias.as_ref()));
        gains.iter().zip(biases).zip(stream).map(|((gain, bias), z)| gain * z + bias).collect()
    }
}
