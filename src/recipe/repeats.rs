//! `for_each`: which repeats a stage has, and which repeats upstream feed each.

use super::MAX_NAMES;
use super::document::{child, key_of};
use super::faults::{Faults, in_stage, stage_pointer};
use super::links::Declared;
use super::variables::{Binding, Expander, Loops, Scope, entries, plain};
use crate::error::{Fault, Result, fault};

const MAX_LOOPS: usize = 16;
const MAX_VALUE_BYTES: usize = 4096;

#[derive(Clone, Default)]
pub(super) struct Repeat {
    pub scope: Scope,
    /// Positions among the repeats of those stages.
    pub input: Option<usize>,
    pub reference: Option<usize>,
}

pub(super) struct Repeats {
    pub each: Vec<Repeat>,
    /// False when a fault, here or upstream, hides a loop.
    pub is_complete: bool,
}

/// `name=value, name=value`.
pub(super) fn show<'a>(
    values: impl Iterator<Item = (&'a String, &'a serde_json::Value)>,
) -> String {
    values.map(|(name, value)| format!("{name}={}", plain(value))).collect::<Vec<_>>().join(", ")
}

impl Repeats {
    /// The input's repeats, times the stage's own loops, paired with the reference's. Fails only
    /// when there are more than `room`.
    pub fn of(
        stage: &Declared<'_>,
        [input, reference]: [Option<&Self>; 2],
        room: usize,
        expander: &mut Expander,
        faults: &mut Faults,
    ) -> Result<Self> {
        let mut this = Self::following(input);
        this.is_complete &= stage.is_linked && reference.is_none_or(|other| other.is_complete);
        for (name, list) in entries(&stage.table["for_each"]) {
            let pointer = child(&child(&stage_pointer(stage.name), "for_each"), name);
            if let Err(fault) = this.check_name(name, expander) {
                faults.push(fault.at(key_of(&pointer)));
                this.is_complete = false;
                continue;
            }
            let count = this.each.len() * list.as_array().map_or(0, Vec::len);
            check_room(count, room).map_err(|fault| fault.at(&pointer))?;
            match values(list, &pointer, expander, faults) {
                Some(values) => this.multiply(name, &values),
                None => this.is_complete = false,
            }
        }
        if let Some(reference) = reference {
            this.pair(stage, reference, room, faults)?;
        }
        check_room(this.each.len(), room).map_err(|fault| in_stage(stage.name, fault))?;
        Ok(this)
    }

    fn following(input: Option<&Self>) -> Self {
        let Some(input) = input else {
            return Self { each: vec![Repeat::default()], is_complete: true };
        };
        let follow = |(position, repeat): (usize, &Repeat)| Repeat {
            scope: repeat.scope.clone(),
            input: Some(position),
            reference: None,
        };
        Self { each: input.each.iter().enumerate().map(follow).collect(), ..*input }
    }

    fn check_name(&self, name: &str, expander: &Expander) -> Result<()> {
        let scope = &self.each[0].scope;
        if expander.is_variable(name) {
            Err(fault!("`{name}` is both a loop variable and one of the `[vars]`")
                .hint("rename one of them"))
        } else if scope.contains_key(name) {
            Err(fault!("a `for_each` upstream already loops over `{name}`")
                .hint("this stage repeats with it: remove this loop, or rename it for a product"))
        } else if scope.len() >= MAX_LOOPS {
            Err(fault!("a stage may be inside at most {MAX_LOOPS} loops")
                .hint("put what does not vary under `[vars]`"))
        } else {
            Ok(())
        }
    }

    fn multiply(&mut self, name: &str, values: &[Binding]) {
        let with = |repeat: &Repeat, value: &Binding| {
            let mut repeat = repeat.clone();
            repeat.scope.insert(name.into(), value.clone());
            repeat
        };
        let each = self.each.iter().flat_map(|old| values.iter().map(|value| with(old, value)));
        self.each = each.collect();
    }

    /// Each repeat goes with every repeat of the reference that agrees on the names they share.
    fn pair(
        &mut self,
        stage: &Declared<'_>,
        reference: &Self,
        room: usize,
        faults: &mut Faults,
    ) -> Result<()> {
        let blame = |fault: Fault| in_stage(stage.name, fault.at("/reference"));
        for repeat in std::mem::take(&mut self.each) {
            let agrees = |(name, theirs): (&String, &Binding)| {
                repeat.scope.get(name).is_none_or(|ours| ours.value == theirs.value)
            };
            let before = self.each.len();
            for (position, other) in reference.each.iter().enumerate() {
                if other.scope.iter().all(agrees) {
                    let mut scope = other.scope.clone();
                    scope.extend(repeat.scope.clone());
                    self.each.push(Repeat { scope, reference: Some(position), ..repeat });
                }
            }
            check_room(self.each.len(), room).map_err(blame)?;
            if self.each.len() == before {
                let shared = (repeat.scope.iter())
                    .filter(|(name, _)| reference.each[0].scope.contains_key(*name))
                    .map(|(name, binding)| (name, &binding.value));
                let name = stage.reference.unwrap_or_default();
                let fault = fault!("`{name}` has no repeat with {}", show(shared))
                    .hint("loops pair up on the names they share: add the value, or rename a loop");
                faults.push(blame(fault));
                self.each.push(repeat);
            }
        }
        Ok(())
    }
}

fn check_room(count: usize, room: usize) -> Result<()> {
    if count > room {
        return Err(fault!("after `for_each`, the recipe has more than {MAX_NAMES} stages")
            .hint("loop over fewer values, or split it into several recipes"));
    }
    Ok(())
}

/// Returns nothing when the list has a fault.
fn values(
    list: &serde_json::Value,
    pointer: &str,
    expander: &mut Expander,
    faults: &mut Faults,
) -> Option<Vec<Binding>> {
    let mut values: Vec<Binding> = Vec::new();
    for (index, item) in list.as_array()?.iter().enumerate() {
        let pointer = child(pointer, index);
        let Some(item) = expander.scalar(item, &pointer, Loops::Barred, faults) else { continue };
        if item.value.as_str().is_some_and(|text| text.len() > MAX_VALUE_BYTES) {
            let fault = fault!("a loop's value may be at most {MAX_VALUE_BYTES} bytes long");
            faults.push(fault.hint("put long text under `[vars]`").at(pointer));
        } else if values.iter().any(|earlier| earlier.value == item.value) {
            let fault = fault!("the loop has {} twice", item.value);
            faults.push(fault.hint("remove one of them").at(pointer));
        } else {
            values.push(item);
        }
    }
    (!values.is_empty()).then_some(values)
}
