//! The feed-forward layer, alone or as a stack of experts.

use super::{
    Activation, Layer, Layout, Module, Param, Pass, Presence, ScaleGroup, Source, Space, Stacks,
    Wiring,
};
use crate::autograd::Var;
use crate::error::Result;
use crate::format::gguf::Value;

pub(crate) struct Mlp {
    gate: Gate,
    pub(super) up: Param,
    pub(super) down: Param,
    activation: Activation,
    /// The gate stays below it, and up within ± it.
    limit: Option<f32>,
    /// Added to up after that.
    offset: f32,
}

enum Gate {
    /// down(activation(up(x))).
    None,
    /// down(activation(gate(x)) · up(x)).
    Separate(Box<Param>),
    /// The same, with the gate's rows before up's in one matrix.
    Fused,
}

impl Mlp {
    pub fn gated(layer: Layer<'_>, activation: Activation) -> Result<Self> {
        let n_ff = layer.count("feed_forward_length")?;
        Ok(Self::swiglu(layer, "", "mlp.", &[n_ff, layer.n_embd]).activation(activation))
    }

    pub fn ungated(layer: Layer<'_>, activation: Activation) -> Result<Self> {
        Ok(Self::gated(layer, activation)?.without_gate())
    }

    pub fn fused_gate_up(layer: Layer<'_>, activation: Activation) -> Result<Self> {
        let mlp = Self::gated(layer, activation)?;
        let up = layer.matrix("ffn_up", "mlp.gate_up_proj", &[2 * mlp.up.outputs(), layer.n_embd]);
        Ok(Self { gate: Gate::Fused, up, ..mlp })
    }

    /// The experts that every token goes through, as one wide layer.
    pub(super) fn shared_experts(layer: Layer<'_>, n_ff: usize) -> Self {
        Self::swiglu(layer, "_shexp", "mlp.shared_experts.", &[n_ff, layer.n_embd])
    }

    /// `shape` is `[experts, n_ff, inputs]`. If `fused`, GGUF has gate and up in one tensor.
    pub(super) fn experts(layer: Layer<'_>, shape: [usize; 3], fused: bool) -> Self {
        let mut mlp = Self::swiglu(layer, "_exps", "mlp.experts.#.", &shape);
        let stacked = |stem: &str, usual: &str, layout: Layout| {
            let stacks = layer.naming.stacks;
            let mut sources = Vec::new();
            // MXFP4 and FP8 stacks have the name of a module's weight.
            for ending in ["", ".weight"] {
                let transposed: &[bool] = match stacks {
                    Stacks::Either => &[false, true],
                    Stacks::Transposed => &[true],
                    Stacks::Alternating if ending.is_empty() => &[true],
                    _ => &[false],
                };
                for name in layer.source_names(stem, usual, ending) {
                    sources.extend(transposed.iter().map(|&is_transposed| Source {
                        name: name.clone(),
                        layout: if is_transposed {
                            layout.clone().transposed()
                        } else {
                            layout.clone()
                        },
                    }));
                }
            }
            sources
        };
        let gate_up = |layout| stacked("ffn_gate_up_stack", "mlp.experts.gate_up_proj", layout);
        let down = Layout::same(&mlp.down.shape);
        mlp.down.sources.extend(stacked("ffn_down_stack", "mlp.experts.down_proj", down));
        if let Gate::Separate(gate) = &mut mlp.gate {
            for (part, param) in [&mut **gate, &mut mlp.up].into_iter().enumerate() {
                param.sources.extend(gate_up(match layer.naming.stacks {
                    Stacks::Alternating => Layout::same(&shape).alternate(part),
                    _ => Layout::same(&shape).part(part, 2),
                }));
            }
        }
        if fused {
            let shape = [shape[0], 2 * shape[1], shape[2]];
            let sources = gate_up(Layout::same(&shape));
            (mlp.gate, mlp.up) =
                (Gate::Fused, Param { sources, ..layer.matrix("ffn_gate_up_exps", "", &shape) });
        }
        mlp
    }

