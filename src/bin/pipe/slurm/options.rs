//! The user's arguments for `sbatch`, without those that would break pipe's two calls of it.

use std::ffi::OsString;

use crate::console::Failure;

#[derive(Debug, Default, PartialEq)]
pub struct SbatchOptions {
    /// The arguments that both calls get.
    pub shared: Vec<OsString>,
    /// `--quiet` would hide the array's id, so pipe is quiet in sbatch's place.
    pub quiet: bool,
    /// `--wait` is for the assembling job. On the array it would hold that job's submission back.
    pub wait: bool,
    /// With `--test-only`, `--help` and the like, sbatch submits nothing.
    pub dry_run: bool,
}

impl SbatchOptions {
    pub fn parse(arguments: &[OsString]) -> Result<Self, Failure> {
        let mut options = Self::default();
        for argument in arguments {
            match argument.to_str() {
                Some(word) if word.starts_with("--") => options.long(word)?,
                Some(word) if word.starts_with('-') && word.len() > 1 => options.short(word)?,
                _ => options.shared.push(argument.clone()),
            }
        }
        Ok(options)
    }

    /// sbatch takes any prefix of an option's name that no other option shares.
    fn long(&mut self, word: &str) -> Result<(), Failure> {
        let name = word.split('=').next().unwrap_or(word);
        let is = |shortest: &str, full: &str| name.starts_with(shortest) && full.starts_with(name);
        if is("--ar", "--array") {
            return Err(own_array(word));
        } else if is("--wr", "--wrap") {
            return Err(Failure::Other("sbatch's --wrap would replace pipe's own script".into()));
        } else if is("--qu", "--quiet") {
            self.quiet = true;
        } else if word == "--wait" {
            self.wait = true;
        } else {
            self.dry_run |= is("--te", "--test-only")
                || is("--he", "--help")
                || is("--usa", "--usage")
                || is("--vers", "--version");
            self.shared.push(word.into());
        }
        Ok(())
    }

    /// A word such as `-Qvc4` holds flags, and then at most one option with its value.
    fn short(&mut self, word: &str) -> Result<(), Failure> {
        let rest = word[1..].trim_start_matches(['H', 'O', 'Q', 'V', 'W', 'h', 's', 'v']);
        let flags = &word[1..word.len() - rest.len()];
        if rest.starts_with('a') {
            return Err(own_array(word));
        }
        self.quiet |= flags.contains('Q');
        self.wait |= flags.contains('W');
        self.dry_run |= flags.contains(['V', 'h']);
        let left = flags.replace(['Q', 'W'], "") + rest;
        self.shared.extend((!left.is_empty()).then(|| format!("-{left}").into()));
        Ok(())
    }
}

fn own_array(word: &str) -> Failure {
    Failure::Other(format!("pipe makes the array itself: leave out {word}, and use --jobs"))
}
