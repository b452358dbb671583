//! Cutting a model into files of a given size.

use std::ops::Range;

/// Fills files in order with items of these sizes. The first file starts at `first_header` bytes,
/// and may take no item; each other starts at `other_header`, and takes one at least.
pub(super) fn cut(
    sizes: &[usize],
    first_header: usize,
    other_header: usize,
    limit: usize,
) -> Vec<Range<usize>> {
    let mut parts = Vec::new();
    let (mut start, mut used) = (0, first_header);
    for (index, size) in sizes.iter().enumerate() {
        if used + size > limit {
            parts.push(start..index);
            (start, used) = (index, other_header);
        }
        used += size;
    }
    parts.push(start..sizes.len());
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_over_the_limit_has_a_file_to_itself() {
        assert_eq!(cut(&[4, 4, 20, 4, 5], 7, 1, 10), [0..0, 0..2, 2..3, 3..5]);
    }
}
