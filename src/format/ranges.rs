//! A file that is read by byte ranges, so that its header can be read without the rest.

use std::borrow::Cow;
use std::ops::Range;

use super::InputFile;
use crate::error::Result;

/// A memory map is one kind, and a file on the Hub is another.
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
        self.path().display().to_string()
    }

    fn size(&self) -> usize {
        self.bytes().len()
    }

    fn read(&self, range: Range<usize>) -> Result<Cow<'_, [u8]>> {
        Ok(self.bytes()[range].into())
    }
}
