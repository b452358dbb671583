//! An input that is known by its size and hash before it is downloaded.

use std::ops::Range;
use std::path::Path;

use crate::error::Result;

/// How many streamed files are on the disk, unless more are held.
pub(crate) const STREAMED_AT_ONCE: usize = 2;

pub(crate) trait Remote: Send + Sync + std::fmt::Debug {
    fn url(&self) -> &str;

    fn size(&self) -> usize;

    /// The folder on whose disk it arrives.
    fn folder(&self) -> &Path;

    /// Whether it leaves the disk again once it is not held.
    fn is_streamed(&self) -> bool;

    /// A part of its header, by a request for those bytes alone. A download must agree with it.
    fn peek(&self, range: Range<usize>) -> Result<Vec<u8>>;

    /// Waits until the whole file is here and has its hash.
    fn read(&self, range: Range<usize>) -> Result<Vec<u8>>;

    /// While it is held, it downloads in the background and stays.
    fn hold(&self, is_held: bool);

    /// The bytes that its last download has brought.
    fn arrived(&self) -> usize;
}
