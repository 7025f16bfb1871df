//! One counter's queue: start-time fair queueing, with a lane for each tenant that waits.
//!
//! The lane whose tenant has had the least goes next. A request is counted at an estimate when it starts, and corrected
//! when it ends. A tenant that comes back is lifted to where the others have got to, so idleness earns nothing.
//! Without `fair_by` everyone is one tenant, and the queue is first come first served.

use std::{collections::BTreeSet, task::Waker};

use foldhash::HashMap;
use tidegate_core::{Micros, SECOND};

use super::{
    Claim, Room, Tenant, Turn,
    lane::{Lane, VirtualTime, weighted},
};

/// A tenant that comes back starts this many usual requests before the others, so that its small bursts do not wait
/// for a whole round of them.
const HEAD_START: f64 = 4.0;
/// No request counts as more than so many usual ones, or the end of one stream would shut its tenant out for long.
const DEAREST: f64 = 1_000.0;
/// Under overload, a request waits for as long as one usually runs, but at least this long.
const SHORTEST_TARGET: Micros = SECOND / 10;
/// How many requests fit in the queue that `fair_by` implies.
const SHORT_QUEUE: u64 = 1_000;
const FORGET_AFTER: Micros = 10 * SECOND;
/// Lanes with no request are kept for what their tenants owe: this many, and four for each waiter.
const SPARE_LANES: usize = 256;

impl Room {
    pub(super) fn size(self) -> u64 {
        match self {
            Self::Cost(most) => most,
            Self::Short => SHORT_QUEUE,
        }
    }