    /// `suffix` ends the GGUF stems, `prefix` starts the checkpoint's names, and `shape` is up's.
    fn swiglu(layer: Layer<'_>, suffix: &str, prefix: &str, shape: &[usize]) -> Self {
        let matrix = |part: &str, shape: &[usize]| {
            layer.matrix(&format!("ffn_{part}{suffix}"), &format!("{prefix}{part}_proj"), shape)
        };
        let [gate, up] = [(0, "gate"), (1, "up")].map(|(half, part)| {
            let mut param = matrix(part, shape);
            let both = layer.source_names(&format!("ffn_gate_up{suffix}"), "", ".weight");
            let source = |name| Source { name, layout: Layout::same(shape).part(half, 2) };
            param.sources.extend(both.into_iter().map(source));
            param
        });
        let mut down = shape.to_vec();
        down.swap(shape.len() - 2, shape.len() - 1);
        let (gate, down) = (Gate::Separate(gate.into()), matrix("down", &down));
        Self { gate, up, down, activation: Activation::Silu, limit: None, offset: 0.0 }
    }

    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// A checkpoint's stack of experts then has up alone.
    pub fn without_gate(mut self) -> Self {
        for source in self.up.sources.iter_mut().filter(|it| it.name.contains("gate_up")) {
            source.name = source.name.replace("gate_up", "up");
            source.layout = Layout::same(&self.up.shape);
        }
        Self { gate: Gate::None, ..self }
    }

    /// Takes the limit from the block's keys. Those of shared and dense layers have their own.
    pub fn clamped(self, layer: Layer<'_>) -> Result<Self> {
        let own = layer.value("swiglu_clamp_shexp")?.filter(|_| self.up.shape.len() == 2);
        let limit = match own.or(layer.value("swiglu_clamp_exp")?) {
            Some(Value::F32(limit)) if limit > 1e-6 => Some(limit),
            _ => None,
        };
        Ok(Self { limit, ..self })
    }

    /// gpt-oss's variant: (up + 1)·gate·σ(1.702·gate), clamped at 7, with biases.
    pub fn swiglu_oai(self) -> Self {
        Self { activation: Activation::QuickGelu, limit: Some(7.0), offset: 1.0, ..self }
            .biases(Presence::Required)
    }

    pub fn biases(mut self, bias: Presence) -> Self {
        if let Gate::Separate(gate) = &mut self.gate {
            gate.bias = bias;
        }
        (self.up.bias, self.down.bias) = (bias, bias);
        self
    }

    fn separate_gate(&self) -> Option<&Param> {
        if let Gate::Separate(gate) = &self.gate { Some(gate) } else { None }
    }
}

impl Module for Mlp {
    fn params(&self) -> Vec<&Param> {
        self.separate_gate().into_iter().chain([&self.up, &self.down]).collect()
    }

    /// Of a stack, it runs the one expert that is loaded.
    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        let up = pass.matmul(&self.up, input);
        let (mut gate, mut up) = match &self.gate {
            Gate::None => (up, None),
            Gate::Separate(gate) => (pass.matmul(gate, input), Some(up)),
            Gate::Fused => {
                let [gate, up] = pass.split(&up, [up.width / 2; 2]);
                (gate, Some(up))
            }
        };
        if let (Some(limit), offset) = (self.limit, self.offset) {
            gate = pass.clamp(&gate, f32::NEG_INFINITY, limit);
            let clamp = move |x: f32| [x.clamp(-limit, limit) + offset, f32::from(x.abs() < limit)];
            up = up.map(|up| pass.map(&up, clamp));
        }
        let mut hidden = pass.activate(&gate, self.activation);
        if let Some(up) = up {
            hidden = pass.mul(&hidden, &up);
        }
        pass.matmul(&self.down, &hidden)
    }

    /// Only behind a gate, and with no limit, is the hidden layer linear in up's rows.
    fn wiring(&self) -> Wiring<'_> {
        let hidden = ScaleGroup::new(Space::Hidden, &self.up, vec![&self.down], self.down.inputs());
        let is_linear = !matches!(self.gate, Gate::None) && self.limit.is_none();
        let readers = [&self.up].into_iter().chain(self.separate_gate()).collect();
        let has_stacked_bias = self.down.shape.len() == 3 && self.down.bias != Presence::Never;
        Wiring {
            obstacle: has_stacked_bias.then_some("each of its experts adds a bias of its own"),
            ..Wiring::new(readers, &self.down, is_linear.then_some(hidden))
        }
    }
}
