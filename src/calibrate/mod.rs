//! Calibration: statistics of each matrix's inputs and gradients on a text. Each measurement is made
//! only if something needs it.

mod basis;
mod damping;
mod factor;
mod feedback;
mod hessian;
pub(crate) mod imatrix;
mod labels;
mod moments;
mod reservoir;
mod sensitivity;
mod split;
mod statistics;
mod tally;
pub(crate) mod text;
mod windows;

use std::any::Any;
use std::path::Path;
use std::sync::Arc;

pub(crate) use basis::Changes;
use damping::Dampings;
pub(crate) use feedback::Feedback;
use moments::Moments;
pub(crate) use sensitivity::Sensitivities;
pub(crate) use statistics::Samples;
use statistics::Statistics;

use crate::flow::{Division, Job, Measurement, gathered};
use crate::model::{Calibrated, Model, Tensor};
use crate::runner::{Batch, Network};

pub(crate) struct Calibration {
    network: Arc<Network>,
    pub batch: Batch,
    /// A fingerprint of the model and the tokens.
    pub name: String,
    pub method: Method,
    /// What all windows found, without their files.
    pub moments: Measurement<Moments>,
    pub sensitivities: Measurement<Sensitivities>,
    pub dampings: Measurement<Dampings>,
    /// The float model's, which tuning aims at.
    pub last_states: windows::Boundary<()>,
    /// Each window's, with its factors.
    windows: Vec<(Arc<Statistics>, Measurement<()>)>,
}

#[derive(Clone, Copy)]
pub(crate) struct Method {
    pub has_covariance: bool,
    /// Whether a target may ask for the sensitivities.
    pub has_gradients: bool,
}

/// A calibration, and which of its tensors this is.
#[derive(Clone)]
pub(crate) struct Measured {
    pub calibration: Arc<Calibration>,
    /// Its index among the tensors of the model that was run.
    pub index: usize,
    window: usize,
}

impl Calibration {
    /// One that `task_cache` holds is taken as it was divided, unless it must take turns.
    pub fn new(
        network: Network,
        batch: Batch,
        name: String,
        method: Method,
        (division, task_cache): (Division, &Path),
    ) -> Self {
        let (network, Method { has_covariance, has_gradients }) = (Arc::new(network), method);
        let key = format!("{name}-{has_covariance}-{}", has_covariance && has_gradients);
        let (kind, uses) =
            (moments::kind(has_covariance), split::split(&batch, has_covariance, has_gradients));
        let cached = windows::cached(task_cache, &format!("{kind}-{key}"));
        let division =
            cached.filter(|_| !matches!(division, Division::InTurns(_))).unwrap_or(division);
        let key = windows::key(&key, division);
        let windows = windows::divide(&network, &batch, division, &key);
        let descents = sensitivity::tasks(&network, (&batch, &uses), &windows, division);
        let of_window = |(window, sensitivities): (windows::Window, _)| {
            let moments =
                moments::task(network.clone(), batch.clone(), uses.clone(), window.clone());
            let (network, has_held_out) = (network.clone(), split::has_held_out(&uses));
            Arc::new(Statistics { network, window, moments, sensitivities, has_held_out })
        };
        let all = Vec::from_iter(windows.into_iter().zip(descents).map(of_window));
        let named = |kind: &str| format!("{kind}-{key}-all");
        let moments = all.iter().map(|it| it.moments.clone()).collect();
        let sensitivities = all.iter().map(|it| it.sensitivities.clone()).collect();
        let dampings = all.iter().cloned().map(damping::task).collect();
        let dampings = gathered(named("dampings"), dampings, 0, Dampings::extend);
        let bytes = moments::json_bytes(&network, network.parts());
        let with_factors = |it: Arc<_>| (Arc::clone(&it), factor::task(it, dampings.clone()));
        Self {
            moments: gathered(named(kind), moments, bytes, Moments::extend),
            sensitivities: gathered(named("sensitivity"), sensitivities, 0, Sensitivities::extend),
            windows: all.into_iter().map(with_factors).collect(),
            last_states: windows::last_states(&network, &batch, &name),
            network,
            batch,
            name,
            method,
            dampings,
        }
    }

    /// The one that gave the model its importance.
    pub fn of(model: &Model) -> Option<&Arc<Self>> {
        model.tensors.iter().find_map(Measured::of).map(|it| &it.calibration)
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    /// The numbers of the chunks that no covariance sees. There are none among fewer than four.
    pub fn held_out(&self) -> Vec<usize> {
        let uses = split::split(&self.batch, true, false);
        (0..uses.len()).filter(|&at| !uses[at].hessian).collect()
    }

    /// One for each matrix of the network.
    pub fn measured(self: &Arc<Self>) -> impl Iterator<Item = Measured> {
        self.windows.iter().enumerate().flat_map(move |(window, (statistics, _))| {
            let matrices = self.network.matrices_in(statistics.window.parts.clone());
            matrices.map(move |index| Measured { calibration: self.clone(), index, window })
        })
    }

    /// Where windows take turns, the tasks that need them all. A sweep over the windows must finish
    /// these before any window is used.
    pub fn surveys(&self) -> Vec<Job> {
        match self.windows[0].0.window.turn {
            Some(_) => {
                [self.moments.needs(), self.sensitivities.needs(), self.dampings.needs()].concat()
            }
            None => Vec::new(),
        }
    }
}

impl Calibrated for Measured {
    fn has_covariance(&self) -> bool {
        self.calibration.method.has_covariance
    }
}

impl Measured {
    /// Absent unless `calibrate` gave the tensor its importance.
    pub fn of(tensor: &Tensor) -> Option<&Self> {
        (tensor.measured.as_deref()? as &dyn Any).downcast_ref()
    }

    /// The number of the window in which the tensor was measured, or else 0.
    pub fn window_of(tensor: &Tensor) -> usize {
        Self::of(tensor).map_or(0, |it| it.window)
    }

    pub fn statistics(&self) -> &Statistics {
        &self.calibration.windows[self.window].0
    }

    fn factors(&self) -> &Measurement<()> {
        &self.calibration.windows[self.window].1
    }

    /// The changes of basis on the tensor's columns since it was measured.
    pub fn input_changes<'a>(&self, tensor: &'a Tensor, expert: usize) -> Changes<'a> {
        self.changes(tensor, expert, true)
    }

    fn output_changes<'a>(&self, tensor: &'a Tensor, expert: usize) -> Changes<'a> {
        self.changes(tensor, expert, false)
    }

    fn changes<'a>(&self, tensor: &'a Tensor, expert: usize, on_inputs: bool) -> Changes<'a> {
        let before = self.calibration.network().model.tensors[self.index].changes.len();
        let since = tensor.changes[before..].iter().map(|change| &**change);
        Changes { list: since.filter(|it| it.is_on_inputs() == on_inputs).collect(), expert }
    }
}
