//! A ticket's record in the fleet's store, and the messages about it between nodes. Both are stored data, in JSON.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidegate_core::{Micros, Quota};

use super::{Report, Ticket};
use crate::{
    ledger::{Ending, Hold, NotRenewed},
    node::Node,
    plan::Charge,
    snapshot::{Numbers, Snapshot},
    store::{
        Location, StoreKey,
        fleet::{CounterId, TicketCommand},
    },
};

const FORMAT: u8 = 1;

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

#[derive(Serialize, Deserialize)]
struct Record {
    format: u8,
    /// The node that issued the ticket, and holds the rest of it.
    node: Option<String>,
    hold: Micros,
    holds: Vec<StoredHold>,
}

#[derive(Serialize, Deserialize)]
struct StoredHold {
    counter: CounterId,
    tier: u32,
    /// The operator's override that it was charged under.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    numbers: Option<Numbers>,
    /// For a permit, how long it lasts. With that, a node can release it though its policy lacks the limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    permit_hold: Option<Micros>,
    amount: u64,
    receipt: Micros,
}

/// Tells the node that issued a ticket that it was finished or, with no ending, renewed.
#[derive(Serialize, Deserialize)]
pub(super) struct Message {
    pub(super) ticket: u128,
    pub(super) ending: Option<Ending>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) report: Option<Report>,
}

impl StoredHold {
    fn of(hold: &Hold) -> Option<Self> {
        let Location::Shared(counter) = hold.location else { return None };
        let binding = &hold.charge.binding;
        let numbers = binding.numbers.as_deref().cloned();
        Some(Self {
            counter,
            tier: binding.tier_index,
            numbers,
            permit_hold: binding.holds_permits().then(|| hold.charge.spec().hold()),
            amount: hold.charge.cost,
            receipt: hold.receipt,
        })
    }

    /// `None` if this node's policy has no such limit.
    fn restore(&self, snapshot: &Snapshot) -> Option<Hold> {
        let limit = snapshot.limits.iter().find(|limit| {
            limit.tiers[0]
                .rule
                .shared
                .as_ref()
                .is_some_and(|shared| shared.limit == self.counter.limit)
        })?;
        let binding = limit.tier_or_first(self.tier, self.numbers.clone().map(Arc::new).as_ref());
        let charge = Charge::new(binding, StoreKey::default(), self.amount).to_static();
        Some(Hold {
            charge,
            location: Location::Shared(self.counter),
            receipt: self.receipt,
            turn: 0,
            real_cost: None,
        })
    }
}

impl Record {
    fn read(stored: Option<&[u8]>) -> Result<Self, TicketError> {
        let record = stored.and_then(|stored| serde_json::from_slice::<Self>(stored).ok());
        record.filter(|record| record.format == FORMAT).ok_or(TicketError::Unknown)
    }

    async fn tell_its_node(&self, node: &Node, message: Message) {
        if let (Some(shared), Some(issuer)) = (node.shared(), &self.node)
            && issuer != shared.node_id()
        {
            // If this is lost, that node's part lapses in time.
            let _ = shared.send(issuer.clone(), json(&message)).await;
        }
    }
}

fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

async fn run(
    node: &Node,
    number: u128,
    command: TicketCommand,
) -> Result<Option<Vec<u8>>, TicketError> {
    let shared = node.shared().ok_or(TicketError::Unknown)?;
    shared.ticket(number, command).await.map_err(|_| TicketError::StoreFailed)
}

/// Moves the ticket's shared holds into a record. False if the number is taken. Then, and if the store fails, the holds
/// stay with the ticket.
pub(super) async fn put(
    ticket: &Ticket,
    number: u128,
    hold: Micros,
    life: Micros,
) -> Result<bool, TicketError> {
    let node = ticket.node.shared().ok_or(TicketError::Unknown)?.node_id().to_owned();
    let holds = ticket.running.lock().holdings.holds.iter().filter_map(StoredHold::of).collect();
    let record = json(&Record { format: FORMAT, node: Some(node), hold, holds });
    let is_new = run(&ticket.node, number, TicketCommand::Put { record, life }).await?.is_none();
    if is_new {
        let holds = &mut ticket.running.lock().holdings.holds;
        holds.retain(|hold| !matches!(hold.location, Location::Shared(_)));
    }
    Ok(is_new)
}

