//! What a model file is made of, as summaries and tables show it.

use std::collections::BTreeMap;

/// In decimal units, as model hubs give sizes.
pub(crate) fn size(bytes: u64) -> String {
    indicatif::DecimalBytes(bytes).to_string()
}

#[derive(Debug, serde::Serialize)]
pub(crate) struct Mix {
    /// All tensor bits over all parameters. Absent without tensors.
    pub bits_per_weight: Option<f64>,
    /// The largest share first.
    pub types: Vec<Share>,
}

#[derive(Debug, serde::Serialize)]
pub(crate) struct Share {
    #[serde(rename = "type")]
    pub kind: String,
    pub tensors: usize,
    pub bytes: u64,
    /// The share of all tensor bytes, from 0 to 1.
    pub share: f64,
}

impl Mix {
    /// Takes each tensor's type, elements and bytes.
    pub fn of(tensors: impl Iterator<Item = (String, u64, u64)>) -> Self {
        let (mut all_elements, mut all_bytes) = (0.0, 0.0);
        let mut by_type = BTreeMap::<String, (usize, u64)>::new();
        for (kind, elements, bytes) in tensors {
            all_elements += elements as f64;
            all_bytes += bytes as f64;
            let total = by_type.entry(kind).or_default();
            *total = (total.0 + 1, total.1.saturating_add(bytes));
        }
        let share = |(kind, (tensors, bytes))| Share {
            kind,
            tensors,
            bytes,
            share: bytes as f64 / f64::max(all_bytes, 1.0),
        };
        let mut types: Vec<_> = by_type.into_iter().map(share).collect();
        types.sort_by_key(|share| std::cmp::Reverse(share.bytes));
        let bits_per_weight = (all_elements > 0.0).then(|| 8.0 * all_bytes / all_elements);
        Self { bits_per_weight, types }
    }

    /// As in `Q4_K 71.2%, Q6_K 28.7%, F32 <0.1%`.
    pub fn shares(&self) -> String {
        let show = |it: &Share| match 100.0 * it.share {
            ..0.05 => format!("{} <0.1%", it.kind),
            percent => format!("{} {percent:.1}%", it.kind),
        };
        self.types.iter().map(show).collect::<Vec<_>>().join(", ")
    }
}
