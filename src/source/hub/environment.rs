//! The environment variables of huggingface_hub, under their present and their older names.

use std::path::PathBuf;
use std::time::Duration;

use fancy_regex::Regex;

/// The first of these variables that is set and not empty.
fn text(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}

fn flag(names: &[&str]) -> bool {
    text(names).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// huggingface_hub expands a leading `~`, and those of `$NAME` and `${NAME}` that are set.
fn path(names: &[&str]) -> Option<PathBuf> {
    let stated = text(names)?;
    let (mut expanded, mut copied) = (String::new(), 0);
    let variable = Regex::new(r"\$(\w+|\{[^}]*\})").expect("the pattern is valid");
    for found in variable.find_iter(&stated).flatten() {
        if let Ok(value) = std::env::var(found.as_str().trim_matches(['$', '{', '}'])) {
            expanded.extend([&stated[copied..found.start()], &value]);
            copied = found.end();
        }
    }
    let path = PathBuf::from(expanded + &stated[copied..]);
    match path.strip_prefix("~") {
        Ok(rest) => Some(std::env::home_dir()?.join(rest)),
        Err(_) => Some(path),
    }
}

fn seconds(name: &str, default: u32) -> Duration {
    let stated = text(&[name]).and_then(|value| value.trim().parse().ok());
    Duration::from_secs(stated.filter(|&seconds| seconds > 0).unwrap_or(default).into())
}

fn home() -> Option<PathBuf> {
    let caches =
        || path(&["XDG_CACHE_HOME"]).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path(&["HF_HOME"]).or_else(|| Some(caches()?.join("huggingface")))
}

pub(super) fn cache() -> Option<PathBuf> {
    path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).or_else(|| Some(home()?.join("hub")))
}

pub(super) fn endpoint() -> String {
    let endpoint = text(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co".into());
    endpoint.trim_end_matches('/').into()
}

/// Whether to send no token. `HF_HUB_DISABLE_IMPLICIT_TOKEN` covers `HF_TOKEN` too, as in
/// huggingface_hub.
pub(super) fn withholds_token() -> bool {
    flag(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"])
}

pub(super) fn token() -> Option<String> {
    let clean = |token: String| {
        let token = token.replace(['\r', '\n'], "").trim().to_owned();
        (!token.is_empty()).then_some(token)
    };
    let stored = || {
        let file = path(&["HF_TOKEN_PATH"]).or_else(|| Some(home()?.join("token")))?;
        clean(std::fs::read_to_string(file).ok()?)
    };
    if withholds_token() {
        return None;
    }
    text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).and_then(clean).or_else(stored)
}

pub(super) fn user_agent() -> String {
    let origin = text(&["HF_HUB_USER_AGENT_ORIGIN"]).map(|origin| format!("; origin/{origin}"));
    format!("pipe/{}{}", env!("CARGO_PKG_VERSION"), origin.unwrap_or_default())
}

pub(super) fn is_offline() -> bool {
    flag(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

pub(super) fn hides_progress() -> bool {
    flag(&["HF_HUB_DISABLE_PROGRESS_BARS"])
}

pub(super) fn forbids_symlinks() -> bool {
    flag(&["HF_HUB_DISABLE_SYMLINKS"])
}

/// How long to wait for the commit of a branch, before the cached one is used.
pub(super) fn lookup_timeout() -> Duration {
    seconds("HF_HUB_ETAG_TIMEOUT", 10)
}

/// How long to wait for more data in any other request.
pub(super) fn download_timeout() -> Duration {
    seconds("HF_HUB_DOWNLOAD_TIMEOUT", 30)
}
