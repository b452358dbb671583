//! The multiple-choice knapsack: one item from each list, for the least cost within some bytes.

use std::ops::RangeInclusive;

/// The number of buckets that the byte budget is divided into. With very many lists there are
/// fewer, to bound memory.
const BUCKETS: RangeInclusive<usize> = 256..=4096;
const STEPS: usize = 1 << 22;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Item {
    pub bytes: u64,
    pub cost: f64,
}

impl Item {
    fn at(self, price: f64) -> f64 {
        self.cost + price * self.bytes as f64
    }
}

/// Returns an index into each list. A list is sorted by bytes, and its first item has 0. The total
/// never exceeds `wanted`, and lies within it if the search finds such a solution.
pub(super) fn pick(lists: &[Vec<Item>], wanted: RangeInclusive<u64>) -> Vec<usize> {
    let room = *wanted.end();
    if lists.iter().filter_map(|list| list.last()).map(|it| it.bytes).sum::<u64>() <= room {
        return lists.iter().map(|list| list.len() - 1).collect();
    }
    let buckets = (STEPS / lists.len()).clamp(*BUCKETS.start(), *BUCKETS.end());
    let (unit, price) = (room / buckets as u64 + 1, price_of_a_byte(lists, room));

    // A bucket keeps its best total so far, with exact bytes, and the step that led there.
    let mut totals = vec![Some(Item::default())];
    let mut steps = Vec::new();
    for list in lists {
        let (mut next, mut from) = (vec![None::<Item>; buckets], vec![(0, 0); buckets]);
        for (bucket, total) in totals.iter().enumerate() {
            let Some(total) = total else { continue };
            let fitting = list.iter().take_while(|item| total.bytes + item.bytes <= room);
            for (index, item) in fitting.enumerate() {
                let sum = Item { bytes: total.bytes + item.bytes, cost: total.cost + item.cost };
                let to = (sum.bytes / unit) as usize;
                if next[to].is_none_or(|held| sum.at(price) < held.at(price)) {
                    (next[to], from[to]) = (Some(sum), (bucket as u16, index as u8));
                }
            }
        }
        totals = next;
        steps.push(from);
    }

    let reached = totals.iter().enumerate().filter_map(|(bucket, total)| Some((bucket, (*total)?)));
    let is_short = |total: &Item| total.bytes < *wanted.start();
    let best = reached
        .min_by(|(_, a), (_, b)| is_short(a).cmp(&is_short(b)).then(a.cost.total_cmp(&b.cost)));
    let mut bucket = best.expect("the first items take no bytes").0;
    let mut picks = vec![0; lists.len()];
    for (pick, from) in picks.iter_mut().zip(&steps).rev() {
        (bucket, *pick) = (from[bucket].0.into(), from[bucket].1.into());
    }
    picks
}

/// The Lagrange multiplier λ at which the items that minimize cost + λ·bytes just fit in `room`. It
/// is used to compare totals within a bucket.
fn price_of_a_byte(lists: &[Vec<Item>], room: u64) -> f64 {
    let (mut low, mut high) = (1e-40_f64, 1e20);
    for _ in 0..24 {
        let price = (low * high).sqrt();
        let best = lists
            .iter()
            .filter_map(|list| list.iter().min_by(|a, b| a.at(price).total_cmp(&b.at(price))));
        let fits = best.map(|item| item.bytes).sum::<u64>() <= room;
        (low, high) = if fits { (low, price) } else { (price, high) };
    }
    high
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::random::Random;

    fn total(lists: &[Vec<Item>], picks: impl Iterator<Item = usize>) -> Item {
        lists.iter().zip(picks).fold(Item::default(), |sum, (list, pick)| Item {
            bytes: sum.bytes + list[pick].bytes,
            cost: sum.cost + list[pick].cost,
        })
    }

    #[test]
    fn it_finds_what_trying_every_mix_finds() {
        let mut random = Random::new(7);
        for _ in 0..50 {
            let mut list = || {
                let (size, worth) = (1.0 + 1e6 * random.uniform(), random.uniform());
                let item = |step: u8| Item {
                    bytes: u64::from(step) * size as u64,
                    cost: f64::from(worth * (1.0 + random.uniform())) / f64::from(1 << (2 * step)),
                };
                (0..4).map(item).collect::<Vec<_>>()
            };
            let lists: Vec<_> = (0..6).map(|_| list()).collect();
            let room = (total(&lists, [3; 6].into_iter()).bytes as f32 * random.uniform()) as u64;
            let mixes = (0..1 << 12).map(|mix| total(&lists, (0..6).map(|at| mix >> (2 * at) & 3)));
            let fitting: Vec<_> = mixes.filter(|mix| mix.bytes <= room).collect();
            for least in [0, room - room / 100] {
                let found = total(&lists, pick(&lists, least..=room).into_iter());
                assert!(found.bytes <= room);
                let costs = fitting.iter().filter(|mix| mix.bytes >= least).map(|mix| mix.cost);
                if let Some(best) = costs.reduce(f64::min) {
                    assert!(found.bytes >= least && found.cost <= 1.01 * best, "{found:?}, {best}");
                }
            }
        }
    }
}
