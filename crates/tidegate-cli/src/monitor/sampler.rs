//! Picks the requests that are looked at closely: all of a trickle, and a few hundred a second of a flood.

/// How many a thread aims to pick each second.
const AIM: u64 = 200;

#[derive(Clone, Copy)]
pub(super) struct Sampler {
    second: u64,
    seen: u64,
    picked: u64,
    /// One in this many is picked.
    odds: u64,
    /// Drawn at random, so that traffic with a rhythm is not picked in step.
    to_skip: u64,
}

impl Sampler {
    pub(super) const NEW: Self = Self { second: 0, seen: 0, picked: 0, odds: 1, to_skip: 0 };

    /// How many requests this one stands for. 0 if it is not picked.
    #[inline]
    pub(super) fn weigh(&mut self, second: u64) -> u64 {
        if second != self.second {
            let odds = if second == self.second + 1 { (self.seen / AIM).max(1) } else { 1 };
            *self = Self { second, seen: 0, picked: 0, odds, to_skip: fastrand::u64(..odds) };
        }
        self.seen += 1;
        if self.to_skip > 0 {
            self.to_skip -= 1;
            return 0;
        }
        let weight = self.odds;
        self.picked += 1;
        // A flood has begun within this second.
        if self.picked > 2 * AIM {
            (self.odds, self.picked) = (2 * self.odds, 2 * AIM - AIM / 4);
        }
        self.to_skip = fastrand::u64(..2 * self.odds - 1);
        weight
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trickle_is_seen_whole_and_a_flood_by_a_few_that_stand_for_it() {
        fastrand::seed(1);
        let mut sampler = Sampler::NEW;
        for (second, requests, most_picked) in
            [(1, 300, 300), (2, 1_000_000, 1_100), (3, 1_000_000, 260), (9, 5, 5)]
        {
            let weights: Vec<u64> =
                (0..requests).map(|_| sampler.weigh(second)).filter(|weight| *weight > 0).collect();
            let error = weights.iter().sum::<u64>().abs_diff(requests);
            assert!(
                weights.len() <= most_picked && error <= requests / 6,
                "{second}: {} off by {error}",
                weights.len()
            );
            assert!(requests > 400 || error == 0);
        }
    }
}
