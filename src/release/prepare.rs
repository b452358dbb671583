//! What a run must know before it can lay out its files.

use super::{Settings, lock};
use crate::error::{Fault, fault};
use crate::exec::{self, InputHasher, Observer, Stretch, WorkerPool};
use crate::flow::Job;
use crate::plan::{Estimate, HASHING_COST, Plan};

/// Hashes the inputs before any other work, where that is worth a second read of them: to find a
/// wrong input early, or so that slow measurements are cached under the inputs' contents.
pub(super) fn hash_inputs(
    plan: &mut Plan,
    settings: &Settings,
    observer: &dyn Observer,
) -> Result<(), Vec<Fault>> {
    let hasher = InputHasher::new(&plan.sources);
    let is_slow =
        || Estimate::of(&plan.passes()).measuring > HASHING_COST * hasher.bytes_left() as f64;
    let is_worth = !hasher.is_done() && (!plan.is_decided() || is_slow());
    let expected = settings.expected.as_ref().filter(|_| settings.shard.is_none());
    if is_worth || expected.is_some() && !hasher.is_done() {
        observer.phase("hashing the inputs");
        let pool = WorkerPool::new(settings.capacity(), plan, observer)?;
        pool.hash_inputs(&hasher, |_| observer.progress(0.0))?;
        remember_hashes(plan);
        if is_worth {
            *plan = plan.again()?;
            // A cache that cannot be written has kept nothing.
            pool.hash_inputs(&InputHasher::new(&plan.sources), |_| ())?;
        }
    }
    expected.map_or(Ok(()), |expected| expected.require_inputs(&lock::inputs(plan)))
}

pub(super) fn remember_hashes(plan: &Plan) {
    plan.sources.iter().for_each(|source| plan.cache.remember_hash(&source.file));
}

/// Runs the surveys, and the measurements by which targets choose their types, and plans again after
/// each. Returns the estimated share of the run that this was.
pub(super) fn measure_ahead(
    plan: &mut Plan,
    settings: &Settings,
    observer: &dyn Observer,
) -> Result<f64, Vec<Fault>> {
    if plan.is_decided() && plan.surveys.is_empty() {
        return Ok(0.0);
    }
    let [surveying, deciding] = exec::shares_of_preparing(plan);
    let measure = |plan: &Plan, jobs: &[Job], stretch| {
        let observer = Stretch(observer, stretch);
        exec::measure(&WorkerPool::new(settings.capacity(), plan, &observer)?, jobs.into())?;
        plan.again()
    };
    if !plan.surveys.is_empty() {
        *plan = measure(plan, &plan.surveys, 0.0..surveying)?;
    }
    if !plan.is_decided() {
        *plan = measure(plan, &plan.decisions, surveying..surveying + deciding)?;
    }
    match plan.is_decided() {
        true => Ok(surveying + deciding),
        false => {
            Err(fault!("an input or the cache changed during the run").hint("run again").into())
        }
    }
}
