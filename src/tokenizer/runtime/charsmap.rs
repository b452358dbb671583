//! SentencePiece's precompiled character map: a double-array trie, then the replacements' texts.

use crate::error::{Fault, Result, fault};

#[derive(Default)]
pub struct Charsmap<'a> {
    units: &'a [[u8; 4]],
    /// Each ends with a NUL.
    replacements: &'a [u8],
}

fn damaged() -> Fault {
    fault!("the tokenizer's `precompiled_charsmap` is damaged")
}

impl<'a> Charsmap<'a> {
    /// An empty map replaces nothing.
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        if bytes.is_empty() {
            return Ok(Self::default());
        }
        let (length, rest) = bytes.split_first_chunk().ok_or_else(damaged)?;
        match rest.split_at_checked(u32::from_le_bytes(*length) as usize) {
            Some((trie, replacements @ [_, ..])) => {
                Ok(Self { units: trie.as_chunks().0, replacements })
            }
            _ => Err(damaged()),
        }
    }

    pub fn apply(&self, text: &str) -> Result<String> {
        if self.units.is_empty() {
            return Ok(text.into());
        }
        let (mut mapped, mut rest) = (String::new(), text);
        while let Some(letter) = rest.chars().next() {
            let length = match self.longest(rest.as_bytes()).ok_or_else(damaged)? {
                Some((length, start)) => {
                    mapped += self.replacement(start).ok_or_else(damaged)?;
                    length
                }
                None => {
                    mapped.push(letter);
                    letter.len_utf8()
                }
            };
            rest = rest.get(length..).ok_or_else(damaged)?;
        }
        Ok(mapped)
    }

    /// The length of the longest key that starts a text, and where its replacement starts.
    /// The outer `None` is a unit that points out of the trie.
    fn longest(&self, text: &[u8]) -> Option<Option<(usize, usize)>> {
        const IS_VALUE: u32 = 1 << 31;
        const HAS_VALUE: u32 = 1 << 8;
        let unit = |at: u32| self.units.get(at as usize).copied().map(u32::from_le_bytes);
        let offset = |unit: u32| unit >> 10 << if unit & 1 << 9 == 0 { 0 } else { 8 };
        let (mut children, mut found) = (offset(unit(0)?), None);
        for (length, &byte) in (1..).zip(text).take_while(|&(_, &byte)| byte != 0) {
            let at = children ^ u32::from(byte);
            let child = unit(at)?;
            if child & (IS_VALUE | 0xff) != u32::from(byte) {
                break;
            }
            children = at ^ offset(child);
            if child & HAS_VALUE != 0 {
                found = Some((length, (unit(children)? & !IS_VALUE) as usize));
            }
        }
        Some(found)
    }

    fn replacement(&self, start: usize) -> Option<&'a str> {
        std::ffi::CStr::from_bytes_until_nul(self.replacements.get(start..)?).ok()?.to_str().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::Charsmap;

    /// Maps `a` to `xy`.
    fn map() -> Vec<u8> {
        let mut units = [0u32; 256];
        (units[0x61], units[0x60]) = (1 << 10 | 1 << 8 | 0x61, 1 << 31 | 2);
        let trie = units.into_iter().flat_map(u32::to_le_bytes);
        1024u32.to_le_bytes().into_iter().chain(trie).chain(*b"z\0xy\0").collect()
    }

    #[test]
    fn keys_are_replaced_and_the_rest_is_kept() {
        assert_eq!(Charsmap::new(&map()).unwrap().apply("aéa\0").unwrap(), "xyéxy\0");
    }

    #[test]
    fn a_map_cut_anywhere_is_an_error() {
        let map = map();
        let apply = |length| Charsmap::new(&map[..length])?.apply("a");
        assert!((1..map.len()).all(|length| apply(length).is_err()));
    }
}
