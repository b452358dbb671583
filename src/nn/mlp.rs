//! The feed-forward layer, alone or as a stack of experts.

use super::{
    Activation, Conversion, Layer, Module, Param, Pass, Presence, ScaleGroup, Space, Wiring,
};
use crate::autograd::Var;
use crate::error::Result;

pub(crate) struct Mlp {
    gate: Gate,
    up: Param,
    down: Param,
    activation: Activation,
}

enum Gate {
    /// down(activation(up(x))).
    None,
    /// down(activation(gate(x)) · up(x)).
    Separate(Param),
    /// The same, with the gate's rows before up's in one matrix.
    Fused,
}

impl Mlp {
    pub fn gated(layer: Layer<'_>, activation: Activation) -> Result<Self> {
        let n_ff = layer.count("feed_forward_length")?;
        Ok(Self { activation, ..Self::swiglu(layer, "", "mlp.", n_ff) })
    }

    pub fn ungated(layer: Layer<'_>, activation: Activation) -> Result<Self> {
        Ok(Self { gate: Gate::None, ..Self::gated(layer, activation)? })
    }

    pub fn fused_gate_up(layer: Layer<'_>, activation: Activation) -> Result<Self> {
        let mlp = Self::gated(layer, activation)?;
        let up = layer.matrix("ffn_up", "mlp.gate_up_proj", &[2 * mlp.up.outputs(), layer.n_embd]);
        Ok(Self { gate: Gate::Fused, up, ..mlp })
    }

    /// The experts that every token goes through, as one wide layer.
    pub(super) fn shared_experts(layer: Layer<'_>, n_ff: usize) -> Self {
        Self::swiglu(layer, "_shexp", "mlp.shared_experts.", n_ff)
    }

    pub(super) fn experts(layer: Layer<'_>, n_experts: usize, n_ff: usize) -> Self {
        let mut mlp = Self::swiglu(layer, "_exps", "mlp.experts.#.", n_ff);
        let stacks = [("gate_up", 1, 2), ("down", 0, 1), ("gate_up", 0, 2)];
        for (param, (stack, part, parts)) in mlp.params_mut().zip(stacks) {
            let stacked = layer.source_name(&format!("mlp.experts.{stack}_proj"));
            param.conversion = Conversion::Experts { stacked, part, parts };
            param.shape.insert(0, n_experts);
        }
        mlp
    }

    /// `suffix` ends the GGUF stems, and `prefix` starts the checkpoint's names.
    fn swiglu(layer: Layer<'_>, suffix: &str, prefix: &str, n_ff: usize) -> Self {
        let matrix = |part: &str, shape: [usize; 2]| {
            layer.matrix(&format!("ffn_{part}{suffix}"), &format!("{prefix}{part}_proj"), &shape)
        };
        Self {
            gate: Gate::Separate(matrix("gate", [n_ff, layer.n_embd])),
            up: matrix("up", [n_ff, layer.n_embd]),
            down: matrix("down", [layer.n_embd, n_ff]),
            activation: Activation::Silu,
        }
    }

    pub fn biases(mut self, bias: Presence) -> Self {
        self.params_mut().for_each(|param| param.bias = bias);
        self
    }

    /// Up, down, then the gate.
    fn params_mut(&mut self) -> impl Iterator<Item = &mut Param> {
        let gate = if let Gate::Separate(gate) = &mut self.gate { Some(gate) } else { None };
        [&mut self.up, &mut self.down].into_iter().chain(gate)
    }

    fn separate_gate(&self) -> Option<&Param> {
        if let Gate::Separate(gate) = &self.gate { Some(gate) } else { None }
    }

    pub(super) fn forward_expert(&self, pass: &mut Pass<'_>, expert: usize, input: &Var) -> Var {
        let up = pass.matmul_at(&self.up, expert, input);
        let (gate, up) = match &self.gate {
            Gate::None => (up, None),
            Gate::Separate(gate) => (pass.matmul_at(gate, expert, input), Some(up)),
            Gate::Fused => {
                let half = up.width / 2;
                (pass.columns(&up, 0..half), Some(pass.columns(&up, half..up.width)))
            }
        };
        let mut hidden = pass.activate(&gate, self.activation);
        if let Some(up) = up {
            hidden = pass.mul(&hidden, &up);
        }
        pass.matmul_at(&self.down, expert, &hidden)
    }
}

impl Module for Mlp {
    fn params(&self) -> Vec<&Param> {
        self.separate_gate().into_iter().chain([&self.up, &self.down]).collect()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        self.forward_expert(pass, 0, input)
    }

    /// Only behind a gate is the hidden layer linear in up's rows.
    fn wiring(&self) -> Wiring<'_> {
        let hidden = ScaleGroup::new(Space::Hidden, &self.up, vec![&self.down], self.down.inputs());
        Wiring {
            readers: [&self.up].into_iter().chain(self.separate_gate()).collect(),
            writers: vec![&self.down],
            groups: if matches!(self.gate, Gate::None) { vec![] } else { vec![hidden] },
        }
    }
}
