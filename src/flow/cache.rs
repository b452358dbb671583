//! The folder in which all runs keep their measurements, and small records of files. Losing it
//! costs only time.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use crate::format::{InputFile, Stamp, checksum};

/// It may hold other programs' files too, so all that pipe removes from it bears pipe's name.
#[derive(Clone, Debug)]
pub(crate) struct Cache(pub PathBuf);

impl Default for Cache {
    fn default() -> Self {
        let given = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let home = || std::env::home_dir().unwrap_or_default().join(".cache");
        let usual = || given("XDG_CACHE_HOME").unwrap_or_else(home).join("pipe");
        Self(given("PIPE_CACHE").unwrap_or_else(usual))
    }
}

impl Cache {
    /// It has a folder for each task's result.
    pub fn measurements(&self) -> PathBuf {
        self.0.join("pipe-measurements")
    }

    pub fn records(&self) -> PathBuf {
        self.0.join("pipe-records")
    }

    fn record(&self, kind: &str, key: &str) -> PathBuf {
        self.records().join(format!("{kind}-{}", hex::encode(&Sha256::digest(key)[..16])))
    }

    pub fn read<T: DeserializeOwned>(&self, kind: &str, key: &str) -> Option<T> {
        checksum::from_line(&fs::read(self.record(kind, key)).ok()?)
    }

    /// Other runs see the record whole or not at all. A failure is ignored.
    pub fn write(&self, kind: &str, key: &str, value: &impl Serialize) {
        let _ = fs::create_dir_all(self.records()).and_then(|()| {
            let mut file = tempfile::NamedTempFile::new_in(self.records())?;
            file.write_all(checksum::to_line(value).as_bytes())?;
            Ok(file.persist(self.record(kind, key))?)
        });
    }

    /// Gives the file its SHA-256, if an earlier run hashed it.
    pub fn recall_hash(&self, file: &InputFile) {
        self.read("input", &file.stamp.0).map(|sum| file.sha256.set(sum));
        if let Some(sum) = self.read("download", &file.stamp.0) {
            let _ = (file.sha256.set(sum), file.remote_stamp.set(Stamp::of_contents(&sum)));
        }
    }

    /// The next run then takes the file for the remote one that this run knew.
    #[cfg(feature = "hf")]
    pub fn remember_download(&self, path: &std::path::Path, sha256: &[u8; 32]) {
        Stamp::of(path).inspect(|stamp| self.write("download", &stamp.0, sha256));
    }

    pub fn remember_hash(&self, file: &InputFile) {
        if let Some(sum) = file
            .sha256
            .get()
            .filter(|_| file.remote().is_none() && file.require_unchanged().is_ok())
            && self.read("input", &file.stamp.0) != Some(*sum)
        {
            self.write("input", &file.stamp.0, sum);
        }
    }
}
