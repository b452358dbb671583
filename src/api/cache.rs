//! The cache that all runs share.

use super::Error;
use crate::exec::{Observer, upkeep};
use crate::flow::Cache;

/// What `pipe cache` prints: the cache's contents, its limit and its folder.
pub fn describe_cache() -> Result<String, Error> {
    Ok(upkeep::describe(&Cache::default())?)
}

/// Empties the cache once no run uses it, and returns the bytes that it held.
pub fn clear_cache(observer: &dyn Observer) -> Result<u64, Error> {
    Ok(upkeep::clear(&Cache::default(), observer)?)
}
