//! Tickets that have been given to a caller as text, and can be finished on any node.
//!
//! What a ticket holds in the fleet's store is written there under its number. Whoever deletes that record
//! settles those holds, which makes it happen once. What it holds on this node stays here, and a node that
//! finishes it elsewhere sends this node a message.
//!
//! A gateway whose client hangs up may never read its ticket. So that ticket's number comes from the gateway's own id
//! for the request, and the gateway can abandon the request by that id, before or after the ticket is issued.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tidegate_core::{Micros, SECOND};

use super::{
    Holdings, Report, Ticket, TicketError,
    record::{self, Message},
    table::{Entry, Table},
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

/// A request that is abandoned may still be waiting for its decision, so it is remembered for longer than that can take.
const ABANDONED_FOR: Micros = (TicketRegistry::MAX_WAIT.as_secs() + 5) * SECOND;

/// The tickets that an engine has given to callers in other processes.
pub struct TicketRegistry {
    node: Arc<Node>,
    table: Mutex<Table>,
    max_tickets: usize,
    /// Lets a request find out without the lock.
    is_full: AtomicBool,
    secret: Secret,
    issued: AtomicU64,
    finished: AtomicU64,
    lapsed: AtomicU64,
}

fn hold_of(ticket: &Ticket) -> Micros {
    ticket.hold().map_or(DEFAULT_HOLD, micros)
}

fn as_text(number: u128) -> String {
    format!("{number:032x}")
}

fn parse(text: &str) -> Result<u128, TicketError> {
    u128::from_str_radix(text, 16).map_err(|_| TicketError::Unknown)
}

impl TicketRegistry {
    /// The longest that a request may wait for its decision, if its gateway can [abandon](Self::abandon) it.
    pub const MAX_WAIT: std::time::Duration = std::time::Duration::from_secs(60);

    pub(crate) fn new(node: Arc<Node>, max_tickets: usize) -> Self {
        let secret = Secret(crate::random::bytes());
        Self {
            node,
            table: Mutex::default(),
            max_tickets,
            is_full: false.into(),
            secret,
            issued: 0.into(),
            finished: 0.into(),
            lapsed: 0.into(),
        }
    }

    /// Turns a ticket into text. Its permits lapse after their `hold` unless it is [renewed](Self::renew),
    /// and it can be [finished](Self::finish) for ten minutes more.
    pub async fn issue(self: &Arc<Self>, ticket: Ticket) -> String {
        self.issue_as(ticket, self.next_number()).await
    }

    /// As [`issue`](Self::issue), for a request that a gateway may [abandon](Self::abandon).
    pub async fn issue_for(self: &Arc<Self>, ticket: Ticket, request_id: &str) -> String {
        let (registry, number) = (self.clone(), self.number_of(request_id));
        Uncancellable::new(
            self.node.clone(),
            async move { registry.issue_as(ticket, number).await },
        )
        .await
    }

    /// The ticket of a request that this node has admitted already, and that is still running.
    pub fn issued_for(&self, request_id: &str) -> Option<String> {
        let number = self.number_of(request_id);
        self.table.lock().is_running(number).then(|| as_text(number))
    }

    async fn issue_as(&self, ticket: Ticket, mut number: u128) -> String {
        let (hold, mut is_shared, mut is_taken) = (hold_of(&ticket), false, false);
        if self.node.shared().is_some_and(|shared| shared.health().error.is_none()) {
            match record::put(&ticket, number, hold, hold + LIFE_AFTER_HOLD).await {
                Ok(is_new) => (is_shared, is_taken) = (is_new, !is_new),
                // The record may have been written all the same. Under that number its holds would be settled twice.
                Err(_) => number = self.next_number(),
            }
        }
        let (ticket, now) = (Arc::new(ticket), self.node.clock().now());
        let entry = Entry { ticket: ticket.clone(), due: now + hold, has_lapsed: false, is_shared };
        if is_taken || !self.table.lock().insert_if_new(number, entry) {
            // The request has been abandoned, or has a ticket already.
            ticket.finished(Ending::unknown()).await;
        }
        self.expire(now);
        as_text(number)
    }

    /// Finishes a ticket that any node of the fleet issued. Only the first call does anything. If the future
    /// is dropped half way, the rest is done in the background.
    pub async fn finish(self: &Arc<Self>, ticket: &str, ending: Ending) -> Result<(), TicketError> {
        self.finish_with(ticket, ending, None).await
    }

    /// As [`finish`](Self::finish), with what a gateway saw of the response.
    pub async fn finish_with(
        self: &Arc<Self>,
        ticket: &str,
        ending: Ending,
        report: Option<Report>,
    ) -> Result<(), TicketError> {
        let (registry, number) = (self.clone(), parse(ticket)?);
        Uncancellable::new(self.node.clone(), async move {
            registry.finish_number(number, ending, report.as_ref()).await
        })
        .await
    }

    /// Ends a request whose gateway never got an answer about it. Its ticket is released now if it has one, and
    /// otherwise as soon as it is issued.
    pub async fn abandon(&self, request_id: &str) -> Result<(), TicketError> {
        let (number, now) = (self.number_of(request_id), self.node.clock().now());
        let empty = Arc::new(Ticket::new(self.node.clone(), Holdings::default(), now));
        let tombstone =
            Entry { ticket: empty, due: now + ABANDONED_FOR, has_lapsed: true, is_shared: false };
        let has_ticket_here = {
            let mut table = self.table.lock();
            !table.insert_if_new(number, tombstone) && table.is_running(number)
        };
        self.expire(now);
        let result = if has_ticket_here {
            self.finish_number(number, Ending::unknown(), None).await
        } else if self.node.shared().is_some()
            && !record::block(&self.node, number, ABANDONED_FOR).await?
        {
            record::finish(&self.node, number, Ending::unknown(), None).await
        } else {
            Ok(())
        };
        if result == Err(TicketError::StoreFailed) { result } else { Ok(()) }
    }

    /// Whether a ticket that this node issued is still running.
    pub fn any_running(&self) -> bool {
        self.expire(self.node.clock().now());
        !self.table.lock().running.is_empty()
    }

    /// How many of this node's tickets were finished in time, and how many lapsed first.
    pub fn finished_and_lapsed(&self) -> [u64; 2] {
        [self.finished.load(Relaxed), self.lapsed.load(Relaxed)]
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

    fn number_of(&self, request_id: &str) -> u128 {
        self.node.snapshot.load().key_ids.ticket_number(request_id)
    }

    fn may_have_record(&self, number: u128) -> bool {
        self.node.shared().is_some()
            && self.table.lock().entries.get(&number).is_none_or(|entry| entry.is_shared)
    }

    async fn finish_number(
        &self,
        number: u128,
        ending: Ending,
        report: Option<&Report>,
    ) -> Result<(), TicketError> {
        let mut in_fleet = None;
        if self.may_have_record(number) {
            in_fleet = Some(record::finish(&self.node, number, ending, report).await);
        }
        // If another node has finished it, that node's message says how.
        if in_fleet == Some(Err(TicketError::Unknown)) {
            return Err(TicketError::Unknown);
        }
        let here = self.table.lock().remove(number);
        let Some(entry) = here else { return in_fleet.unwrap_or(Err(TicketError::Unknown)) };
        self.complete(entry, ending, report, self.node.clock().now()).await;
        in_fleet.unwrap_or(Ok(()))
    }

    /// Ends what a ticket holds on this node.
    async fn complete(&self, entry: Entry, ending: Ending, report: Option<&Report>, at: Micros) {
        self.finished.fetch_add((!entry.has_lapsed).into(), Relaxed);
        if let Some(report) = report {
            entry.ticket.read_report(report);
        }
        entry.ticket.complete(Some(ending), at).await;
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
                self.lapsed.fetch_add(1, Relaxed);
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
        for (age, Message { ticket: number, ending, report }) in record::receive(&self.node).await {
            let Some(ending) = ending else {
                self.renew_here(number).await;
                continue;
            };
            let Some(entry) = self.table.lock().remove(number) else { continue };
            let ended = self.node.clock().now().saturating_sub(age);
            self.complete(entry, ending, report.as_ref(), ended).await;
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
