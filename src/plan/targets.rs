//! Fits size targets to the files downstream of them, whose headers only binding can measure.

use std::collections::BTreeMap;

use super::Plan;
use crate::error::Fault;

/// The bytes of header and padding in the largest file, by the label of a stage with a size target.
pub(super) type Overheads = BTreeMap<String, u64>;

/// Binds repeatedly until no overhead grows: twice, unless larger types add parts or padding.
pub(super) fn fit(
    bind: impl Fn(&Overheads) -> Result<Plan, Vec<Fault>>,
) -> Result<(Plan, Overheads), Vec<Fault>> {
    let mut known = Overheads::new();
    loop {
        let plan = bind(&known)?;
        let mut found = known.clone();
        for (target, overhead) in
            overheads(&plan).chain(plan.sized.iter().map(|label| (label.clone(), 0)))
        {
            let most = found.entry(target).or_default();
            *most = overhead.max(*most);
        }
        if found == known {
            return Ok((plan, known));
        }
        known = found;
    }
}

/// The overhead of each output that has a size target, with the label of the target's stage. The
/// parts of a split file count together.
fn overheads(plan: &Plan) -> impl Iterator<Item = (String, u64)> {
    let mut totals = BTreeMap::new();
    for artifact in &plan.artifacts {
        if let Some(aim) = artifact.aim.as_ref().filter(|aim| aim.counts_files) {
            let bytes = artifact.output.size().map_or(0, |size| size.bytes());
            totals.entry(&artifact.label).or_insert((aim, 0)).1 += bytes;
        }
    }
    totals.into_values().map(|(aim, bytes)| (aim.label.clone(), bytes.saturating_sub(aim.bytes)))
}
