//! The heaviest of any number of names, in bounded memory.

use foldhash::HashMap;

const MOST: usize = 200_000;

/// When it is full, the lighter half is forgotten.
#[derive(Default)]
pub(super) struct Leaders<V> {
    pub(super) kept: HashMap<String, V>,
    pub(super) has_forgotten: bool,
}

pub(super) trait Weight: Default {
    fn weight(&self) -> u64;
}

impl Weight for u64 {
    fn weight(&self) -> u64 {
        *self
    }
}

impl<V: Weight> Leaders<V> {
    pub(super) fn update(&mut self, name: &str, change: impl FnOnce(&mut V)) {
        if let Some(known) = self.kept.get_mut(name) {
            return change(known);
        }
        if self.kept.len() == MOST {
            let mut all: Vec<_> = self.kept.drain().collect();
            all.select_nth_unstable_by_key(MOST / 2, |(_, value)| value.weight());
            self.kept.extend(all.drain(MOST / 2..));
            self.has_forgotten = true;
        }
        change(self.kept.entry(name.into()).or_default());
    }
}
