//! A ticket's record in Redis, and word of it between nodes. Both are stored data, in JSON.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidegate_core::Micros;

use super::{Desk, TicketError, hold_of};
use crate::{
    engine::{
        plan::Role,
        stores::{Home, Stores},
        work::{Ending, Ticket, ticket::Hold},
    },
    store::redis::{RedisStore, naming::CounterId},
};

const FORMAT: u8 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    format: u8,
    /// The node that holds the rest of the ticket, if one does.
    node: Option<String>,
    hold: Micros,
    holds: Vec<StoredHold>,
}

#[derive(Serialize, Deserialize)]
struct StoredHold {
    counter: CounterId,
    tier: u32,
    amount: u64,
    receipt: Micros,
}

/// With no ending, it was renewed.
#[derive(Serialize, Deserialize)]
struct Word {
    ticket: u128,
    ending: Option<Ending>,
}

impl StoredHold {
    fn of(hold: &Hold) -> Option<Self> {
        let Home::Redis(counter) = hold.home else { return None };
        Some(Self { counter, tier: hold.tier, amount: hold.amount, receipt: hold.receipt })
    }

    /// `None` if this node's policy has no such limit.
    fn restore(&self, stores: &Stores) -> Option<Hold> {
        let loaded = stores.loaded.load();
        let mut limits = loaded.policy.limits.iter().zip(&loaded.counters);
        let (limit, _) = limits.find(|(_, counters)| {
            counters.remote.as_ref().is_some_and(|remote| remote.owns(&self.counter))
        })?;
        let Self { counter, tier, amount, receipt } = *self;
        Some(Hold {
            limit: limit.identity.clone(),
            tier,
            role: Role::Own,
            key: Default::default(),
            home: Home::Redis(counter),
            amount,
            receipt,
            real_cost: None,
        })
    }
}

impl Record {
    fn read(stored: Option<&[u8]>) -> Result<Self, TicketError> {
        let record = stored.and_then(|stored| serde_json::from_slice::<Self>(stored).ok());
        record.filter(|record| record.format == FORMAT).ok_or(TicketError::Unknown)
    }

    async fn tell_its_node(&self, redis: &RedisStore, word: Word) {
        if let Some(node) = self.node.as_ref().filter(|node| *node != redis.node_id()) {
            // If this is lost, that node's part lapses in time.
            let _ = redis.post(node, json(&word)).await;
        }
    }
}

fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

fn redis(stores: &Stores) -> Result<&RedisStore, TicketError> {
    stores.redis.as_deref().ok_or(TicketError::Unknown)
}

/// Moves the ticket's holds in Redis into a record there. If that fails they stay with the ticket,
/// which can then be finished only on this node.
pub(super) async fn record(ticket: &Ticket, number: u128, life: Micros) -> bool {
    let (Ok(redis), hold) = (redis(&ticket.stores), hold_of(ticket)) else { return false };
    let record = {
        let open = ticket.open.lock();
        let holds: Vec<_> = open.holds.iter().filter_map(StoredHold::of).collect();
        let has_more = holds.len() < open.holds.len() || !open.watches.is_empty();
        Record { format: FORMAT, node: has_more.then(|| redis.node_id().to_owned()), hold, holds }
    };
    let is_recorded = redis.put_ticket(number, json(&record), life).await.is_ok();
    if is_recorded {
        ticket.open.lock().holds.retain(|hold| matches!(hold.home, Home::Memory));
    }
    is_recorded
}

pub(super) async fn finish(
    stores: &Stores,
    number: u128,
    ending: Ending,
) -> Result<(), TicketError> {
    let redis = redis(stores)?;
    // A Redis that is stalled runs a command when it wakes, long after we have said that it failed.
    // Reading first keeps that from taking the record away from the caller's next try.
    Record::read(redis.get_ticket(number).await.map_err(|_| TicketError::StoreFailed)?.as_deref())?;
    let record = Record::read(
        redis.take_ticket(number).await.map_err(|_| TicketError::StoreFailed)?.as_deref(),
    )?;
    for hold in record.holds.iter().filter_map(|hold| hold.restore(stores)) {
        hold.close(stores, Some(ending)).await;
    }
    record.tell_its_node(redis, Word { ticket: number, ending: Some(ending) }).await;
    Ok(())
}

/// Takes each permit again, swaps the record, and gives back whichever of the two the record does not
/// then name. So a finish at any moment in between releases each permit once.
pub(super) async fn renew(
    stores: &Stores,
    number: u128,
    life_after_hold: Micros,
) -> Result<(), TicketError> {
    let redis = redis(stores)?;
    let stored = redis.get_ticket(number).await.map_err(|_| TicketError::StoreFailed)?;
    let mut record = Record::read(stored.as_deref())?;
    let (mut old_ones, mut new_ones, mut result) = (Vec::new(), Vec::new(), Ok(()));
    for stored in &mut record.holds {
        let Some(old) = stored.restore(stores) else { continue };
        match old.renewed(stores).await {
            Ok(Some(new)) => {
                stored.receipt = new.receipt;
                old_ones.push(old);
                new_ones.push(new);
            }
            Ok(None) => {}
            Err(()) if redis.trouble().is_some() => result = Err(TicketError::StoreFailed),
            Err(()) => result = Err(TicketError::Unknown),
        }
    }
    let swapped = redis
        .swap_ticket(
            number,
            stored.unwrap_or_default(),
            json(&record),
            record.hold + life_after_hold,
        )
        .await;
    // If it is not known which the record names, both lapse by themselves.
    let is_swapped = swapped.map_err(|_| TicketError::StoreFailed)?;
    for spare in if is_swapped { old_ones } else { new_ones } {
        spare.close(stores, None).await;
    }
    record.tell_its_node(redis, Word { ticket: number, ending: None }).await;
    result
}

pub(super) async fn read_inbox(stores: Arc<Stores>, desk: Arc<Desk>) {
    let Ok(redis) = redis(&stores) else { return };
    for (age, word) in redis.collect_post().await.unwrap_or_default() {
        let now = stores.clock.now();
        match serde_json::from_slice(&word) {
            Ok(Word { ticket, ending: None }) => drop(desk.renew(ticket, now).await),
            Ok(Word { ticket, ending }) => {
                let Some(entry) = desk.book.lock().remove(ticket) else { continue };
                entry.ticket.close(ending, now.saturating_sub(age)).await;
            }
            Err(_) => {}
        }
    }
}
