//! Tickets that have been given to a caller as text, and can be finished on any node.
//!
//! What a ticket holds in the fleet's store is written there under its number. Whoever deletes that record
//! settles those holds, which makes it happen once. What it holds on this node stays here, and a node that
//! finishes it elsewhere sends this node a message.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tidegate_core::{Micros, SECOND};

use super::{
    Ticket, TicketError,
    record::{self, Message},
};
use crate::{
    clock::micros,
    ledger::Ending,
    node::{Node, Uncancellable},
    secrecy::Secret,
};

/// How long after its permits lapse a ticket can still be settled.
const LIFE_AFTER_HOLD: Micros = 600 * SECOND;
/// With no permit to say otherwise, a request that is not reported for this long is no longer in flight.
const DEFAULT_HOLD: Micros = 60 * SECOND;

/// The tickets that an engine has given to callers in other processes.
pub struct TicketRegistry {
    node: Arc<Node>,
    table: Mutex<Table>,
    max_tickets: usize,
    /// Lets a request find out without the lock.
    is_full: AtomicBool,
    secret: Secret,
    issued: AtomicU64,
}

#[derive(Default)]
struct Table {
    entries: HashMap<u128, Entry>,
    /// The tickets whose requests may still be running, by when they lapse.
    running: BTreeSet<(Micros, u128)>,
    /// The tickets that can only be settled, by when they are forgotten.
    lapsed: BTreeSet<(Micros, u128)>,
    /// How many entries another node may send a message about.
    shared: usize,
}

struct Entry {
    ticket: Arc<Ticket>,
    /// When it lapses, and after that, when it is forgotten.
    due: Micros,
    has_lapsed: bool,
    /// It has a record in the fleet's store too.
    is_shared: bool,
}

fn hold_of(ticket: &Ticket) -> Micros {
    ticket.hold().map_or(DEFAULT_HOLD, micros)
}

fn parse(text: &str) -> Result<u128, TicketError> {
    u128::from_str_radix(text, 16).map_err(|_| TicketError::Unknown)
}

impl Table {
    fn list_of(&mut self, entry: &Entry) -> &mut BTreeSet<(Micros, u128)> {
        if entry.has_lapsed { &mut self.lapsed } else { &mut self.running }
    }

    /// Takes the next ticket to lapse or be forgotten. Only a lapsed ticket makes way for new ones, because
    /// giving up a running one would release its permits.
    fn take_due(&mut self, now: Micros, max_tickets: usize) -> Option<(u128, Entry)> {
        let is_over = self.entries.len() > max_tickets;
        let running = self.running.first().filter(|(due, _)| *due <= now);
        let lapsed = self.lapsed.first().filter(|(due, _)| *due <= now || is_over);
        let (_, number) = *running.or(lapsed)?;
        Some((number, self.remove(number)?))
    }

    fn insert(&mut self, number: u128, entry: Entry) {
        self.list_of(&entry).insert((entry.due, number));
        self.shared += usize::from(entry.is_shared);
        self.entries.insert(number, entry);
    }

    fn remove(&mut self, number: u128) -> Option<Entry> {
        let entry = self.entries.remove(&number)?;
        self.list_of(&entry).remove(&(entry.due, number));
        self.shared -= usize::from(entry.is_shared);
        Some(entry)
    }
}

impl TicketRegistry {
    pub(crate) fn new(node: Arc<Node>, max_tickets: usize) -> Self {
        let secret = Secret(crate::random::bytes());
        Self {
            node,
            table: Mutex::default(),
            max_tickets,
            is_full: false.into(),
            secret,
            issued: 0.into(),
        }
    }

    /// Turns a ticket into text. Its permits lapse after their `hold` unless it is [renewed](Self::renew),
    /// and it can be [finished](Self::finish) for ten minutes more.
    pub async fn issue(self: &Arc<Self>, ticket: Ticket) -> String {
        let (mut number, hold) = (self.next_number(), hold_of(&ticket));
        let is_shared = record::put(&ticket, number, hold, hold + LIFE_AFTER_HOLD).await.is_ok();
        if !is_shared && self.node.shared().is_some() {
            // The record may have been written all the same. Under that number its holds would be settled twice.
            number = self.next_number();
        }
        let now = self.node.clock().now();
        if !is_shared || !ticket.holds_nothing() {
            let entry =
                Entry { ticket: Arc::new(ticket), due: now + hold, has_lapsed: false, is_shared };
            self.table.lock().insert(number, entry);
        }
        self.expire(now);
        format!("{number:032x}")
    }

