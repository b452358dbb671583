//! Says which input, output or tensor differs from the lock.

use std::collections::HashMap;

use super::{Lock, LockedInput, LockedOutput};
use crate::error::{Fault, all_clear, fault, some_of};

impl Lock {
    /// Inputs are compared by hash, so one that has only moved still matches.
    pub(in crate::release) fn require_inputs(
        &self,
        found: &[LockedInput],
    ) -> Result<(), Vec<Fault>> {
        let faults = found.iter().filter_map(|input| {
            let named = |it: &&LockedInput| (&it.path, &it.member) == (&input.path, &input.member);
            let (name, sum) = (input.name(), &input.sha256);
            match self.inputs.iter().find(named) {
                Some(locked) if locked.sha256 == *sum => None,
                Some(locked) => Some(fault!(
                    "the input {name} differs from the lock: its SHA-256 is {sum}, not {}",
                    locked.sha256
                )),
                None if self.inputs.iter().any(|locked| locked.sha256 == *sum) => None,
                None => Some(fault!("the input {name} is not in the lock")),
            }
        });
        let is_lost = |locked: &&LockedInput| {
            let mut siblings = found.iter().filter(|it| it.path == locked.path).peekable();
            siblings.peek().is_some()
                && !siblings.any(|it| it.member == locked.member || it.sha256 == locked.sha256)
        };
        let lost = self.inputs.iter().filter(is_lost);
        let lost = lost.map(|input| fault!("the input {} is missing", input.name()));
        all_clear(faults.chain(lost).collect())
    }

    pub(in crate::release) fn require_outputs(&self, found: &Self) -> Result<(), Vec<Fault>> {
        let mut faults = Vec::new();
        for output in &found.outputs {
            match self.output(&output.path) {
                Some(locked) => faults.extend(locked.difference(output)),
                None => faults.push(fault!("the output {} is not in the lock", output.path)),
            }
        }
        for locked in self.outputs.iter().filter(|it| found.output(&it.path).is_none()) {
            faults.push(fault!("the lock has {}, which the recipe does not make", locked.path));
        }
        if self.pipe != found.pipe {
            let hint = format!("pipe {} made the lock, and this is pipe {}", self.pipe, found.pipe);
            faults = faults.into_iter().map(|fault| fault.hint(&hint)).collect();
        }
        all_clear(faults)
    }

    fn output(&self, path: &str) -> Option<&LockedOutput> {
        self.outputs.iter().find(|output| output.path == path)
    }
}

impl LockedOutput {
    pub(in crate::release) fn difference(&self, found: &Self) -> Option<Fault> {
        if (&self.sha256, self.bytes) == (&found.sha256, found.bytes) {
            return None;
        }
        let mut how = Vec::new();
        if self.bytes != found.bytes {
            how.push(format!("it has {} bytes, not {}", found.bytes, self.bytes));
        }
        let tensors = self.differing_tensors(found);
        let all_summed = self.tensors.iter().all(|tensor| tensor.crc32.is_some());
        how.push(match tensors.len() {
            0 if all_summed && !self.tensors.is_empty() => "it differs outside its tensors".into(),
            0 => format!("its SHA-256 is {}, not {}", found.sha256, self.sha256),
            1 => format!("the tensor that differs is {}", tensors[0]),
            _ => format!("the tensors that differ are {}", some_of(&tensors)),
        });
        Some(fault!("the output {} differs from the lock: {}", self.path, how.join("; ")))
    }

    fn differing_tensors(&self, found: &Self) -> Vec<String> {
        let mut unmatched: HashMap<_, _> = found.tensors.iter().map(|it| (&it.name, it)).collect();
        let mut differing = Vec::new();
        for locked in &self.tensors {
            let name = &locked.name;
            differing.extend(match unmatched.remove(name) {
                None => Some(format!("`{name}` (absent)")),
                Some(it) if it.kind != locked.kind => {
                    Some(format!("`{name}` ({}, not {})", it.kind, locked.kind))
                }
                Some(it) => (it.crc32 != locked.crc32).then(|| format!("`{name}`")),
            });
        }
        let new = found.tensors.iter().filter(|tensor| unmatched.contains_key(&tensor.name));
        differing.extend(new.map(|tensor| format!("`{}` (new)", tensor.name)));
        differing
    }
}
