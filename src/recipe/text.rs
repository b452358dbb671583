//! A recipe's text, read from its file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::{Fault, Result, fault};

const MAX_BYTES: usize = 1 << 20;

#[derive(Clone, Debug)]
pub(crate) struct Text {
    /// What diagnostics call it.
    pub name: String,
    pub text: String,
}

impl Text {
    /// Reads UTF-8, or UTF-16 with a byte order mark, which is what PowerShell's `>` writes.
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|cause| Fault::io("read", path, cause))?;
        let name = path.display().to_string();
        check_size(bytes.len()).map_err(|fault| fault.about(&name))?;
        let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
        if malformed {
            let line = text.lines().take_while(|line| !line.contains('\u{fffd}')).count() + 1;
            let fault = fault!("line {line} of {name} is not {} text", encoding.name());
            return Err(fault.hint("a recipe is a TOML file: save it as UTF-8"));
        }
        Ok(Self { name, text: text.into_owned() })
    }
}

pub(super) fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_BYTES {
        let fault = fault!("a recipe may be at most {} MiB", MAX_BYTES >> 20);
        return Err(fault.hint("a recipe is a TOML file; `pipe init MODEL` prints one for a model"));
    }
    Ok(())
}