    /// Finishes a ticket that any node of the fleet issued. Only the first call does anything. If the future
    /// is dropped half way, the rest is done in the background.
    pub async fn finish(self: &Arc<Self>, ticket: &str, ending: Ending) -> Result<(), TicketError> {
        let (registry, number) = (self.clone(), parse(ticket)?);
        Uncancellable::new(self.node.clone(), async move {
            registry.finish_number(number, ending).await
        })
        .await
    }

    /// Holds the permits of a ticket that any node issued for another `hold`.
    pub async fn renew(self: &Arc<Self>, ticket: &str) -> Result<(), TicketError> {
        let (registry, number) = (self.clone(), parse(ticket)?);
        Uncancellable::new(self.node.clone(), async move { registry.renew_number(number).await })
            .await
    }

    /// A number that nobody can guess.
    fn next_number(&self) -> u128 {
        self.secret.number(&self.issued.fetch_add(1, Relaxed).to_le_bytes())
    }

    fn may_have_record(&self, number: u128) -> bool {
        self.node.shared().is_some()
            && self.table.lock().entries.get(&number).is_none_or(|entry| entry.is_shared)
    }

    async fn finish_number(&self, number: u128, ending: Ending) -> Result<(), TicketError> {
        let mut in_fleet = None;
        if self.may_have_record(number) {
            in_fleet = Some(record::finish(&self.node, number, ending).await);
        }
        // If another node has finished it, that node's message says how.
        if in_fleet == Some(Err(TicketError::Unknown)) {
            return Err(TicketError::Unknown);
        }
        let here = self.table.lock().remove(number);
        let Some(entry) = here else { return in_fleet.unwrap_or(Err(TicketError::Unknown)) };
        entry.ticket.finished(ending).await;
        in_fleet.unwrap_or(Ok(()))
    }

    async fn renew_number(&self, number: u128) -> Result<(), TicketError> {
        let has_record = self.may_have_record(number);
        if has_record {
            record::renew(&self.node, number, LIFE_AFTER_HOLD).await?;
        }
        let is_held = self.renew_here(number).await.unwrap_or(has_record);
        if is_held { Ok(()) } else { Err(TicketError::Unknown) }
    }

    /// Renews what a ticket holds on this node. `None` if it has nothing here.
    async fn renew_here(&self, number: u128) -> Option<bool> {
        let ticket = {
            let mut table = self.table.lock();
            let entry = table.remove(number)?;
            let ticket = entry.ticket.clone();
            let due = entry.due.max(self.node.clock().now() + hold_of(&ticket));
            table.insert(number, Entry { due, ..entry });
            ticket
        };
        Some(ticket.renew().await)
    }

    pub(crate) fn is_full(&self, now: Micros) -> bool {
        if self.is_full.load(Relaxed) {
            self.expire(now);
        }
        self.is_full.load(Relaxed)
    }

    fn expire(&self, now: Micros) {
        loop {
            let mut table = self.table.lock();
            let Some((number, entry)) = table.take_due(now, self.max_tickets) else {
                return self.is_full.store(table.running.len() >= self.max_tickets, Relaxed);
            };
            if entry.has_lapsed {
                drop(table);
                entry.ticket.forget();
            } else {
                entry.ticket.lapse(now);
                table.insert(
                    number,
                    Entry { due: entry.due + LIFE_AFTER_HOLD, has_lapsed: true, ..entry },
                );
            }
        }
    }

    /// Lets tickets lapse, and reads what other nodes have said of ours.
    pub(crate) fn maintain(self: &Arc<Self>) {
        self.expire(self.node.clock().now());
        if self.table.lock().shared > 0 {
            self.node.store.detach(Box::pin(self.clone().read_messages()));
        }
    }

    async fn read_messages(self: Arc<Self>) {
        for (age, Message { ticket: number, ending }) in record::receive(&self.node).await {
            if ending.is_none() {
                self.renew_here(number).await;
                continue;
            }
            let Some(entry) = self.table.lock().remove(number) else { continue };
            entry.ticket.complete(ending, self.node.clock().now().saturating_sub(age)).await;
        }
    }

    /// Releases every ticket, as the engine stops.
    pub(crate) fn release_all(&self) {
        let table = std::mem::take(&mut *self.table.lock());
        drop(table);
    }
}

impl std::fmt::Debug for TicketRegistry {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("TicketRegistry").finish_non_exhaustive()
    }
}
