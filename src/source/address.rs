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

    /// Whether the text is `owner/name`.
    pub fn is_repository(text: &str) -> bool {
        let parsed = Self::parse(&format!("hf:{text}"));
        matches!(parsed, Ok(Some(it)) if it.repository == text) && !text.starts_with(['.', '-'])
    }

    /// The address of a model's page on the Hub, or of a folder or a file there.
    pub fn from_url(url: &str) -> Option<Self> {
        let url = url.trim().split(['?', '#']).next()?;
        let url = url.split_once("://").map_or(url, |it| it.1).trim_start_matches("www.");
        let path = url.strip_prefix("huggingface.co/").or(url.strip_prefix("hf.co/"))?;
        let path = path.replace("refs/pr/", "refs%2Fpr%2F");
        let address = match Vec::from_iter(path.trim_end_matches('/').splitn(4, '/'))[..] {
            [owner, name] => format!("hf:{owner}/{name}"),
            [owner, name, "tree" | "blob" | "resolve", rest] => format!("hf:{owner}/{name}@{rest}"),
            _ => return None,
        };
        Self::parse(&address).ok()?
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
    fn a_url_from_the_browser_is_an_address() {
        for (url, address) in [
            ("https://huggingface.co/a/b/", Some("hf:a/b@main")),
            ("hf.co/a/b?library=peft#use", Some("hf:a/b@main")),
            ("https://huggingface.co/a/b/tree/refs/pr/2", Some("hf:a/b@refs%2Fpr%2F2")),
            ("https://huggingface.co/a/b/blob/v1/x/m.gguf", Some("hf:a/b@v1/x/m.gguf")),
            ("https://huggingface.co/datasets/a/b", None),
            ("https://example.com/a/b", None),
        ] {
            assert_eq!(Address::from_url(url).map(|it| it.to_string()).as_deref(), address);
        }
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
