//! `for_each`: which repeats a stage has, and which repeats upstream feed each.

use std::collections::BTreeMap;

use serde_json::Value;

use super::MAX_NAMES;
use super::document::{child, key_of};
use super::faults::{Faults, in_stage, stage_pointer};
use super::links::Declared;
use super::variables::{Binding, Expander, Loops, Scope, entries, is_scalar, plain};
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
pub(super) fn show<'a>(values: impl Iterator<Item = (&'a String, &'a Value)>) -> String {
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
            if let Err(fault) = this.check_name(name, 0, expander) {
                faults.push(fault.at(key_of(&pointer)));
                this.is_complete = false;
                continue;
            }
            let count = this.each.len() * list.as_array().map_or(0, Vec::len);
            check_room(count, room).map_err(|fault| fault.at(&pointer))?;
            match values(list, &pointer, expander, faults) {
                Some(values) => this.multiply(
                    &values
                        .into_iter()
                        .map(|it| Scope::from([(name.clone(), it)]))
                        .collect::<Vec<_>>(),
                ),
                None => this.is_complete = false,
            }
        }
        if let Some(tables) = stage.table["for_each"].as_array() {
            let pointer = child(&stage_pointer(stage.name), "for_each");
            check_room(this.each.len() * tables.len(), room).map_err(|fault| fault.at(&pointer))?;
            match this.scopes(tables, &pointer, expander, faults) {
                Some(scopes) => this.multiply(&scopes),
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

    /// `before` counts the names that come before this one in its table.
    fn check_name(&self, name: &str, before: usize, expander: &Expander) -> Result<()> {
        let scope = &self.each[0].scope;
        if expander.is_variable(name) {
            Err(fault!("`{name}` is both a loop variable and one of the `[vars]`")
                .hint("rename one of them"))
        } else if scope.contains_key(name) {
            Err(fault!("a `for_each` upstream already loops over `{name}`")
                .hint("this stage repeats with it: remove this loop, or rename it for a product"))
        } else if scope.len() + before >= MAX_LOOPS {
            Err(fault!("a stage may be inside at most {MAX_LOOPS} loops")
                .hint("put what does not vary under `[vars]`"))
        } else {
            Ok(())
        }
    }

    /// The values of each table in a `for_each`. Returns nothing when one has a fault.
    fn scopes(
        &self,
        tables: &[Value],
        pointer: &str,
        expander: &mut Expander,
        faults: &mut Faults,
    ) -> Option<Vec<Scope>> {
        let mut scopes: Vec<Scope> = Vec::new();
        for (index, table) in tables.iter().enumerate() {
            let (pointer, mut scope) = (child(pointer, index), Scope::new());
            for (name, value) in table.as_object()? {
                let pointer = child(&pointer, name);
                let checked = self.check_name(name, scope.len(), expander);
                checked.map_err(|fault| faults.push(fault.at(key_of(&pointer)))).ok()?;
                let value = expander.any(value, &pointer, faults)?;
                check_length(&value).map_err(|fault| faults.push(fault.at(pointer))).ok()?;
                scope.insert(name.clone(), value);
            }
            check_table(&scope, &scopes).map_err(|fault| faults.push(fault.at(pointer))).ok()?;
            scopes.push(scope);
        }
        (!scopes.is_empty()).then_some(scopes)
    }

    fn multiply(&mut self, scopes: &[Scope]) {
        let with = |repeat: &Repeat, scope: &Scope| {
            let mut repeat = repeat.clone();
            repeat.scope.extend(scope.clone());
            repeat
        };
        let each = self.each.iter().flat_map(|old| scopes.iter().map(|scope| with(old, scope)));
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

/// The values by which a repeat is named.
pub(super) fn scalars(scope: &Scope) -> BTreeMap<String, Value> {
    let scalars = scope.iter().filter(|(_, it)| is_scalar(&it.value));
    scalars.map(|(name, it)| (name.clone(), it.value.clone())).collect()
}

fn check_table(scope: &Scope, earlier: &[Scope]) -> Result<()> {
    let first = earlier.first().unwrap_or(scope);
    let mut names = first.keys().chain(scope.keys());
    if let Some(name) = names.find(|it| !(first.contains_key(*it) && scope.contains_key(*it))) {
        return Err(fault!("only one of this table and the first has `{name}`")
            .hint("give every table the same keys; `[]` is an empty list"));
    }
    if earlier.iter().any(|it| scalars(it) == scalars(scope)) {
        return Err(fault!("this table has the same texts and numbers as an earlier one")
            .hint("repeats go by those, so give each a `name` of its own"));
    }
    Ok(())
}

fn check_length(item: &Binding) -> Result<()> {
    match item.value.as_str().is_some_and(|text| text.len() > MAX_VALUE_BYTES) {
        true => Err(fault!("a loop's value may be at most {MAX_VALUE_BYTES} bytes long")
            .hint("put long text under `[vars]`")),
        false => Ok(()),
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
    list: &Value,
    pointer: &str,
    expander: &mut Expander,
    faults: &mut Faults,
) -> Option<Vec<Binding>> {
    let mut values: Vec<Binding> = Vec::new();
    for (index, item) in list.as_array()?.iter().enumerate() {
        let pointer = child(pointer, index);
        let Some(item) = expander.scalar(item, &pointer, Loops::Barred, faults) else { continue };
        if let Err(fault) = check_length(&item) {
            faults.push(fault.at(pointer));
        } else if values.iter().any(|earlier| earlier.value == item.value) {
            let fault = fault!("the loop has {} twice", item.value);
            faults.push(fault.hint("remove one of them").at(pointer));
        } else {
            values.push(item);
        }
    }
    (!values.is_empty()).then_some(values)
}
