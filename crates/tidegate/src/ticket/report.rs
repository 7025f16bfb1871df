//! What a gateway says of a request that has ended, beyond its outcome.

use serde::{Deserialize, Serialize};
use tidegate_core::Micros;

use crate::{ledger::Hold, snapshot::Snapshot, tally::Metric};

/// What a gateway saw of a response. Its JSON is stored data, in the messages between nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The client hung up before the backend answered.
    pub client_left: bool,
    /// The request may have ended while its client was still sending it, so it says nothing about the backend.
    pub was_uploading: bool,
    /// How many microseconds the backend took to begin its answer.
    pub first_byte: Option<Micros>,
    /// The response headers that the gateway is set to report, by their names in lower case.
    pub headers: Vec<(String, String)>,
}

impl Report {
    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(reported, _)| reported == name).map(|(_, value)| &**value)
    }

    /// Takes the hold's real cost from the report, or counts that the gateway is not set to give it.
    pub(super) fn correct(&self, hold: &mut Hold, snapshot: &Snapshot) {
        hold.read_cost(snapshot, |name| self.header(name));
        let limit = &hold.charge.binding.limit;
        if limit.spec.settle_from.as_ref().is_some_and(|name| self.header(name).is_none()) {
            limit.tally.note(Metric::Unreported);
        }
    }
}
