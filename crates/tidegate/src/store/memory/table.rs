//! A hash table that stays dense: linear probing with the slots kept in fingerprint order.
//!
//! Order ends a failed search as early as a successful one, and makes resizing one sequential
//! copy. That is cheap enough to grow by an eighth at a time, to any size, so a large table is
//! always 80 to 90% full.

use super::{Fingerprint, slot::Slot};

#[derive(Default)]
pub(super) struct Table {
    /// A run at the end overflows past `homes` and does not wrap.
    slots: Vec<Slot>,
    /// How many slots a search can start from.
    homes: usize,
    len: usize,
}

/// Below this many keys, short searches are worth more than the memory.
const SMALL: usize = 256;

/// Where a search starts. It keeps the order, whatever the table's size.
#[inline]
pub(super) fn home_of(order: u64, homes: usize) -> usize {
    ((u128::from(order) * homes as u128) >> 64) as usize
}

impl Table {
    fn homes_for(keys: usize) -> usize {
        if keys < SMALL { 3 * keys } else { keys + keys / 4 }
    }

    fn overflow(homes: usize) -> usize {
        (homes / 8).clamp(1, 16)
    }

    /// The size of a table built for this many keys.
    pub(super) fn bytes_for(keys: usize) -> usize {
        let homes = Self::homes_for(keys);
        (homes + Self::overflow(homes)) * size_of::<Slot>()
    }

    /// Builds a table for `keys` keys from `slots`, which come in order.
    pub(super) fn build(keys: usize, slots: impl Iterator<Item = Slot>) -> Self {
        if keys == 0 {
            return Self::default();
        }
        let homes = Self::homes_for(keys);
        let mut table =
            Self { slots: vec![Slot::EMPTY; homes + Self::overflow(homes)], homes, len: 0 };
        let mut next_free = 0;
        for slot in slots {
            let at = table.home(slot.order).max(next_free);
            if at == table.slots.len() {
                table.extend();
            }
            table.slots[at] = slot;
            table.len += 1;
            next_free = at + 1;
        }
        table
    }

    fn extend(&mut self) {
        let more = Self::overflow(self.homes);
        self.slots.reserve_exact(more);
        self.slots.resize(self.slots.len() + more, Slot::EMPTY);
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn bytes(&self) -> usize {
        self.slots.capacity() * size_of::<Slot>()
    }

    pub(super) fn is_full(&self) -> bool {
        let spare = if self.len < SMALL { self.homes / 3 } else { self.homes / 10 };
        self.len + spare >= self.homes
    }

    #[inline]
    fn home(&self, order: u64) -> usize {
        home_of(order, self.homes)
    }

    /// The address of the first slot, and the number of homes.
    pub(super) fn location(&self) -> (usize, usize) {
        (self.slots.as_ptr().addr(), self.homes)
    }

    /// The key's slot, or where it would go.
    #[inline]
    pub(super) fn find(&self, key: Fingerprint) -> Result<usize, usize> {
        let mut at = self.home(key.order);
        while let Some(slot) = self.slots.get(at) {
            if slot.order >= key.order {
                if slot.order > key.order {
                    break;
                }
                if slot.check() == key.check {
                    return Ok(at);
                }
            }
            at += 1;
        }
        Err(at)
    }

    #[inline]
    pub(super) fn slot_mut(&mut self, at: usize) -> &mut Slot {
        &mut self.slots[at]
    }

    #[inline]
    pub(super) fn slot(&self, at: usize) -> &Slot {
        &self.slots[at]
    }

    /// `at` comes from a failed [`find`](Self::find).
    pub(super) fn insert(&mut self, at: usize, slot: Slot) {
        let gap = self.slots[at..].iter().position(Slot::is_empty).map(|run| at + run);
        let gap = gap.unwrap_or_else(|| {
            let end = self.slots.len();
            self.extend();
            end
        });
        self.slots.copy_within(at..gap, at + 1);
        self.slots[at] = slot;
        self.len += 1;
    }

    pub(super) fn remove(&mut self, at: usize) -> Slot {
        let removed = self.slots[at];
        let displaced = |&next: &usize| {
            !self.slots[next].is_empty() && self.home(self.slots[next].order) < next
        };
        let last = (at + 1..self.slots.len()).take_while(displaced).last().unwrap_or(at);
        self.slots.copy_within(at + 1..last + 1, at);
        self.slots[last] = Slot::EMPTY;
        self.len -= 1;
        removed
    }

    /// Every key, in order.
    pub(super) fn iter(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().filter(|slot| !slot.is_empty())
    }

    /// The positions from the first key in `orders` to the last. There may be empty slots among them.
    pub(super) fn span(&self, orders: std::ops::RangeInclusive<u64>) -> std::ops::Range<usize> {
        let first_beyond = |from: usize, is_beyond: &dyn Fn(u64) -> bool| {
            let rest = self.slots.iter().skip(from);
            from + rest.take_while(|slot| !is_beyond(slot.order)).count()
        };
        let (first, last) = orders.into_inner();
        let start = first_beyond(self.home(first), &|order| order >= first);
        start..first_beyond(self.home(last).max(start), &|order| order > last)
    }

    /// Every key with its position, starting at `from` and wrapping round.
    pub(super) fn iter_from(&self, from: usize) -> impl Iterator<Item = (usize, &Slot)> {
        let positions = (from..self.slots.len()).chain(0..from);
        positions.map(|at| (at, &self.slots[at])).filter(|(_, slot)| !slot.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::{
        super::{rules::RuleId, slot::Content},
        *,
    };

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        /// Few distinct orders, many of them at the very end, force long runs and overflow.
        #[test]
        fn it_holds_what_a_set_holds(keys in prop::collection::vec((0..60u64, 0..3u8), 0..400)) {
            let (mut table, mut set) = (Table::default(), BTreeSet::new());
            for (step, check) in keys {
                let order = if step < 40 { step * (u64::MAX / 40) } else { u64::MAX - step };
                let key = Fingerprint { order, shard: 0, check };
                if table.is_full() {
                    table = Table::build(table.len() + 1, table.iter().copied());
                }
                match table.find(key) {
                    Ok(at) => {
                        assert!(set.remove(&(order, check)));
                        assert_eq!(table.remove(at).order, order);
                    }
                    Err(at) => {
                        assert!(set.insert((order, check)));
                        table.insert(at, Slot::new(key, RuleId(0), Content::Word(0)));
                    }
                }
                assert_eq!(table.len(), set.len());
            }
            assert!(table.iter().map(|slot| slot.order).eq(set.iter().map(|key| key.0)));
        }
    }
}
