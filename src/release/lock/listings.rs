//! Lists a lock's outputs for other tools: sums for `sha256sum -c`, and a table for a model card.

use super::Lock;
use crate::report::{markdown, size};

impl Lock {
    pub(in crate::release) fn sums(&self) -> String {
        let line = |output: &super::LockedOutput| {
            // `sha256sum` marks a line whose name has escapes.
            let name = output.path.replace('\\', "\\\\").replace('\n', "\\n").replace('\r', "\\r");
            let mark = if name == output.path { "" } else { "\\" };
            format!("{mark}{}  {name}\n", output.sha256)
        };
        self.outputs.iter().map(line).collect()
    }

    pub(in crate::release) fn table(&self) -> String {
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
