//! Hands out a pass's tiles in source order. No thread waits for a tensor to end.

use std::collections::BTreeSet;
use std::sync::{Condvar, Mutex, PoisonError};

use super::held;
use crate::plan::{Group, Pass};

/// The newest tile is at most this many tiles per worker ahead of the oldest unfinished one. Folds
/// merge in order, so this bounds what they buffer while one thread stalls.
const WINDOW: usize = 32;

pub(super) struct Queue<'a> {
    pass: &'a Pass,
    window: usize,
    state: Mutex<State>,
    oldest_finished: Condvar,
}

struct State {
    group: usize,
    tile: usize,
    number: usize,
    running: BTreeSet<usize>,
    /// The number of unfinished tiles in each group.
    tiles_left: Vec<usize>,
    waiting: usize,
}

/// A tile that a worker has taken. Dropping it gives up its place in the window.
pub(super) struct Ticket<'a> {
    queue: &'a Queue<'a>,
    /// Its group's number in the pass.
    pub index: usize,
    pub group: &'a Group,
    pub tile: usize,
    /// Its place among all the tiles of the run.
    pub number: usize,
}

impl<'a> Queue<'a> {
    pub fn new(pass: &'a Pass, workers: usize, first_number: usize) -> Self {
        let state = State {
            group: 0,
            tile: 0,
            number: first_number,
            running: BTreeSet::new(),
            tiles_left: pass.groups.iter().map(Group::tiles).collect(),
            waiting: 0,
        };
        let window = WINDOW * workers;
        Self { pass, window, state: Mutex::new(state), oldest_finished: Condvar::new() }
    }

    pub fn next(&'a self) -> Option<Ticket<'a>> {
        let mut state = held(&self.state);
        while state.running.first().is_some_and(|oldest| oldest + self.window <= state.number) {
            state.waiting += 1;
            state = self.oldest_finished.wait(state).unwrap_or_else(PoisonError::into_inner);
            state.waiting -= 1;
        }
        let State { group: index, tile, number, .. } = *state;
        let group = self.pass.groups.get(index)?;
        state.running.insert(number);
        state.number += 1;
        (state.group, state.tile) =
            if tile + 1 < group.tiles() { (index, tile + 1) } else { (index + 1, 0) };
        Some(Ticket { queue: self, index, group, tile, number })
    }
}

impl Ticket<'_> {
    /// Returns whether this was its group's last unfinished tile.
    pub fn finish(self) -> bool {
        let left = &mut held(&self.queue.state).tiles_left[self.index];
        *left -= 1;
        *left == 0
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut state = held(&self.queue.state);
        state.running.remove(&self.number);
        if state.waiting > 0 {
            self.queue.oldest_finished.notify_all();
        }
    }
}
