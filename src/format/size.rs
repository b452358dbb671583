//! Sizes, as a recipe writes them.

use crate::error::{Result, fault};

const UNITS: [(&str, f64); 9] = [
    ("B", 1.0),
    ("KB", 1e3),
    ("MB", 1e6),
    ("GB", 1e9),
    ("TB", 1e12),
    ("KiB", (1u64 << 10) as f64),
    ("MiB", (1u64 << 20) as f64),
    ("GiB", (1u64 << 30) as f64),
    ("TiB", (1u64 << 40) as f64),
];

/// The bytes of a size such as `1.5GB`.
pub(crate) fn parse_size(text: &str) -> Result<usize> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit.trim()));
    match (number.trim().parse::<f64>(), unit) {
        (Ok(number), Some((_, unit))) if number * unit >= 1.0 => {
            Ok((number * unit).round() as usize)
        }
        _ => Err(fault!("`{text}` is not a size")
            .hint("write a positive number and one of B, KB, MB, GB, MiB and GiB, as in \"4GB\"")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_decimal_or_binary() {
        assert_eq!(parse_size("4GB"), Ok(4_000_000_000));
        assert_eq!(parse_size("1.5 mib"), Ok(3 << 19));
        for wrong in ["", "4", "GB", "0B", "-1GB", "4G", "inf GB", "4é"] {
            assert!(parse_size(wrong).is_err(), "{wrong}");
        }
    }
}
