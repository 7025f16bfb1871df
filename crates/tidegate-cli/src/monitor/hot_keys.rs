//! The keys that come most often, in a fixed number of places: the Space-Saving algorithm.

use tidegate::operate::CounterKey;

/// A key with more than this share of the count, one in so many, is sure to be among them.
const PLACES: usize = 64;

#[derive(Default)]
pub(crate) struct HotKeys(Vec<Place>);

struct Place {
    key: CounterKey,
    count: u64,
    /// The part of the count that came with the place, and so may not be this key's.
    inherited: u64,
}

impl HotKeys {
    pub(super) fn add(&mut self, key: &CounterKey, weight: u64) {
        if weight == 0 || !key.is_small() {
            return;
        }
        if let Some(place) = self.0.iter_mut().find(|place| place.key == *key) {
            // Its tier may have changed.
            (place.key, place.count) = (key.clone(), place.count + weight);
        } else if self.0.len() < PLACES {
            self.0.push(Place { key: key.clone(), count: weight, inherited: 0 });
        } else if let Some(least) = self.0.iter_mut().min_by_key(|place| place.count) {
            *least =
                Place { key: key.clone(), count: least.count + weight, inherited: least.count };
        }
    }

    pub(super) fn halve(&mut self) {
        self.0.retain_mut(|place| {
            (place.count, place.inherited) = (place.count / 2, place.inherited / 2);
            place.count > 0
        });
    }

    /// Each with what it is sure to have had, the most first.
    pub(crate) fn top(&self) -> Vec<(CounterKey, u64)> {
        let mut top: Vec<_> =
            self.0.iter().map(|place| (place.key.clone(), place.count - place.inherited)).collect();
        top.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        top
    }
}
