//! What the teacher computes on the calibration's text, and the order in which the chunks are learned.

use std::sync::Arc;

use crate::calibrate::Calibration;
use crate::error::Result;
use crate::flow::Job;
use crate::numeric::matrix::Matrix;
use crate::numeric::random::Random;
use crate::runner::{Batch, Network};

pub(super) struct Lesson {
    calibration: Arc<Calibration>,
    /// The numbers of the chunks. The first are shuffled, since a text's chunks lie together.
    pub fitted: Vec<usize>,
    pub held_out: Vec<usize>,
}

impl Lesson {
    pub fn new(calibration: Arc<Calibration>) -> Self {
        let (held_out, mut random) = (calibration.held_out(), Random::new(0));
        let mut fitted = Vec::from_iter(0..calibration.batch.sequences().len());
        fitted.retain(|chunk| !held_out.contains(chunk));
        fitted.sort_by_cached_key(|_| random.next());
        Self { calibration, fitted, held_out }
    }

    pub fn teacher(&self) -> &Network {
        self.calibration.network()
    }

    pub fn needs(&self) -> Vec<Job> {
        [self.teacher().needs(), self.calibration.last_states.needs()].concat()
    }

    pub fn batch(&self, chunks: &[usize]) -> Batch {
        self.calibration.batch.pick(chunks.iter().copied())
    }

    /// The teacher's, after its last block.
    pub fn states(&self, chunks: &[usize]) -> Result<Vec<Matrix>> {
        let Calibration { last_states, batch, .. } = &*self.calibration;
        let read = |&chunk| last_states.read(batch, self.teacher().state_width(), |at| at == chunk);
        chunks.iter().map(|chunk| Ok(read(chunk)?.remove(0))).collect()
    }
}
