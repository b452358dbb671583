//! Tunes what rounding leaves continuous against the float model's predictions, as mlx-lm's DWQ does:
//! each block's scale and offset, and the gains of the norms.

mod descent;
mod knob;
mod lesson;
mod loss;
mod stored;

use std::ops::Range;

use descent::{BATCH, Descent};
use knob::{Kind, Knob};
use lesson::Lesson;

use crate::arch::role::is_norm;
use crate::calibrate::Calibration;
use crate::error::{Fault, Result, fault};
use crate::flow::{Job, Map, Measurement, Memory, Node, TaskSpec, Tile};
use crate::model::Model;
use crate::quant::Encoding;
use crate::runner::Network;

/// Why the model cannot be tuned, if it cannot.
pub(crate) fn obstacle(model: &Model) -> Option<Fault> {
    let Some(calibration) = Calibration::of(model) else {
        return Some(fault!("tuning needs a text").hint("put a `calibrate` stage before this one"));
    };
    if calibration.network().is_pooled() {
        return Some(fault!("tuning needs a model that predicts tokens"));
    }
    let fault = fault!("tuning needs at least 4 chunks, to hold some out");
    calibration.held_out().is_empty().then(|| fault.hint("give `calibrate` more text"))
}

/// For each tensor of a rounded model without an `obstacle`, its node after tuning if that is another.
/// `name` is a cache key for the model.
pub(crate) fn tune(model: &Model, name: &str) -> Result<Vec<Option<Node>>> {
    let calibration = Calibration::of(model).expect("it has no obstacle");
    let network = Network::of(model, calibration.network().context)?;
    let (knobs, lesson) = (knobs(&network, name), Lesson::new(calibration.clone()));
    if knobs.iter().all(|knob| matches!(knob.kind, Kind::Gains)) {
        return Ok(vec![None; model.tensors.len()]);
    }
    let spec = spec(&network, &knobs, &lesson, name);
    let descent = Descent { model: model.clone(), knobs: knobs.clone(), lesson };
    let (task, mut nodes) =
        (spec.task(move |context| descent.run(context)), vec![None; model.tensors.len()]);
    for knob in knobs {
        let (tensor, encoding) = (&model.tensors[knob.index], knob.node.encoding());
        // The map reads none of its input, which only keeps the tensor's place in the source.
        let (input, index) = (tensor.node.root().0, knob.index);
        nodes[index] = Some(input.map(encoding, Final { knob, task: task.clone() }));
    }
    Ok(nodes)
}

/// One for each norm and each rounded tensor, in order. The head and the tables are not turned.
fn knobs(network: &Network, name: &str) -> Vec<Knob> {
    let turned = Vec::from_iter(network.matrices().filter(|&index| !network.is_head(index)));
    let tensors = network.model.tensors.iter().zip(stored::store(&network.model, name));
    let knobs = tensors.enumerate().filter_map(|(index, (tensor, stored))| {
        let (node, width) = (tensor.node.clone(), tensor.shape().width());
        let (kind, per_row) = match (node.encoding(), stored) {
            (Encoding::Ggml(kind), Some(stored)) => {
                let places = kind.scale_places().len() * usize::from(turned.contains(&index));
                (Kind::Blocks(kind, stored), places * width / kind.block())
            }
            (Encoding::F32, _) if is_norm(&tensor.name) => (Kind::Gains, width),
            _ => return None,
        };
        Some(Knob { index, node, kind, per_row })
    });
    knobs.collect()
}

fn needs_of(knob: &Knob) -> Vec<Job> {
    match &knob.kind {
        Kind::Blocks(_, stored) => stored.needs(),
        Kind::Gains => knob.node.needs(),
    }
}

fn spec(network: &Network, knobs: &[Knob], lesson: &Lesson, name: &str) -> TaskSpec {
    let (tokens, steps) = (BATCH * network.context, lesson.fitted.len().div_ceil(BATCH));
    let of_step = network.task_spec(format!("tuned-{name}"), "tuning", tokens, network.parts());
    let tensors = network.model.tensors.iter().enumerate();
    let others = tensors.filter(|(index, _)| knobs.iter().all(|knob| knob.index != *index));
    let needs = others.flat_map(|(_, tensor)| tensor.node.needs());
    let deltas = 4 * knobs.iter().map(Knob::count).sum::<usize>();
    let heads = network.head_memory(true) + network.head_memory(false);
    let states = network
        .state_bytes(network.layers() * tokens + 3 * lesson.held_out.len() * network.context);
    TaskSpec {
        needs: needs.chain(knobs.iter().flat_map(needs_of)).chain(lesson.needs()).collect(),
        cost: steps as f64 * (5.0 * of_step.cost + 4.0 * network.head_cost(tokens)),
        memory: Memory::fixed(7 * deltas + states)
            + network.memory(tokens, network.parts(), true).max(heads),
        disk: deltas,
        scratch: 6 * deltas,
        ..of_step
    }
}

struct Final {
    knob: Knob,
    task: Measurement<()>,
}

impl Map for Final {
    fn apply(&self, rows: Range<usize>, _: &Tile<'_>) -> Result<Tile<'static>> {
        let Self { knob, task } = self;
        if knob.count() == 0 {
            return knob.turned(rows, &[]);
        }
        let deltas = task.get().floats(&knob.index.to_string(), knob.count())?;
        knob.turned(rows.clone(), &deltas.get()[knob.deltas_of(&rows)])
    }

    fn needs(&self) -> Vec<Job> {
        [needs_of(&self.knob), self.task.needs()].concat()
    }
}
