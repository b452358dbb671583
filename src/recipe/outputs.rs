//! Checks that every output has a place of its own under `--out`, on any file system.

use super::faults::{Faults, in_stage};
use super::graph::Instance;
use crate::error::{Fault, Result, fault};

struct Written<'a> {
    instance: &'a Instance,
    key: &'static str,
    path: &'a str,
    /// Normalised and in lower case, with a closing `/`: a prefix of all that lies under it.
    place: String,
}

pub(super) fn check(instances: &[Instance], faults: &mut Faults) {
    let mut written: Vec<Written<'_>> = Vec::new();
    for instance in instances {
        for (key, path) in instance.stage.writes() {
            let placed = normalise(path).and_then(|normal| {
                let this = Written { instance, key, path, place: normal.to_lowercase() + "/" };
                let clash = written.iter().find_map(|earlier| clash(earlier, &this));
                written.push(this);
                clash.map_or(Ok(()), Err)
            });
            if let Err(fault) = placed {
                faults.push_first(in_stage(&instance.name, fault.at(key)));
            }
        }
    }
}

/// The path without `.`, `..` or doubled slashes.
fn normalise(path: &str) -> Result<String> {
    const RELATIVE: &str =
        "an output path is relative to `--out`: choose the folder with that flag";
    let has_drive = matches!(path.as_bytes(), [letter, b':', ..] if letter.is_ascii_alphabetic());
    if path.starts_with(['/', '\\']) || path.starts_with("~/") || has_drive {
        return Err(fault!("the output path `{path}` is absolute").hint(RELATIVE));
    }
    if let Some(odd) = path.chars().find(|&c| c == '\\' || c.is_control()) {
        return Err(fault!("the output path has the character {odd:?}")
            .hint("separate folders with `/`, which works on every system"));
    }
    if let Some(odd) = path.chars().find(|&c| cfg!(windows) && "<>:\"|?*".contains(c)) {
        return Err(fault!("Windows allows no {odd:?} in the output path").hint("remove it"));
    }
    let mut parts = Vec::new();
    for part in path.split('/').filter(|part| !matches!(*part, "" | ".")) {
        if part != ".." {
            parts.push(part);
        } else if parts.pop().is_none() {
            return Err(fault!("the output path `{path}` leaves the output folder").hint(RELATIVE));
        }
    }
    if matches!(path.rsplit('/').next(), Some("" | "." | "..")) {
        return Err(fault!("the output path `{path}` names no file").hint("give it a file name"));
    }
    Ok(parts.join("/"))
}

fn clash(earlier: &Written<'_>, this: &Written<'_>) -> Option<Fault> {
    let is_repeat = (&earlier.instance.name, earlier.key) == (&this.instance.name, this.key);
    if is_repeat && earlier.path == this.path && this.instance.stage.shares(this.path) {
        return None;
    }
    let (outer, inner) =
        if earlier.place.len() <= this.place.len() { (earlier, this) } else { (this, earlier) };
    if !inner.place.starts_with(&outer.place) {
        return None;
    }
    let (first, second) = (earlier.instance.label(), this.instance.label());
    if inner.place != outer.place {
        let fault = fault!("`{}` is an output, and also a folder of `{}`", outer.path, inner.path);
        return Some(fault.hint(format!("change the path of `{first}` or of `{second}`")));
    }
    let fault = if first == second {
        fault!("`{first}` writes `{}` twice", this.path)
    } else {
        fault!("`{first}` and `{second}` both write `{}`", this.path)
    };
    let varying = (this.instance.repeat.iter())
        .find(|(name, value)| earlier.instance.repeat.get(*name) != Some(value))
        .filter(|_| is_repeat);
    Some(fault.hint(match varying {
        _ if normalise(earlier.path) != normalise(this.path) => {
            format!("`{}` is the same file on Windows and macOS: rename one", earlier.path)
        }
        Some((name, _)) => {
            format!("put `${{{name}}}` in the path, so that each repeat has its own")
        }
        None => "give each output its own path".into(),
    }))
}
