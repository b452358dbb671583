//! `hf:` sources: a repository at one commit, whose files are fetched when they are first opened.

mod cache;
mod client;

use std::path::PathBuf;

use cache::{Cache, Tree, is_hash};
use client::{Client, Failure};

use super::folder::Store;
use super::{Address, Folder, Opened, open_file, open_folder};
use crate::error::{Fault, Result, fault};

pub(super) fn open(address: &Address) -> Result<Opened> {
    let (cache, client) = (Cache::of(&address.repository)?, Client::new(&address.repository));
    let mut warnings = Vec::new();
    let commit = commit(address, &cache, &client, &mut warnings)?;
    let tree = match tree(&commit, &cache, &client) {
        Ok(tree) => Some(tree),
        Err(Failure::Unreachable(cause)) if cache.snapshot(&commit).is_dir() => {
            let warning = fault!("{cause}, so the cached files of {address} are taken for all");
            warnings
                .push(warning.hint("run once with a connection to be sure that none is missing"));
            None
        }
        Err(failure) => return Err(failure.into()),
    };
    let snapshot = Snapshot { cache, client, commit: commit.clone(), tree, prefix: String::new() };
    let mut opened = if address.path.is_empty() {
        open_folder(Folder::new(snapshot), &address.to_string())?
    } else if snapshot.has(&address.path) {
        let (parent, name) = address.path.split_at(address.path.rfind('/').map_or(0, |at| at + 1));
        open_file(Folder::new(Snapshot { prefix: parent.into(), ..snapshot }), name)?
    } else if snapshot.list(&address.path).is_empty() {
        let files = snapshot.tree.iter().flat_map(|tree| tree.files.keys().map(String::as_str));
        let fault =
            fault!("{} has no {} at {}", address.repository, address.path, address.revision);
        return Err(fault.suggest(&address.path, files));
    } else {
        let folder = Folder::new(Snapshot { prefix: format!("{}/", address.path), ..snapshot });
        open_folder(folder, &address.to_string())?
    };
    opened.commit = Some(commit);
    opened.warnings.extend(warnings);
    Ok(opened)
}

fn commit(
    address: &Address,
    cache: &Cache,
    client: &Client,
    warnings: &mut Vec<Fault>,
) -> Result<String> {
    if is_hash(&address.revision) {
        return Ok(address.revision.to_lowercase());
    }
    match (client.commit(&address.revision), cache.commit(&address.revision)) {
        (Ok(commit), known) => {
            if known.as_ref() != Some(&commit) {
                cache.remember_commit(&address.revision, &commit)?;
            }
            Ok(commit)
        }
        (Err(Failure::Unreachable(cause)), Some(commit)) => {
            warnings
                .push(fault!("{cause}, so {address} is taken to be the cached commit {commit}"));
            Ok(commit)
        }
        (Err(failure), _) => Err(failure.into()),
    }
}

fn tree(commit: &str, cache: &Cache, client: &Client) -> Result<Tree, Failure> {
    if let Some(tree) = cache.tree(commit) {
        return Ok(tree);
    }
    let tree = client.tree(commit)?;
    // A gated repository hides its hashes from strangers, and a read-only cache may still hold all.
    if tree.files.values().all(|entry| is_hash(entry.blob())) {
        cache.remember_tree(commit, &tree).ok();
    }
    Ok(tree)
}

struct Snapshot {
    cache: Cache,
    client: Client,
    commit: String,
    /// Absent when neither the Hub nor the cache can say what the commit holds.
    tree: Option<Tree>,
    /// The folder within the repository, with a `/` after it, or nothing.
    prefix: String,
}

impl Snapshot {
    fn cached(&self, name: &str) -> PathBuf {
        self.cache.snapshot(&self.commit).join(&self.prefix).join(name)
    }
}

impl Store for Snapshot {
    fn has(&self, name: &str) -> bool {
        match &self.tree {
            Some(tree) => tree.files.contains_key(&format!("{}{name}", self.prefix)),
            None => self.cached(name).is_file(),
        }
    }

    fn list(&self, subfolder: &str) -> Vec<String> {
        let Some(tree) = &self.tree else {
            return Folder::local(&self.cached("")).list(subfolder, "");
        };
        let folder = format!("{}{subfolder}", self.prefix);
        let split = tree.files.keys().map(|path| path.rsplit_once('/').unwrap_or(("", path)));
        let inside = split.filter(|(parent, _)| *parent == folder.trim_end_matches('/'));
        inside.map(|(_, name)| name.to_owned()).collect()
    }

    fn fetch(&self, name: &str) -> Result<PathBuf> {
        let (cached, path) = (self.cached(name), format!("{}{name}", self.prefix));
        let entry = self.tree.as_ref().and_then(|tree| tree.files.get(&path));
        if let Some(entry) = entry.filter(|_| !cached.exists()) {
            self.cache.add(&self.commit, &path, entry, |file| {
                Ok(self.client.download(&self.commit, &path, entry.size, file)?)
            })?;
        }
        Ok(cached)
    }
}
