//! The merge loop that byte-level BPE and SentencePiece share.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Starts from characters, and joins the neighbours with the highest priority until none have one.
/// Ties go to the leftmost. `priority` gets two neighbours as one text, and the left one's length.
pub fn merge(text: &str, mut priority: impl FnMut(&str, usize) -> Option<i32>) -> Vec<&str> {
    // By the byte at which a symbol starts: its end, or 0 once it is joined, and the symbol before.
    let (mut ends, mut previous) = (vec![0; text.len() + 1], vec![0; text.len() + 1]);
    for (start, letter) in text.char_indices() {
        ends[start] = start + letter.len_utf8();
        previous[ends[start]] = start;
    }
    let mut pair_at = |start: usize, ends: &[usize]| {
        let end = Some(ends[ends[start]]).filter(|&end| end != 0)?;
        Some((priority(&text[start..end], ends[start] - start)?, Reverse(start), end))
    };
    let mut queue: BinaryHeap<_> =
        text.char_indices().filter_map(|(start, _)| pair_at(start, &ends)).collect();
    while let Some((_, Reverse(start), end)) = queue.pop() {
        let middle = ends[start];
        if middle == 0 || ends[middle] != end {
            continue;
        }
        (ends[start], ends[middle], previous[end]) = (end, 0, start);
        queue.extend(pair_at(start, &ends));
        if start > 0 {
            queue.extend(pair_at(previous[start], &ends));
        }
    }
    let starts = (0..text.len()).filter(|&start| ends[start] != 0);
    starts.map(|start| &text[start..ends[start]]).collect()
}

#[cfg(test)]
mod tests {
    use super::merge;

    #[test]
    fn the_best_pair_joins_first_and_ties_go_left() {
        let priority = |pair: &str, _| ["aa", "ab", "bé", "aaaa"].iter().position(|it| *it == pair);
        let merged = |text| merge(text, |pair, left| priority(pair, left).map(|it| it as i32));
        assert_eq!(merged("abé"), ["a", "bé"]);
        assert_eq!(merged("aaaaaaa"), ["aaaa", "aa", "a"]);
        assert_eq!(merged(""), [""; 0]);
    }
}
