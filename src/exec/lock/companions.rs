//! The lock's forms for others: sums for `sha256sum -c`, and a table for a model card.

use std::collections::BTreeMap;

use super::Lock;

impl Lock {
    pub(in crate::exec) fn sums(&self) -> String {
        let line = |output: &super::LockedOutput| {
            // `sha256sum` marks a line whose name has escapes.
            let name = output.path.replace('\\', "\\\\").replace('\n', "\\n").replace('\r', "\\r");
            let mark = if name == output.path { "" } else { "\\" };
            format!("{mark}{}  {name}\n", output.sha256)
        };
        self.outputs.iter().map(line).collect()
    }

    pub(in crate::exec) fn table(&self) -> String {
        let mut table = String::from("| File | Size | Bits per weight | Types | SHA-256 |\n");
        table += "|---|---:|---:|---|---|\n";
        for output in &self.outputs {
            let mix = output.mix();
            let bits = mix.bits_per_weight.map(|bits| format!("{bits:.2}")).unwrap_or_default();
            let (name, types) = (markdown(&output.path), markdown(&mix.shares()));
            let (size, sum) = (size(output.bytes), &output.sha256);
            table += &format!("| {name} | {size} | {bits} | {types} | `{sum}` |\n");
        }
        table
    }
}

/// Text that stays text in a table's cell.
fn markdown(text: &str) -> String {
    let characters: Vec<_> = text.chars().collect();
    let in_word = |at: Option<usize>| {
        at.and_then(|at| characters.get(at)).is_some_and(|it| it.is_alphanumeric())
    };
    let escaped = |(at, &character): (usize, &char)| match character {
        '_' if in_word(at.checked_sub(1)) && in_word(Some(at + 1)) => "_".into(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '&' | '|' | '~' | '$' => {
            format!("\\{character}")
        }
        _ if character.is_control() => format!("&#{};", u32::from(character)),
        _ => character.to_string(),
    };
    characters.iter().enumerate().map(escaped).collect()
}

/// In decimal units, as model hubs give sizes.
pub(crate) fn size(bytes: u64) -> String {
    indicatif::DecimalBytes(bytes).to_string()
}

/// What a model file is made of.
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
    /// Of all tensor bytes, from 0 to 1.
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
