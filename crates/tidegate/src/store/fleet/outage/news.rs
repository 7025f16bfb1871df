//! What nodes tell each other about counters. While a node misses none of it, what it knows of a counter is
//! nearly right, however long ago it last asked.
//!
//! This is stored data. A message is its format in 1 byte, 1 if its sender had to leave some out, and then items:
//! a counter's id in 26 bytes; the time, the server and the usage in 8 each, little-endian; 1 for a counter
//! that had not existed, or 2 for one that was cleared; and 4 bytes that mark its rate.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use tidegate_core::{MAX_COUNT, MAX_TIME, Micros, SECOND};

use super::knowledge::Sighting;
use crate::store::fleet::{CounterId, Exchange, ServerId};

const FORMAT: u8 = 1;
const ITEM_BYTES: usize = 55;
/// In one message. Past this, only clears are added, up to twice as many.
const MAX_ITEMS: usize = 1_000;
/// A reading this long after the last exchange shows that the store is up and the news is not.
const GRACE: Micros = 2 * SECOND;
/// It may be only this node that is cut off, while the others go on spending. So what it has heard lasts this long.
const LASTS: Micros = 60 * SECOND;

#[derive(Default)]
pub(in crate::store::fleet) struct News {
    outbox: Mutex<Outbox>,
    /// The number of the last message that was read. `None` if this node has not been listening.
    cursor: Mutex<Option<u64>>,
    /// No news was missed between these two, by our clock.
    heard_since: AtomicU64,
    heard_until: AtomicU64,
}

#[derive(Default)]
struct Outbox {
    items: Vec<u8>,
    has_overflowed: bool,
}

impl News {
    pub(super) fn announce(&self, id: CounterId, sighting: &Sighting) {
        let mut outbox = self.outbox.lock();
        if outbox.items.len() >= ITEM_BYTES * MAX_ITEMS * (1 + usize::from(sighting.is_clear)) {
            outbox.has_overflowed = true;
            return;
        }
        outbox.items.extend(id.to_bytes());
        for number in [sighting.time, sighting.server.0, sighting.used] {
            outbox.items.extend(number.to_le_bytes());
        }
        outbox.items.push(if sighting.is_clear { 2 } else { sighting.was_absent.into() });
        outbox.items.extend(sighting.rule.to_le_bytes());
    }

    /// Whether nothing is likely to have happened unannounced to a counter since it was read at `asked`.
    pub(super) fn covers(&self, asked: Micros, now: Micros) -> bool {
        let until = match self.heard_until.load(Relaxed) {
            0 => asked,
            until => until,
        };
        asked >= self.heard_since.load(Relaxed) && asked <= until + GRACE && now <= until + LASTS
    }

    /// Whatever was read before `now` may be out of date.
    pub(super) fn note_gap(&self, now: Micros) {
        self.heard_since.fetch_max(now, Relaxed);
    }

    /// Takes the cursor and the message for the next exchange. `None` if this node has nothing to say or to listen for.
    pub(in crate::store::fleet) fn take_outgoing(
        &self,
        is_listening: bool,
    ) -> Option<(u64, Vec<u8>)> {
        let Outbox { items, has_overflowed } = std::mem::take(&mut *self.outbox.lock());
        let mut cursor = self.cursor.lock();
        if !items.is_empty() || has_overflowed {
            return Some((
                cursor.unwrap_or(0),
                [&[FORMAT, has_overflowed.into()], &items[..]].concat(),
            ));
        }
        if !is_listening {
            *cursor = None;
            self.heard_until.store(0, Relaxed);
            return None;
        }
        Some((cursor.unwrap_or(0), Vec::new()))
    }

    /// Keeps for the next exchange a message that may not have gone out. Hearing it twice does no harm.
    pub(in crate::store::fleet) fn put_back(&self, message: &[u8]) {
        let [_, has_overflowed, items @ ..] = message else { return };
        let mut outbox = self.outbox.lock();
        outbox.items.splice(..0, items.iter().copied());
        outbox.has_overflowed |=
            *has_overflowed == 1 || outbox.items.len() > 2 * ITEM_BYTES * MAX_ITEMS;
        outbox.items.truncate(2 * ITEM_BYTES * MAX_ITEMS);
    }

    pub(in crate::store::fleet) fn exchanged(&self, exchange: &Exchange, now: Micros) {
        if self.cursor.lock().replace(exchange.cursor).is_some() && exchange.has_gap {
            self.note_gap(now);
        }
        self.heard_until.store(now.max(1), Relaxed);
    }

    pub(super) fn read<'a>(
        &self,
        message: &'a [u8],
        now: Micros,
    ) -> impl Iterator<Item = (CounterId, Sighting)> + 'a {
        if !message.starts_with(&[FORMAT, 0]) {
            self.note_gap(now);
        }
        let items = if message.first() == Some(&FORMAT) { message.get(2..) } else { None };
        items.unwrap_or_default().as_chunks::<ITEM_BYTES>().0.iter().filter_map(|item| {
            let (id, rest) = item.split_first_chunk()?;
            let (&[time, server, used], &[kind, a, b, c, d]) = rest.as_chunks() else {
                return None;
            };
            let used = u64::from_le_bytes(used).min(MAX_COUNT);
            let sighting = Sighting {
                time: u64::from_le_bytes(time).min(MAX_TIME),
                server: ServerId(u64::from_le_bytes(server)),
                used,
                used_before: if kind == 1 { 0 } else { used },
                rule: u32::from_le_bytes([a, b, c, d]),
                was_absent: kind == 1,
                is_clear: kind == 2,
                is_restore: false,
            };
            Some((CounterId::from_bytes(*id), sighting))
        })
    }
}
