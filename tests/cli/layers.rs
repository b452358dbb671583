//! The rules of docs/architecture.md, checked on the source.

use std::fs;
use std::path::{Path, PathBuf};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn files(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| files(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

/// Each file's path under `src/`, its top folder, and its code without comments and tests.
fn sources() -> impl Iterator<Item = (String, String, String)> {
    files(root().join("src")).into_iter().filter_map(|path| {
        let name = path.strip_prefix(root().join("src")).unwrap();
        let top = Path::new(name.iter().next()?).file_stem()?.to_str()?.to_owned();
        let name = name.to_str().filter(|it| it.ends_with(".rs") && !it.contains("tests"))?;
        let text = fs::read_to_string(&path).unwrap();
        let code = text.lines().take_while(|line| *line != "mod tests {");
        let code: Vec<_> = code.filter(|line| !line.trim_start().starts_with("//")).collect();
        (top != "lib").then(|| (name.to_owned(), top, code.join("\n")))
    })
}

#[test]
fn a_folder_imports_only_from_its_own_layer_and_those_below() {
    let page = fs::read_to_string(root().join("docs/architecture.md")).unwrap();
    let rows = page.lines().skip_while(|line| !line.starts_with("| Folder |"));
    let layers: Vec<_> = rows.map_while(|row| row.split('|').nth(1)).collect();
    let depth = |top: &str| {
        let has =
            |layer: &&str| ["/", ".rs"].iter().any(|it| layer.contains(&format!("`{top}{it}")));
        layers.iter().position(has).unwrap_or_else(|| panic!("`{top}` is in no layer"))
    };
    // The binary is a crate of its own, which sees only `api/`.
    for (name, top, code) in sources().filter(|it| it.1 != "bin") {
        for path in code.split("crate::").skip(1) {
            let used = path.split(|it: char| !it.is_alphanumeric()).next().unwrap();
            assert!(used == "VERSION" || depth(used) >= depth(&top), "{name} uses {used}");
        }
    }
}

#[test]
fn only_architectures_and_modules_spell_the_names_of_tensors() {
    let parts = ["blk.", "token_embd", "output.weight", "attn_", "ffn_", "lm_head", "_proj."];
    let spells = |code: &str| parts.iter().any(|part| code.contains(part));
    let mut tops: Vec<_> = sources().filter(|it| spells(&it.2)).map(|it| it.1).collect();
    tops.sort();
    tops.dedup();
    assert_eq!(tops, ["arch", "nn"]);
}
