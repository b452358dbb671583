//! What earlier runs learnt, so that nothing unchanged is hashed or made again. It is only a cache:
//! losing it costs time.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use serde::{Deserialize, Serialize};

use super::Made;
use super::folder::Folder;
use super::lock::LockedOutput;
use crate::format::{InputFile, Stamp, checksum};
use crate::plan::{Plan, Product};

const FILE: &str = "hashes";

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Memory {
    /// The SHA-256 of each input.
    inputs: BTreeMap<Stamp, String>,
    outputs: BTreeMap<String, Published>,
}

#[derive(Serialize, Deserialize)]
struct Published {
    fingerprint: String,
    stamp: Stamp,
    entry: LockedOutput,
}

/// Changes with anything that the product's bytes depend on.
pub(super) fn fingerprint(product: &Product) -> String {
    let Product { label, names, output, .. } = product;
    product.provenance.fingerprint(&serde_json::json!([label, names, output.path]))
}

impl Memory {
    pub fn read(folder: &Folder) -> Self {
        let bytes = fs::read(folder.own.join(FILE)).unwrap_or_default();
        checksum::from_line(&bytes).unwrap_or_default()
    }

    pub fn sha256(&self, file: &InputFile) -> Option<[u8; 32]> {
        hex::FromHex::from_hex(self.inputs.get(&file.stamp)?).ok()
    }

    /// The products that are published and unchanged, and the indices of the others. A stage's
    /// outputs may share jobs, so they are all made or all kept.
    pub fn sort_out(&self, plan: &Plan) -> (Vec<Made>, Vec<usize>) {
        let entries: Vec<_> = plan.products.iter().map(|each| self.entry(plan, each)).collect();
        let products = || plan.products.iter().zip(&entries);
        let stale_stages: BTreeSet<_> =
            products().filter(|(_, entry)| entry.is_none()).map(|(each, _)| &each.label).collect();
        let (mut unchanged, mut stale) = (Vec::new(), Vec::new());
        for (index, (product, entry)) in products().enumerate() {
            match entry.filter(|_| !stale_stages.contains(&product.label)).cloned() {
                Some(entry) => unchanged.push(Made { product: index, entry, unchanged: true }),
                None => stale.push(index),
            }
        }
        (unchanged, stale)
    }

    fn entry(&self, plan: &Plan, product: &Product) -> Option<&LockedOutput> {
        let path = product.output.path.as_ref()?;
        let published = self.outputs.get(path)?;
        let untouched = Stamp::of(&plan.out.join(path))? == published.stamp;
        (untouched && published.fingerprint == fingerprint(product)).then_some(&published.entry)
    }

    pub fn update(mut self, folder: &Folder, plan: &Plan, files: &[Made]) {
        if plan.left_out.is_empty() {
            self = Self::default();
        }
        for file in plan.sources.iter().map(|source| &source.file) {
            self.inputs.extend(file.sha256.get().map(|sum| (file.stamp.clone(), hex::encode(sum))));
        }
        for Made { product, entry, .. } in files {
            let Some(stamp) = Stamp::of(&plan.out.join(&entry.path)) else { continue };
            let fingerprint = fingerprint(&plan.products[*product]);
            let published = Published { fingerprint, stamp, entry: entry.clone() };
            self.outputs.insert(entry.path.clone(), published);
        }
        // The release is out, so failing to remember it is no failure of the run.
        let _ = fs::write(folder.own.join(FILE), checksum::to_line(&self));
    }
}
