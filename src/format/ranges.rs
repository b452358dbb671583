//! A file that is read by byte ranges, so that its header can be read without the rest.

use std::borrow::Cow;
use std::ops::Range;

use super::InputFile;
use crate::error::Result;

/// Reading a remote file in this way does not download it.
pub(crate) trait ByteRanges {
    /// The file's path or URL, for messages.
    fn location(&self) -> String;

    /// The file's size in bytes.
    fn size(&self) -> usize;

    /// The range must lie within the file.
    fn read(&self, range: Range<usize>) -> Result<Cow<'_, [u8]>>;
}

impl ByteRanges for InputFile {
    fn location(&self) -> String {
        self.remote().map_or_else(|| self.path().display().to_string(), |it| it.url().into())
    }

    fn size(&self) -> usize {
        self.len()
    }

    fn read(&self, range: Range<usize>) -> Result<Cow<'_, [u8]>> {
        match self.remote() {
            Some(remote) => remote.peek(range).map(Cow::Owned),
            None => self.data(range),
        }
    }
}
