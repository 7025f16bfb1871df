//! One decision on its way to a server, and the way back to its caller.

use tokio::{sync::oneshot, time::Instant};

use super::settings::Address;
use crate::store::fleet::{Operations, Readings, ServerId, Tag};

/// How a decision is to travel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    /// With others of this tag, or with any others if `None`.
    Shared(Option<Tag>),
    /// In a call of its own, as during a slot's migration.
    Alone,
    /// Alone, to the node that is importing its slot.
    Asking,
}

/// Why a decision came back undecided. Nothing was charged.
#[derive(Clone, Debug)]
pub(super) enum Redirect {
    /// One of its counters holds something that the script cannot read.
    Unreadable,
    Again,
    Moved(Address),
    Ask(Address),
    Migrating,
    /// The server is sharded behind one address, and the call's keys were in several slots.
    CrossSlot,
    /// The server answered with an error.
    Failed,
}

pub(super) type Answered = Result<Readings, Redirect>;

/// What a caller is told. If it is told nothing, its decision was never sent.
pub(super) enum Reply {
    InTime(Answered),
    /// The caller has waited long enough. If this is closed, nobody knows whether the decision ran.
    Overdue(ServerId, oneshot::Receiver<Answered>),
}

pub(super) struct Waiting {
    pub(super) operations: Operations,
    pub(super) route: Route,
    /// When its caller stops waiting. `None` if that is left to the link.
    pub(super) deadline: Option<Instant>,
    pub(super) reply: oneshot::Sender<(Operations, Reply)>,
}

/// A decision that has been sent.
pub(super) struct Sent {
    pub(super) operations: Operations,
    pub(super) deadline: Option<Instant>,
    server: ServerId,
    /// It is taken when the caller is let go.
    reply: Option<oneshot::Sender<(Operations, Reply)>>,
    late_reply: Option<oneshot::Sender<Answered>>,
}

impl Sent {
    pub(super) fn new(
        Waiting { operations, deadline, reply, .. }: Waiting,
        server: ServerId,
    ) -> Self {
        Self { operations, deadline, server, reply: Some(reply), late_reply: None }
    }

    /// Lets the caller go. The answer will still be passed on if it comes.
    pub(super) fn release(&mut self) {
        self.deadline = None;
        if let Some(reply) = self.reply.take() {
            let (late_reply, late) = oneshot::channel();
            self.late_reply = Some(late_reply);
            let _ = reply.send((self.operations.clone(), Reply::Overdue(self.server, late)));
        }
    }

    pub(super) fn answer(mut self, answered: Answered) {
        if let Some(reply) = self.reply.take() {
            let _ = reply.send((std::mem::take(&mut self.operations), Reply::InTime(answered)));
        } else if let Some(late_reply) = self.late_reply.take() {
            let _ = late_reply.send(answered);
        }
    }
}

impl Drop for Sent {
    /// Its caller must not think that it was never sent.
    fn drop(&mut self) {
        self.release();
    }
}
