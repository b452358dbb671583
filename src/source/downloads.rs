//! How a run fetches from the Hub.

use crate::flow::Cache;

/// Its clones share the files, so that binding a recipe again asks for none a second time.
#[derive(Clone, Default)]
#[cfg_attr(not(feature = "hf"), allow(dead_code))]
pub(crate) struct Downloads {
    /// Whether to hide their progress.
    pub(super) quiet: bool,
    /// Whether files of weights stay only while they are read.
    pub(super) streams: bool,
    pub(super) cache: Cache,
    #[cfg(feature = "hf")]
    pub(super) shelf: std::sync::Arc<super::hub::Shelf>,
}

impl Downloads {
    pub fn new(quiet: bool, streams: bool, cache: Cache) -> Self {
        Self {
            quiet,
            streams,
            cache,
            #[cfg(feature = "hf")]
            shelf: Default::default(),
        }
    }
}
