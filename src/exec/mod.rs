//! Computes a plan's outputs into partial files, for `release/` to publish. In the order of a run:
//!
//! | Module | Step |
//! |---|---|
//! | `folder`, `cleanup`, `upkeep` | Lock the output folder and the cache, and free what no run needs |
//! | `partial`, `resume`, `donors`, `folds` | Open each output's partial file, with what shards and earlier runs finished |
//! | `execute` | Schedule the jobs that are left, in passes |
//! | `workers`, `tasks`, `prefetch` | Run each pass's tiles, then its tasks, and download and hash meanwhile |
//! | `tracker`, `journal` | Record each finished piece for the next run |

pub(crate) mod cleanup;
mod digest;
mod donors;
mod execute;
mod failures;
mod file_lock;
mod folder;
mod folds;
mod hashing;
mod journal;
mod observer;
mod pages;
mod partial;
mod piece;
mod pool;
mod prefetch;
mod queue;
mod resume;
mod shard;
mod tasks;
mod tracker;
pub(crate) mod upkeep;
mod workers;

pub(crate) use digest::{CHUNK, Digester};
pub(crate) use donors::Donors;
pub(crate) use execute::{Counts, Execution, measure, shares_of_preparing, write};
pub(crate) use file_lock::Access;
pub(crate) use folder::OutputFolder;
pub(crate) use hashing::InputHasher;
pub use observer::Observer;
pub(crate) use observer::{Stretch, interruption};
pub(crate) use partial::PartialFile;
pub(crate) use pool::{WorkerPool, thread_pool};
pub(crate) use prefetch::download;
pub use shard::Shard;
pub(crate) use shard::write_shard;

/// Locks a mutex that a panicking thread may have held. The panic itself reaches the caller.
fn held<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
