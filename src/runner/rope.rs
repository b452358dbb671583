//! Rotary positions, with the scalings that GGUF can state.

use std::f64::consts::TAU;

use super::Network;
use super::tape::{Tape, Var};
use crate::arch::Positions;
use crate::error::Result;
use crate::format::gguf::Value;
use crate::numeric::matrix::Matrix;

const USUAL_BASE: f32 = 10_000.0;

/// YaRN leaves alone the pairs that turn more often than the first over the original context, and
/// stretches in full those that turn less often than the second.
const YARN_TURNS: [f64; 2] = [32.0, 1.0];

pub(super) struct Rope {
    /// For each position, each pair's cosine and sine.
    turns: Vec<Vec<(f32, f32)>>,
    head: usize,
    neighbours: bool,
}

impl Rope {
    /// `local` is for a layer whose sliding window has a rope of its own.
    pub fn of(network: &Network, local: bool) -> Result<Option<Self>> {
        let positions = network.architecture.arithmetic.positions;
        if positions == Positions::Learned {
            return Ok(None);
        }
        let (frequencies, gain) = frequencies(network, local)?;
        let turn =
            |angle: f64| ((gain * libm::cos(angle)) as f32, (gain * libm::sin(angle)) as f32);
        let at =
            |position: usize| frequencies.iter().map(|it| turn(position as f64 * it)).collect();
        let turns = (0..network.context).map(at).collect();
        Ok(Some(Self {
            turns,
            head: network.sizes.head,
            neighbours: positions == Positions::Neighbours,
        }))
    }

    pub fn apply<'t>(&'t self, tape: &mut Tape<'t>, input: &Var) -> Var {
        tape.step([input], self.turn(Matrix::clone(input), 1.0), |gradient| {
            [self.turn(gradient, -1.0)]
        })
    }

    fn turn(&self, mut values: Matrix, direction: f32) -> Matrix {
        for (row, turns) in values.each_row_mut().zip(&self.turns) {
            let (step, apart) = if self.neighbours { (2, 1) } else { (1, turns.len()) };
            for head in row.chunks_mut(self.head) {
                for (pair, &(cosine, sine)) in turns.iter().enumerate() {
                    let (first, sine) = (pair * step, sine * direction);
                    let (x, y) = (head[first], head[first + apart]);
                    (head[first], head[first + apart]) =
                        (x * cosine - y * sine, x * sine + y * cosine);
                }
            }
        }
        values
    }
}

/// Each pair's angle per position, and what multiplies them all.
fn frequencies(network: &Network, local: bool) -> Result<(Vec<f64>, f64)> {
    let (model, turned) = (&network.model, network.sizes.turned as f64);
    let base = f64::from(
        model
            .number(if local { "rope.freq_base_swa" } else { "rope.freq_base" })
            .unwrap_or(USUAL_BASE),
    );
    let kind = model.setting("rope.scaling.type").and_then(Value::as_str);
    let stretch = model.number("rope.scaling.factor").or(model.number("rope.scale_linear"));
    let stretch =
        stretch.filter(|&it| it > 0.0 && !local && kind != Some("none")).map_or(1.0, f64::from);
    let original = model.hyperparameter("rope.scaling.original_context_length");
    let original = original.or(model.hyperparameter("context_length")).unwrap_or(network.context);
    let by_length = if network.context > original {
        "rope_factors_long.weight"
    } else {
        "rope_factors_short.weight"
    };
    let divisors = network.vector("rope_freqs.weight")?.or(network.vector(by_length)?);

    let is_yarn = kind == Some("yarn");
    let [fast, slow] = YARN_TURNS
        .map(|turns| turned * libm::log(original as f64 / (turns * TAU)) / (2.0 * libm::log(base)));
    let (fast, slow) = (fast.floor().max(0.0), slow.ceil().min(turned - 1.0));
    let frequency = |pair: usize| {
        let stretched = if is_yarn {
            ((pair as f64 - fast) / (slow - fast).max(0.001)).clamp(0.0, 1.0)
        } else {
            1.0
        };
        let divisor = divisors.as_ref().map_or(1.0, |divisors| divisors[pair].into());
        libm::pow(base, -2.0 * pair as f64 / turned) / divisor
            * (1.0 - stretched + stretched / stretch)
    };
    let gain = if is_yarn { 1.0 + 0.1 * libm::log(stretch.max(1.0)) } else { 1.0 };
    let stated = model.number("rope.scaling.attn_factor").map_or(1.0, f64::from);
    Ok(((0..network.sizes.turned / 2).map(frequency).collect(), gain * stated))
}
