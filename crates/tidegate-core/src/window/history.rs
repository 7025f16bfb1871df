//! Hits in time order, with running totals, so that every question is a binary search.

use crate::{Micros, State};

#[derive(Clone, Copy, Debug)]
struct Entry {
    at: Micros,
    /// All hits up to and including these. Wraps.
    running: u64,
}

const COUNT_BITS: u32 = 47;

impl Entry {
    fn unpack(word: u128) -> Self {
        Self { at: (word >> COUNT_BITS) as u64, running: word as u64 & ((1 << COUNT_BITS) - 1) }
    }

    fn pack(self) -> u128 {
        u128::from(self.at) << COUNT_BITS | u128::from(self.running.min((1 << COUNT_BITS) - 1))
    }
}

/// The hits of one key, once they no longer fit one word.
#[derive(Clone, Debug)]
pub struct History {
    entries: Vec<Entry>,
    /// Entries before this are forgotten. They are moved out in bulk, when room is needed.
    first: usize,
    /// The running total before `first`.
    base: u64,
}

/// Where a new hit goes.
pub(super) struct Stamp {
    pub(super) at: Micros,
    /// The newest entry takes this hit, and its stamp.
    pub(super) joins_newest: bool,
}

/// A state's hits, whichever way they are stored.
#[derive(Clone, Copy)]
pub(super) struct Hits<'a> {
    entries: &'a [Entry],
    base: u64,
}

impl Hits<'_> {
    fn sum_of_first(self, entries: usize) -> u64 {
        self.entries[..entries].last().map_or(0, |entry| entry.running.wrapping_sub(self.base))
    }

    fn entries_before(self, time: Micros) -> usize {
        match self.entries.first() {
            Some(oldest) if oldest.at < time => self.entries.partition_point(|e| e.at < time),
            _ => 0,
        }
    }

    pub(super) fn total(self) -> u64 {
        self.sum_of_first(self.entries.len())
    }

    pub(super) fn before(self, time: Micros) -> u64 {
        self.sum_of_first(self.entries_before(time))
    }

    pub(super) fn newest(self) -> Micros {
        self.entries.last().map_or(0, |entry| entry.at)
    }

    /// The stamp of the `nth` oldest hit, counted from 1.
    pub(super) fn stamp_of(self, nth: u64) -> Micros {
        let reaches = |entry: &Entry| entry.running.wrapping_sub(self.base) >= nth;
        // Nearly every decision asks for the oldest and the newest.
        match self.entries {
            [oldest, ..] if reaches(oldest) => oldest.at,
            _ if nth >= self.total() => self.newest(),
            entries => entries[entries.partition_point(|entry| !reaches(entry))].at,
        }
    }
}