    pub(super) fn taken_by(self, claim: &Claim) -> u64 {
        if self == Self::Short { 1 } else { claim.cost.max(1) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct LaneId {
    is_low: bool,
    tenant: u64,
}

impl Claim {
    fn lane(&self) -> LaneId {
        LaneId { is_low: self.is_low, tenant: self.tenant.map_or(0, |tenant| tenant.id) }
    }

    fn weight(&self) -> u32 {
        self.tenant.map_or(Tenant::USUAL_WEIGHT, |tenant| tenant.weight)
    }
}

/// The least goes next.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_low: bool,
    served: VirtualTime,
    arrival: u64,
    lane: LaneId,
}

/// The greatest makes way first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Length {
    is_low: bool,
    size: VirtualTime,
    lane: LaneId,
}

/// What a request was counted at when it started.
#[derive(Clone, Copy)]
pub(super) struct Advance {
    queue: u64,
    pub(super) at: Micros,
    estimate: f64,
}

#[derive(Default)]
pub(super) struct Queue {
    /// Tells it from an earlier queue for the same counter.
    id: u64,
    lanes: HashMap<LaneId, Lane>,
    /// These two list the lanes that have waiters.
    ranks: BTreeSet<Rank>,
    lengths: BTreeSet<Length>,
    waiters: usize,
    size: u64,
    /// The arrival of the waiter that was last woken as the head.
    head: Option<u64>,
    /// How far the lanes that were served had got: those that a reserve is kept for, and the rest.
    clocks: [VirtualTime; 2],
    /// A moving average of what requests cost, which for permits is the time that they are held.
    usual_cost: Option<f64>,
    is_timed: bool,
    /// For a fair queue that is worth keeping while it is empty, when it last had a waiter.
    last_contended: Option<Micros>,
    lanes_after_sweep: usize,
}

impl Queue {
    pub(super) fn new(id: u64) -> Self {
        Self { id, ..Self::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.waiters
    }

    pub(super) fn is_needed(&self) -> bool {
        self.waiters > 0 || self.last_contended.is_some()
    }

    fn usual_cost(&self) -> f64 {
        self.usual_cost.unwrap_or(1.0)
    }

    /// How long a request should wait under overload.
    fn target(&self) -> Micros {
        let usual_hold = if self.is_timed { self.usual_cost() as Micros } else { 0 };
        usual_hold.clamp(SHORTEST_TARGET, 3_600 * SECOND)
    }

    /// Every change to a lane goes through here, which keeps the lists and the counts.
    fn change<T>(&mut self, id: LaneId, act: impl FnOnce(&mut Lane) -> T) -> T {
        let entries = |lane: &Lane| {
            let rank = Rank {
                is_low: id.is_low,
                served: lane.served,
                arrival: lane.first_arrival()?,
                lane: id,
            };
            Some((
                rank,
                Length {
                    is_low: id.is_low,
                    size: weighted(lane.size as f64, lane.weight),
                    lane: id,
                },
            ))
        };
        let lane = self.lanes.entry(id).or_default();
        if let Some((rank, length)) = entries(lane) {
            self.ranks.remove(&rank);
            self.lengths.remove(&length);
        }
        self.waiters -= lane.places.len();
        self.size -= lane.size;
        let result = act(lane);
        self.waiters += lane.places.len();
        self.size += lane.size;
        if let Some((rank, length)) = entries(lane) {
            self.ranks.insert(rank);
            self.lengths.insert(length);
        }
        result
    }

    /// What a claim's tenant counts as having had.
    fn served(&self, claim: &Claim) -> VirtualTime {
        let floor = self.clocks[usize::from(claim.is_low)]
            - weighted(HEAD_START * self.usual_cost(), claim.weight());
        match self.lanes.get(&claim.lane()) {
            Some(lane) if !lane.places.is_empty() => lane.served,
            Some(lane) => lane.served.max(floor),
            None => floor,
        }
    }

    pub(super) fn has_anyone_before(&self, claim: &Claim) -> bool {
        let rank = Rank {
            is_low: claim.is_low,
            served: self.served(claim),
            arrival: claim.arrival,
            lane: claim.lane(),
        };
        self.ranks.first().is_some_and(|first| *first < rank)
    }

    /// The lanes that have to make way for a claim, longest first: those that a reserve is not kept for, if it is
    /// kept for this one, and those that are longer than its own would be.
    fn longer_lanes(&self, claim: &Claim, room: Room) -> impl Iterator<Item = LaneId> {
        let size = self
            .lanes
            .get(&claim.lane())
            .map_or(0, |lane| lane.size)
            .saturating_add(room.taken_by(claim));
        let (own, lane) = ((claim.is_low, weighted(size as f64, claim.weight())), claim.lane());
        let longer =
            self.lengths.iter().rev().take_while(move |other| (other.is_low, other.size) > own);
        longer.map(|other| other.lane).filter(move |other| *other != lane)
    }

    fn excess(&self, claim: &Claim, room: Room) -> u64 {
        self.size.saturating_add(room.taken_by(claim)).saturating_sub(room.size())
    }

    pub(super) fn has_room(&self, claim: &Claim, room: Room) -> bool {
        let mut excess = self.excess(claim, room);
        let mut sizes = self
            .longer_lanes(claim, room)
            .filter_map(|id| self.lanes.get(&id))
            .map(|lane| lane.size);
        while excess > 0 {
            let Some(size) = sizes.next() else { return false };
            excess = excess.saturating_sub(size);
        }
        true
    }

    /// False if there is no room.
    pub(super) fn join(&mut self, claim: &Claim, room: Room, now: Micros) -> bool {
        self.is_timed = claim.is_timed;
        self.last_contended = claim.tenant.map(|_| now);
        self.sweep();
        let (target, served, has_room) =
            (self.target(), self.served(claim), self.has_room(claim, room));
        self.change(claim.lane(), |lane| {
            (lane.served, lane.weight) = (served, claim.weight());
            if !has_room || room == Room::Short && lane.stale(target, now).is_some() {
                lane.overload.note_loss(target, now);
            }
            // Only an arrival pushes the stale out, so the queue that a burst leaves is served to its end.
            while lane.overload.is_lasting(target, now)
                && let Some(arrival) = lane.stale(target, now)
            {
                lane.push_out(arrival, target, now);
            }
        });
        while has_room && self.excess(claim, room) > 0 {
            let Some(longest) = self.longer_lanes(claim, room).next() else { return false };
            self.change(longest, |lane| {
                if let Some(&newest) = lane.places.keys().next_back() {
                    lane.push_out(newest, target, now);
                }
            });
        }
        if has_room {
            self.change(claim.lane(), |lane| lane.insert(claim.arrival, room.taken_by(claim), now));
        }
        has_room
    }

    /// False if it was not there any more.
    pub(super) fn leave(&mut self, claim: &Claim) -> bool {
        if self.head == Some(claim.arrival) {
            self.head = None;
        }
        self.lanes.contains_key(&claim.lane())
            && self.change(claim.lane(), |lane| lane.remove(claim.arrival).is_some())
    }

    pub(super) fn give_up(&mut self, claim: &Claim, now: Micros) {
        let target = self.target();
        if self.leave(claim) {
            self.change(claim.lane(), |lane| lane.overload.note_loss(target, now));
        }
    }

    pub(super) fn turn(&mut self, claim: &Claim, waker: &Waker) -> Turn {
        let lane = self.lanes.get_mut(&claim.lane());
        let Some(place) = lane.and_then(|lane| lane.places.get_mut(&claim.arrival)) else {
            return Turn::PushedOut;
        };
        if std::mem::take(&mut place.is_woken) {
            return Turn::Woken;
        }
        place.waker = Some(waker.clone());
        Turn::NotYet { is_head: self.head == Some(claim.arrival) }
    }

    pub(super) fn wake_head(&mut self) {
        let Some(first) = self.ranks.first() else { return };
        if let Some(place) =
            self.lanes.get_mut(&first.lane).and_then(|lane| lane.places.get_mut(&first.arrival))
        {
            place.wake();
        }
    }

    /// A permit may have come free since the new head last tried.
    pub(super) fn wake_new_head(&mut self) {
        let head = self.ranks.first().map(|first| first.arrival);
        if std::mem::replace(&mut self.head, head) != head {
            self.wake_head();
        }
    }

    /// Counts a request that starts, and takes it out of the queue if it waited.
    pub(super) fn serve(&mut self, claim: &Claim, now: Micros) -> Advance {
        if self.waiters > 0 {
            self.last_contended = claim.tenant.map(|_| now);
        }
        self.last_contended.take_if(|at| now.saturating_sub(*at) > FORGET_AFTER);
        self.sweep();
        let (served, usual, dearest) = (self.served(claim), self.usual_cost(), self.dearest());
        let clock = &mut self.clocks[usize::from(claim.is_low)];
        *clock = served.max(*clock);
        let estimate = self.change(claim.lane(), |lane| {
            let cost = claim.cost as f64;
            let estimate = if claim.is_timed {
                (cost * lane.expected_hold(usual, now)).min(dearest)
            } else {
                cost
            };
            lane.remove(claim.arrival);
            lane.start(now);
            (lane.served, lane.weight) =
                (served + weighted(estimate, claim.weight()), claim.weight());
            estimate
        });
        if !claim.is_timed {
            self.note_cost(estimate);
        }
        Advance { queue: self.id, at: now, estimate }
    }

    fn dearest(&self) -> f64 {
        self.usual_cost.map_or(f64::MAX, |usual| DEAREST * usual)
    }

    fn note_cost(&mut self, cost: f64) {
        let cost = cost.min(self.dearest()).max(1.0);
        self.usual_cost = Some(self.usual_cost.map_or(cost, |usual| usual + (cost - usual) / 32.0));
    }

    /// Corrects what a request was counted at, if its real cost is known.
    pub(super) fn settle(&mut self, claim: &Claim, advance: Advance, real_cost: Option<u64>) {
        if advance.queue != self.id {
            return;
        }
        let most = self.dearest().max(advance.estimate);
        let cost = real_cost.map_or(advance.estimate, |cost| (cost as f64).min(most));
        let held = real_cost.filter(|_| claim.is_timed).map(|_| cost / claim.cost.max(1) as f64);
        self.change(claim.lane(), |lane| {
            lane.end(advance.at, held);
            lane.served += weighted(cost - advance.estimate, claim.weight());
        });
        if let Some(held) = held {
            self.note_cost(held);
        }
    }

    /// Forgets the tenants that have no request here and owe least, so that memory follows the requests.
    fn sweep(&mut self) {
        if self.lanes.len() < 2 * self.lanes_after_sweep.max(SPARE_LANES) {
            return;
        }
        let is_idle = |lane: &Lane| lane.places.is_empty() && lane.running == 0;
        let debt = |id: &LaneId, lane: &Lane| lane.served - self.clocks[usize::from(id.is_low)];
        let idle = self.lanes.iter().filter(|(_, lane)| is_idle(lane));
        let mut debts: Vec<_> = idle.map(|(id, lane)| (debt(id, lane), *id)).collect();
        debts.sort_unstable();
        for (_, id) in &debts[..debts.len().saturating_sub(SPARE_LANES + 4 * self.waiters)] {
            self.lanes.remove(id);
        }
        self.lanes_after_sweep = self.lanes.len();
    }
}
