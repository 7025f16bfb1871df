//! Tickets that have been handed to a caller as text, and can be finished on any node.
//!
//! What a ticket holds in Redis is written there under its number. Whoever deletes that record closes
//! those holds, which makes it happen once. What it holds on this node stays here, and a node that
//! finishes it elsewhere leaves word in this node's inbox.

#[cfg(feature = "redis")]
mod shared;

use std::{
    collections::{BTreeSet, HashMap},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tidegate_core::{Micros, SECOND};

use super::{Ending, Ticket, live::NO_SAMPLE};
use crate::{Engine, clock::micros, secrecy::Secret};

/// How long a ticket can be settled. Its permits lapse sooner, unless they are renewed.
const LEAST_LIFE: Micros = 600 * SECOND;
/// With no permit to say otherwise, a request that is not heard of for this long is no longer counted
/// as in flight.
const DEFAULT_HOLD: Micros = 60 * SECOND;

/// Why a ticket was not finished or renewed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TicketError {
    /// Nothing was changed.
    #[error("the ticket is not known: it was finished already, or has lapsed")]
    Unknown,
    /// It is safe to try again.
    #[error("Redis cannot be reached")]
    StoreFailed,
}

pub(in crate::engine) struct Desk {
    book: Mutex<Book>,
    max_tickets: usize,
    /// Lets a request find out without the lock.
    is_full: AtomicBool,
    secret: Secret,
    issued: AtomicU64,
}

#[derive(Default)]
struct Book {
    entries: HashMap<u128, Entry>,
    /// The tickets whose requests may still be running, by when they lapse.
    running: BTreeSet<(Micros, u128)>,
    /// The tickets that can only be settled, by when they are forgotten.
    lapsed: BTreeSet<(Micros, u128)>,
    /// How many entries are waiting for word from another node.
    shared: usize,
}

struct Entry {
    ticket: Arc<Ticket>,
    /// When its controllers stop counting it, and after that, when it is forgotten.
    due: Micros,
    has_lapsed: bool,
    /// It has a record in Redis too.
    is_shared: bool,
}

fn hold_of(ticket: &Ticket) -> Micros {
    ticket.hold().map_or(DEFAULT_HOLD, micros)
}

impl Book {
    fn list_of(&mut self, entry: &Entry) -> &mut BTreeSet<(Micros, u128)> {
        if entry.has_lapsed { &mut self.lapsed } else { &mut self.running }
    }

