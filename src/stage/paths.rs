//! A key that names one file or several.

/// A path, or a list of paths.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(untagged)]
pub(super) enum Paths {
    One(String),
    Several(Vec<String>),
}

impl Paths {
    /// Each path with its JSON pointer, such as `/text` or `/text/1`.
    pub fn by_key(&self, key: &str) -> Vec<(String, &str)> {
        match self {
            Self::One(path) => vec![(key.to_owned(), path)],
            Self::Several(paths) => {
                (0..).zip(paths).map(|(index, path)| (format!("{key}/{index}"), &**path)).collect()
            }
        }
    }
}
