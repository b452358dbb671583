//! `hf:owner/name[@revision][/file]`.

use std::fmt;

use crate::error::{Result, fault};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    /// `owner/name`.
    pub repository: String,
    /// A branch, a tag or a commit.
    pub revision: String,
    /// A file or a folder in the repository, or empty for its root.
    pub path: String,
}

impl Address {
    /// Returns `None` for a path on this machine.
    pub fn parse(source: &str) -> Result<Option<Self>> {
        let Some(address) = source.strip_prefix("hf:") else { return Ok(None) };
        let mut parts = address.trim_end_matches('/').splitn(3, '/');
        let [owner, name, path] = std::array::from_fn(|_| parts.next().unwrap_or_default());
        let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
        let revision = revision.replace("%2F", "/").replace("%2f", "/");
        let is_name = |name: &str| {
            name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        // These all become paths in the cache.
        let stays_inside = |path: &str| {
            path.split('/')
                .all(|part| !["", ".", ".."].contains(&part) && !part.contains(['\\', ':']))
        };
        if [owner, name].into_iter().all(is_name)
            && [owner, name, &revision].into_iter().all(stays_inside)
            && (path.is_empty() || stays_inside(path))
        {
            return Ok(Some(Self {
                repository: format!("{owner}/{name}"),
                revision,
                path: path.into(),
            }));
        }
        Err(fault!("`{source}` is not a Hugging Face address")
            .hint("write hf:owner/name[@revision][/file], with %2F for a / in the revision"))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hf:{}@{}", self.repository, self.revision.replace('/', "%2F"))?;
        if self.path.is_empty() { Ok(()) } else { write!(f, "/{}", self.path) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_revision_and_the_file_are_optional() {
        for (source, revision, path) in [
            ("hf:a/b.c", "main", ""),
            ("hf:a/b.c/", "main", ""),
            ("hf:a/b.c@refs%2Fpr%2f1", "refs/pr/1", ""),
            ("hf:a/b.c/x/m@1.gguf", "main", "x/m@1.gguf"),
            ("hf:a/b.c@v1/m.gguf", "v1", "m.gguf"),
        ] {
            let address = Address::parse(source).unwrap().unwrap();
            let parts = [&address.repository, &address.revision, &address.path];
            assert_eq!(parts, ["a/b.c", revision, path]);
            assert_eq!(Address::parse(&address.to_string()), Ok(Some(address)));
        }
        assert_eq!(Address::parse("models/hf:a/b"), Ok(None));
    }

    #[test]
    fn an_address_that_is_incomplete_or_leaves_the_cache_is_refused() {
        for source in
            ["hf:", "hf:gpt2", "hf://a/b", "hf:a/b@", "hf:a b/c", "hf:a/b/../c", "hf:a/b@..%2Fc"]
        {
            assert!(Address::parse(source).is_err(), "{source}");
        }
    }
}
