//! `hf:` sources: resolves an address to a commit, by asking the Hub or else the cache.

mod blob;
mod cache;
mod client;
mod environment;
mod http;
mod shelf;
mod snapshot;
mod weights;

use cache::{Cache, Tree, is_hash};
use client::Client;
use http::Failure;
pub(super) use shelf::Shelf;
use snapshot::Snapshot;

use super::store::Store;
use super::{Address, Downloads, Folder, Located};
use crate::error::{Fault, Result, fault};

pub(super) fn locate(address: &Address, downloads: &Downloads) -> Result<Located> {
    let Address { repository, revision, path } = address;
    let mut lookup = Lookup {
        address,
        cache: Cache::of(repository)?,
        client: Client::new(repository, downloads.quiet),
        warnings: Vec::new(),
    };
    let (commit, is_fresh) = lookup.commit()?;
    let tree = lookup.tree(&commit, is_fresh)?;
    let Lookup { cache, client, warnings, .. } = lookup;
    let resolved = is_fresh.then(|| revision.clone());
    let (client, downloads, prefix) = (client.into(), downloads.clone(), String::new());
    let root = Snapshot { cache, client, downloads, commit, revision: resolved, tree, prefix };
    let (prefix, file) = if path.is_empty() {
        (String::new(), None)
    } else if root.has(path) {
        let (parent, name) = path.split_at(path.rfind('/').map_or(0, |at| at + 1));
        (parent.into(), Some(name.into()))
    } else if root.list(path).is_empty() {
        let files = root.tree.iter().flat_map(|tree| tree.files.keys().map(String::as_str));
        return Err(fault!("{repository} has no {path} at {revision}").suggest(path, files));
    } else {
        (format!("{path}/"), None)
    };
    let mut folder = Folder::new(Snapshot { prefix, ..root }, address.to_string());
    folder.warnings = warnings;
    Ok((folder, file))
}

struct Lookup<'a> {
    address: &'a Address,
    cache: Cache,
    client: Client,
    warnings: Vec<Fault>,
}

impl Lookup<'_> {
    /// The commit, and whether the Hub named it just now.
    fn commit(&mut self) -> Result<(String, bool)> {
        let (address, revision) = (self.address, &self.address.revision);
        if is_hash(revision) {
            return Ok((revision.to_lowercase(), false));
        }
        let cached = self.cache.read_ref(revision);
        match (self.client.commit(revision, cached.is_some()), cached) {
            (Ok(commit), _) => Ok((commit, true)),
            (Err(Failure::Unavailable(cause)), Some(commit)) => {
                let pinned = Address { revision: commit.clone(), ..address.clone() };
                self.warn(
                    fault!("{cause}, so {address} is taken to be the cached commit {commit}").hint(
                        format!("the Hub may have a newer one. To pin this one, say {pinned}"),
                    ),
                );
                Ok((commit, false))
            }
            (Err(failure), _) => Err(failure.into()),
        }
    }

    /// The commit's files. Without their list, those in the cache are used, as transformers does.
    fn tree(&mut self, commit: &str, is_hub_up: bool) -> Result<Option<Tree>> {
        if let Some(tree) = self.cache.read_tree(commit) {
            return Ok(Some(tree));
        }
        let has_snapshot = self.cache.snapshot(commit).is_dir();
        match self.client.tree(commit, has_snapshot && !is_hub_up) {
            Ok(tree) => {
                self.cache.write_tree(commit, &tree);
                Ok(Some(tree))
            }
            Err(Failure::Unavailable(cause)) if has_snapshot => {
                let address = self.address;
                self.warn(
                    fault!("{cause}, so the cached files of {address} are assumed to be complete")
                        .hint("run once with a connection to be sure that none is missing"),
                );
                Ok(None)
            }
            Err(failure) => Err(failure.into()),
        }
    }

    /// A release must not come from old files unnoticed, so `--quiet` hides these warnings only if
    /// the user has asked for the cache.
    fn warn(&mut self, warning: Fault) {
        self.warnings.push(Fault { is_always_shown: !environment::is_offline(), ..warning });
    }
}
