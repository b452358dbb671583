//! A task's memory, which grows with its threads.

use std::ops::Add;

/// A task works on at most this many things at once. Further threads share that work.
pub(crate) const MOST_AT_ONCE: usize = 16;

/// Returns what the pool's threads have freed to the system. Each would keep it for blocks of the same
/// size, beside what the next step takes.
pub(super) fn release_freed() {
    #[cfg(feature = "mimalloc")]
    rayon::broadcast(|_| mimalloc::collect(true));
}

/// An estimate, in bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Memory {
    pub fixed: usize,
    /// For each thing that is at work.
    pub each: usize,
}

impl Memory {
    pub fn fixed(fixed: usize) -> Self {
        Self { fixed, each: 0 }
    }

    /// Of two steps that follow each other.
    pub fn max(self, other: Self) -> Self {
        Self { fixed: self.fixed.max(other.fixed), each: self.each.max(other.each) }
    }

    pub fn on(self, threads: usize) -> usize {
        self.fixed + self.each * threads.min(MOST_AT_ONCE)
    }

    /// How many of these threads fit in `room`. It is one if none does.
    pub fn threads_within(self, room: usize, threads: usize) -> usize {
        (1..=threads).rev().find(|&count| self.on(count) <= room).unwrap_or(1)
    }
}

impl Add for Memory {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { fixed: self.fixed + other.fixed, each: self.each + other.each }
    }
}