/// Takes a number, so that no node issues a ticket under it. False if it is taken already.
pub(super) async fn block(node: &Node, number: u128, life: Micros) -> Result<bool, TicketError> {
    let not_a_record = b"-".to_vec();
    Ok(run(node, number, TicketCommand::Put { record: not_a_record, life }).await?.is_none())
}

pub(super) async fn finish(
    node: &Node,
    number: u128,
    ending: Ending,
    report: Option<&Report>,
) -> Result<(), TicketError> {
    // A Redis that is stalled runs a command when it wakes, long after we have said that it failed.
    // Reading first keeps that from taking the record away from the caller's next try.
    Record::read(run(node, number, TicketCommand::Get).await?.as_deref())?;
    let record = Record::read(run(node, number, TicketCommand::Take).await?.as_deref())?;
    let snapshot = node.snapshot.load_full();
    for stored in &record.holds {
        if let Some(mut hold) = stored.restore(&snapshot) {
            if let Some(report) = report {
                report.correct(&mut hold, &snapshot);
            }
            hold.settle(node, Some(ending)).await;
        } else if let (Some(lasts), Some(fleet)) = (stored.permit_hold, &node.store.fleet)
            && let Ok(rule) = Quota::permits(1, lasts).rule()
        {
            fleet.release(stored.counter, rule, stored.amount, stored.receipt).await;
        }
    }
    record
        .tell_its_node(
            node,
            Message { ticket: number, ending: Some(ending), report: report.cloned() },
        )
        .await;
    Ok(())
}

/// Takes each permit again, swaps the record, and gives back whichever of the two the record does not
/// then name. So a finish at any moment in between releases each permit once.
pub(super) async fn renew(
    node: &Node,
    number: u128,
    life_after_hold: Micros,
) -> Result<(), TicketError> {
    let stored = run(node, number, TicketCommand::Get).await?;
    let mut record = Record::read(stored.as_deref())?;
    let snapshot = node.snapshot.load_full();
    let (mut old_holds, mut new_holds) = (Vec::new(), Vec::new());
    let mut result = Ok(());
    for stored in &mut record.holds {
        let Some(old) = stored.restore(&snapshot) else { continue };
        match old.renewed(node).await {
            Ok(Some(new)) => {
                stored.receipt = new.receipt;
                old_holds.push(old);
                new_holds.push(new);
            }
            Ok(None) => {}
            Err(NotRenewed) => {
                let is_down = node.shared().is_some_and(|shared| shared.health().error.is_some());
                result = Err(if is_down { TicketError::StoreFailed } else { TicketError::Unknown });
            }
        }
    }
    let swap = TicketCommand::Swap {
        old: stored.unwrap_or_default(),
        new: json(&record),
        life: record.hold + life_after_hold,
    };
    // If it is not known which of them the record names, both lapse by themselves.
    let is_swapped = run(node, number, swap).await?.is_some();
    for spare in if is_swapped { old_holds } else { new_holds } {
        spare.settle(node, None).await;
    }
    record.tell_its_node(node, Message { ticket: number, ending: None, report: None }).await;
    result
}

/// Takes this node's messages, each with its age.
pub(super) async fn receive(node: &Node) -> Vec<(Micros, Message)> {
    let Some(shared) = node.shared() else { return Vec::new() };
    let messages = shared.receive().await.unwrap_or_default();
    messages
        .iter()
        .filter_map(|(age, message)| Some((*age, serde_json::from_slice(message).ok()?)))
        .collect()
}