    /// The next ticket to lapse or be forgotten. Only a lapsed ticket makes way for new ones, because
    /// giving up a running one would release its permits.
    fn next_due(&self, now: Micros, max_tickets: usize) -> Option<u128> {
        let is_over = self.entries.len() > max_tickets;
        let running = self.running.first().filter(|(due, _)| *due <= now);
        let lapsed = self.lapsed.first().filter(|(due, _)| *due <= now || is_over);
        running.or(lapsed).map(|(_, number)| *number)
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

impl Desk {
    pub(in crate::engine) fn new(max_tickets: usize) -> Self {
        Self {
            book: Mutex::default(),
            max_tickets,
            is_full: false.into(),
            secret: Secret(crate::random::bytes()),
            issued: 0.into(),
        }
    }

    /// A number that nobody can guess.
    fn next_number(&self) -> u128 {
        self.secret.number(&self.issued.fetch_add(1, Relaxed).to_le_bytes())
    }

    pub(in crate::engine) fn is_full(&self, now: Micros) -> bool {
        if self.is_full.load(Relaxed) {
            self.expire(now);
        }
        self.is_full.load(Relaxed)
    }

    pub(in crate::engine) fn expire(&self, now: Micros) {
        loop {
            let mut book = self.book.lock();
            let due = book.next_due(now, self.max_tickets);
            let Some((number, entry)) = due.and_then(|number| Some((number, book.remove(number)?)))
            else {
                return self.is_full.store(book.running.len() >= self.max_tickets, Relaxed);
            };
            // Its caller may just never finish tickets, so how long it took says nothing.
            entry
                .ticket
                .open
                .lock()
                .watches
                .iter_mut()
                .for_each(|watch| watch.leave_flight(NO_SAMPLE, now));
            if !entry.has_lapsed {
                book.insert(
                    number,
                    Entry { due: entry.due + LEAST_LIFE, has_lapsed: true, ..entry },
                );
            } else {
                drop(book);
                entry.ticket.waits_for_client(true);
            }
        }
    }

    /// Renews what a ticket holds on this node. `None` if it has nothing here.
    async fn renew(&self, number: u128, now: Micros) -> Option<bool> {
        let ticket = {
            let mut book = self.book.lock();
            let entry = book.remove(number)?;
            let ticket = entry.ticket.clone();
            book.insert(number, Entry { due: entry.due.max(now + hold_of(&ticket)), ..entry });
            ticket
        };
        Some(ticket.renew().await)
    }
}

fn parse(text: &str) -> Result<u128, TicketError> {
    u128::from_str_radix(text, 16).map_err(|_| TicketError::Unknown)
}

impl Engine {
    /// Turns a ticket into text for a caller in another process. Its permits lapse after their `hold`
    /// unless it is [renewed](Self::renew), and it can be [finished](Self::finish) for ten minutes more.
    ///
    /// In a fleet, call [`reclaim`](Self::reclaim) regularly to hear of those finished on other nodes.
    pub async fn hand_out(&self, ticket: Ticket) -> String {
        let (number, now) = (self.desk.next_number(), self.stores.clock.now());
        let hold = hold_of(&ticket);
        #[cfg(feature = "redis")]
        let is_shared = shared::record(&ticket, number, hold + LEAST_LIFE).await;
        #[cfg(not(feature = "redis"))]
        let is_shared = false;
        if !is_shared || !ticket.is_spent() {
            let entry =
                Entry { ticket: Arc::new(ticket), due: now + hold, has_lapsed: false, is_shared };
            self.desk.book.lock().insert(number, entry);
        }
        self.desk.expire(now);
        format!("{number:032x}")
    }

    /// Finishes a ticket that any node of the fleet handed out. Only the first call does anything.
    pub async fn finish(&self, ticket: &str, ending: Ending) -> Result<(), TicketError> {
        let number = parse(ticket)?;
        let here = self.desk.book.lock().remove(number);
        #[cfg(feature = "redis")]
        if here.as_ref().is_none_or(|entry| entry.is_shared) && self.stores.redis.is_some() {
            match (shared::finish(&self.stores, number, ending).await, &here) {
                // Another node has finished it, and its word on how is in the inbox.
                (Err(TicketError::Unknown), Some(_)) => {
                    here.into_iter().for_each(|entry| self.desk.book.lock().insert(number, entry));
                    return Err(TicketError::Unknown);
                }
                (Err(error), Some(entry)) => {
                    entry.ticket.finish(ending);
                    return Err(error);
                }
                (result, None) => return result,
                (Ok(()), Some(_)) => {}
            }
        }
        here.ok_or(TicketError::Unknown)?.ticket.finished(ending).await;
        Ok(())
    }

    /// Holds the permits of a ticket that any node handed out for another `hold`.
    pub async fn renew(&self, ticket: &str) -> Result<(), TicketError> {
        let number = parse(ticket)?;
        #[cfg(feature = "redis")]
        if self.stores.redis.is_some()
            && self.desk.book.lock().entries.get(&number).is_none_or(|entry| entry.is_shared)
        {
            shared::renew(&self.stores, number, LEAST_LIFE).await?;
            return if self.desk.renew(number, self.stores.clock.now()).await == Some(false) {
                Err(TicketError::Unknown)
            } else {
                Ok(())
            };
        }
        self.desk
            .renew(number, self.stores.clock.now())
            .await
            .filter(|held| *held)
            .map(drop)
            .ok_or(TicketError::Unknown)
    }

    pub(in crate::engine) fn tend_tickets(&self) {
        self.desk.expire(self.stores.clock.now());
        #[cfg(feature = "redis")]
        if self.desk.book.lock().shared > 0 {
            self.stores
                .see_through(Box::pin(shared::read_inbox(self.stores.clone(), self.desk.clone())));
        }
    }
}
