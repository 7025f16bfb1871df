//! What a fleet needs of the store that its nodes share. Redis is one, and the simulation has another.

use std::{pin::Pin, time::Duration};

use tidegate_core::Micros;

use super::{Operations, Readings, Tag};
use crate::meter::Distribution;

pub(crate) type Reply<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// The store did not answer. The command may or may not have run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Unavailable;

/// Why counters were not decided.
pub(crate) enum Undecided {
    /// Nothing was charged, because the store is down.
    NotRun,
    /// Nothing was charged, because the counter holds something that this version cannot read.
    Unreadable,
    /// Nothing was charged. They are in several slots, or their slot is migrating, or one is unreadable, so they
    /// have to be sent one by one.
    Split,
    Unanswered(Box<Unanswered>),
}

/// A call that was sent, and not answered in time.
pub(crate) struct Unanswered {
    pub(crate) operations: Operations,
    pub(crate) server: ServerId,
    /// It has to be polled, and wakes nobody.
    pub(crate) fate: Reply<'static, Fate>,
}

/// What became of such a call.
pub(crate) enum Fate {
    Ran(Readings),
    NotRun,
    /// The connection closed first.
    Unknown,
}

/// Tells one run of a server from another. A new one may have lost some of the counters, or all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ServerId(pub(crate) u64);

/// Counters that every node of a fleet sees.
pub(crate) trait SharedStore: Coordination + Send + Sync {
    /// Charges all or none, and is never repeated. `waited` is how much of the timeout a caller has spent already.
    fn decide(
        &self,
        operations: Operations,
        waited: Option<Duration>,
    ) -> Reply<'_, Result<(Operations, Readings), Undecided>>;

    /// Whether counters of different tags have to be charged apart.
    fn is_sharded(&self) -> bool;

    /// `None` if the tag's counters cannot be reached.
    fn server(&self, tag: Tag) -> Option<ServerId>;

    fn health(&self) -> Health;

    /// Runs work that its caller no longer waits for.
    fn spawn(&self, work: Reply<'static, ()>);

    /// For work that was [spawned](Self::spawn).
    fn sleep(&self, time: Duration) -> Reply<'static, ()>;

    /// Gives `last_work` a moment to finish, and then stops counting as a node.
    fn leave(&self, last_work: Reply<'static, ()>);

    /// Deletes everything that the fleet has stored.
    fn purge(&self) -> Result<(), String>;
}

#[derive(Default)]
pub(crate) struct Health {
    /// Why some counters cannot be reached, if any cannot.
    pub(crate) error: Option<String>,
    pub(crate) failed_connections: u64,
    pub(crate) latency: Distribution,
}

/// A control's id, and its record with its end. Without those, the control is removed.
pub(crate) type ControlChange = (String, Option<(Vec<u8>, Micros)>);

/// What the store holds of the operators' controls, compared with a version that a node has.
pub(crate) enum StoredControls {
    Unchanged,
    /// The store has none at all, not even a version. It keeps that until well after the last control has ended.
    Missing,
    Changed {
        version: Vec<u8>,
        records: Vec<Vec<u8>>,
    },
}

pub(crate) struct Exchange {
    /// For the next exchange.
    pub(crate) cursor: u64,
    /// Some messages were gone before they could be read.
    pub(crate) has_gap: bool,
    pub(crate) news: Vec<Vec<u8>>,
}

/// Each with its age.
pub(crate) type Messages = Vec<(Micros, Vec<u8>)>;

/// What the nodes of a fleet tell each other, apart from counts.
pub(crate) trait Coordination {
    fn node_id(&self) -> &str;

    /// The last known number of live nodes.
    fn nodes(&self) -> u64;

    /// Takes a number from before a restart, until the store gives one.
    fn assume_nodes(&self, nodes: u64);

    /// Has `listener` called each time that number changes.
    fn on_nodes_changed(&self, listener: Box<dyn Fn() + Send + Sync>);

    /// The fleet's secret for key ids. If it has none, ours becomes it.
    fn share_secret(&self, ours: [u8; 32]) -> Reply<'_, Result<[u8; 32], Unavailable>>;

    fn controls(&self, known_version: Vec<u8>) -> Reply<'_, Result<StoredControls, Unavailable>>;

    /// Returns the versions before and after. `prunes` has it look through all controls for those that have ended.
    fn change_controls(
        &self,
        changes: Vec<ControlChange>,
        prunes: bool,
    ) -> Reply<'_, Result<[Vec<u8>; 2], Unavailable>>;

    /// Returns the record that was there, for the commands that read it. A swap returns one only if it was made.
    fn ticket(
        &self,
        number: u128,
        command: TicketCommand,
    ) -> Reply<'_, Result<Option<Vec<u8>>, Unavailable>>;

    /// Takes the messages about counters that came after `cursor`, and then adds ours unless it is empty.
    fn exchange_news(&self, cursor: u64, ours: Vec<u8>)
    -> Reply<'_, Result<Exchange, Unavailable>>;

    fn send(&self, node: String, message: Vec<u8>) -> Reply<'_, Result<(), Unavailable>>;

    /// Takes this node's messages.
    fn receive(&self) -> Reply<'_, Result<Messages, Unavailable>>;
}

/// What to do with a ticket's record.
pub(crate) enum TicketCommand {
    /// It leaves a record that is there already, and answers with that one.
    Put {
        record: Vec<u8>,
        life: Micros,
    },
    Get,
    Take,
    Swap {
        old: Vec<u8>,
        new: Vec<u8>,
        life: Micros,
    },
}
