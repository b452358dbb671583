//! Keeps a card from replacing a README, a licence or checksums that a person wrote or edited, and
//! points out the files that would be uploaded with it by mistake.

use std::path::PathBuf;

use sha2::{Digest, Sha256};

use super::lock::Lock;
use crate::error::{Fault, all_clear, fault, some_of};
use crate::exec::Observer;
use crate::export::folder::inside;
use crate::plan::Plan;
use crate::report::card;
use crate::stage::Coverage;

/// `locks` are all those in the output folder.
pub(super) fn check(plan: &Plan, locks: &[PathBuf]) -> Result<(), Vec<Fault>> {
    let cards = plan.artifacts.iter().filter(|it| plan.coverage(it) == Coverage::Release);
    let mut paths: Vec<_> = cards.filter_map(|it| it.output.path.as_ref()).collect();
    paths.extend((!paths.is_empty()).then_some(&plan.release.sums));
    let in_folders = Vec::from_iter(plan.folders().map(|it| inside(it.1, card::NAME)));
    paths.extend(&in_folders);
    let is_foreign = |path: &&String| {
        let Ok(bytes) = std::fs::read(plan.out.join(path)) else { return false };
        let sum = hex::encode(Sha256::digest(&bytes));
        let has = |lock: &Lock| lock.outputs.iter().any(|it| it.sha256 == sum);
        !locks
            .iter()
            .filter_map(|it| Lock::read(it).ok())
            .any(|lock| has(&lock) || lock.sums().as_bytes() == bytes)
    };
    let refusal = |path: &String| {
        fault!("{} is not as pipe wrote it, and would be replaced", plan.out.join(path).display())
            .hint("move it away, or choose another --out. Text of your own goes in the card's `notes`")
    };
    all_clear(paths.into_iter().filter(is_foreign).map(refusal).collect())
}

pub(super) fn note_leftovers(plan: &Plan, new: &Lock, observer: &dyn Observer) {
    if plan.catalogue.contents().repository.is_none() {
        return;
    }
    let Ok(old) = Lock::read(&plan.out.join(&plan.release.lock)) else { return };
    let mut paths = Vec::from_iter(old.outputs.iter().map(|it| &it.path));
    paths.retain(|path| {
        plan.out.join(path).exists() && new.outputs.iter().all(|it| it.path != **path)
    });
    if !paths.is_empty() {
        observer.note(&format!(
            "no longer in the release, so remove before uploading: {}",
            some_of(&paths)
        ));
    }
}
