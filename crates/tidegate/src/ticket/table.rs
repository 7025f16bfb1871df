//! The tickets that this node has issued, in the order in which they lapse.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use tidegate_core::Micros;

use super::Ticket;

#[derive(Default)]
pub(super) struct Table {
    pub(super) entries: HashMap<u128, Entry>,
    /// The tickets whose requests may still be running, by when they lapse.
    pub(super) running: BTreeSet<(Micros, u128)>,
    /// The tickets that can only be settled, by when they are forgotten.
    lapsed: BTreeSet<(Micros, u128)>,
    /// How many entries another node may send a message about.
    pub(super) shared: usize,
}

pub(super) struct Entry {
    pub(super) ticket: Arc<Ticket>,
    /// When it lapses, and after that, when it is forgotten.
    pub(super) due: Micros,
    pub(super) has_lapsed: bool,
    /// It has a record in the fleet's store too.
    pub(super) is_shared: bool,
}

impl Table {
    fn list_of(&mut self, entry: &Entry) -> &mut BTreeSet<(Micros, u128)> {
        if entry.has_lapsed { &mut self.lapsed } else { &mut self.running }
    }

    /// Takes the next ticket to lapse or be forgotten. Only a lapsed ticket makes way for new ones, because
    /// giving up a running one would release its permits.
    pub(super) fn take_due(&mut self, now: Micros, max_tickets: usize) -> Option<(u128, Entry)> {
        let is_over = self.entries.len() > max_tickets;
        let running = self.running.first().filter(|(due, _)| *due <= now);
        let lapsed = self.lapsed.first().filter(|(due, _)| *due <= now || is_over);
        let (_, number) = *running.or(lapsed)?;
        Some((number, self.remove(number)?))
    }

    pub(super) fn insert(&mut self, number: u128, entry: Entry) {
        self.list_of(&entry).insert((entry.due, number));
        self.shared += usize::from(entry.is_shared);
        self.entries.insert(number, entry);
    }

    /// False if the number is taken.
    pub(super) fn insert_if_new(&mut self, number: u128, entry: Entry) -> bool {
        let is_new = !self.entries.contains_key(&number);
        if is_new {
            self.insert(number, entry);
        }
        is_new
    }

    pub(super) fn is_running(&self, number: u128) -> bool {
        self.entries.get(&number).is_some_and(|entry| !entry.has_lapsed)
    }

    pub(super) fn remove(&mut self, number: u128) -> Option<Entry> {
        let entry = self.entries.remove(&number)?;
        self.list_of(&entry).remove(&(entry.due, number));
        self.shared -= usize::from(entry.is_shared);
        Some(entry)
    }
}