#[inline]
pub(super) fn read<T>(state: &State, ask: impl FnOnce(Hits<'_>) -> T) -> T {
    let only;
    ask(match state {
        State::History(history) => history.hits(),
        State::Word(word) => {
            only = [Entry::unpack(*word)];
            Hits { entries: &only, base: 0 }
        }
    })
}

/// Adds `cost` hits and forgets those before `horizon`.
///
/// If `may_grow` refuses more memory, older hits are moved forward to share a later stamp. They
/// then count for longer, so a lack of memory never admits more.
pub(super) fn record(
    state: &mut State,
    horizon: Micros,
    stamp: Stamp,
    cost: u64,
    may_grow: impl FnOnce(usize) -> bool,
) {
    let mut only = match state {
        State::History(history) if history.hits().newest() >= horizon => {
            history.forget_before(horizon);
            return history.push(stamp, cost, may_grow);
        }
        _ => Entry::unpack(state.word()),
    };
    if only.at < horizon {
        only.running = 0;
    }
    let next = Entry { at: stamp.at, running: only.running + cost };
    let one_entry = only.running == 0 || stamp.joins_newest;
    *state = if one_entry || !may_grow(History::bytes_for(History::SMALLEST)) {
        State::Word(next.pack())
    } else {
        let mut entries = Vec::with_capacity(History::SMALLEST);
        entries.extend([only, next]);
        State::History(Box::new(History { entries, first: 0, base: 0 }))
    };
}

/// Removes up to `amount` hits from the first entry at or after `stamp`, if it `holds_them`.
pub(super) fn take_back(
    state: &mut State,
    stamp: Micros,
    amount: u64,
    holds_them: impl Fn(Micros) -> bool,
) {
    let found = read(state, |hits| {
        let nth = hits.entries_before(stamp);
        hits.entries.get(nth).filter(|entry| holds_them(entry.at))?;
        Some((nth, hits.sum_of_first(nth + 1) - hits.sum_of_first(nth), hits.total()))
    });
    let Some((nth, held, total)) = found else { return };
    let amount = amount.min(held);
    match state {
        _ if amount == total => *state = State::default(),
        State::Word(word) => *word -= u128::from(amount),
        State::History(history) => {
            let at = history.first + nth;
            history.entries[at..]
                .iter_mut()
                .for_each(|entry| entry.running = entry.running.wrapping_sub(amount));
            if amount == held {
                history.entries.remove(at);
            }
        }
    }
}

pub(crate) fn to_hits(state: &State) -> Vec<(Micros, u64)> {
    read(state, |hits| {
        let each = hits.entries.iter().enumerate();
        each.map(|(nth, entry)| (entry.at, hits.sum_of_first(nth + 1) - hits.sum_of_first(nth)))
            .collect()
    })
}

pub(crate) fn from_hits(hits: impl ExactSizeIterator<Item = (Micros, u64)>) -> State {
    let (count, mut running) = (hits.len(), 0u64);
    let mut entries = hits.map(|(at, hits)| {
        running = running.saturating_add(hits);
        Entry { at, running }
    });
    match count {
        0 | 1 => entries.next().map_or_else(State::default, |only| State::Word(only.pack())),
        _ => State::History(Box::new(History { entries: entries.collect(), first: 0, base: 0 })),
    }
}

impl History {
    const SMALLEST: usize = 4;

    fn bytes_for(entries: usize) -> usize {
        // Two allocator headers, and the owner's pointer in a list that grows by doubling.
        const OVERHEAD: usize = 2 * 16 + 2 * size_of::<State>();
        OVERHEAD + size_of::<Self>() + entries * size_of::<Entry>()
    }

    pub(crate) fn bytes(&self) -> usize {
        Self::bytes_for(self.entries.capacity())
    }

    fn hits(&self) -> Hits<'_> {
        Hits { entries: &self.entries[self.first..], base: self.base }
    }

    fn forget_before(&mut self, horizon: Micros) {
        let expired = self.hits().entries_before(horizon);
        self.base = self.base.wrapping_add(self.hits().sum_of_first(expired));
        self.first += expired;
        let wanted = (2 * (self.entries.len() - self.first)).max(Self::SMALLEST);
        if self.entries.capacity() > 4 * wanted {
            self.compact();
            self.entries.shrink_to(wanted);
        }
    }

    fn push(&mut self, stamp: Stamp, cost: u64, may_grow: impl FnOnce(usize) -> bool) {
        let running = self.base.wrapping_add(self.hits().total()).wrapping_add(cost);
        if stamp.joins_newest {
            self.entries.pop();
        } else if self.entries.len() == self.entries.capacity() {
            self.make_room(may_grow);
        }
        self.entries.push(Entry { at: stamp.at, running });
    }

    /// Frees at least a quarter of the list, which keeps the copying constant per hit.
    fn make_room(&mut self, may_grow: impl FnOnce(usize) -> bool) {
        let capacity = self.entries.capacity();
        self.compact();
        if self.entries.len() <= capacity - capacity / 4 {
            return;
        }
        if may_grow(capacity * size_of::<Entry>()) {
            self.entries.reserve_exact(2 * capacity - self.entries.len());
        } else {
            // Totals are running, so dropping an entry hands its hits to the next one.
            let mut from_end = self.entries.len();
            self.entries.retain(|_| {
                from_end -= 1;
                from_end.is_multiple_of(2)
            });
        }
    }

    fn compact(&mut self) {
        self.entries.drain(..self.first);
        self.first = 0;
    }
}
