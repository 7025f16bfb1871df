//! One counter's queue: start-time fair queueing, with a lane for each tenant that waits.
//!
//! The lane whose tenant has had the least goes next. A request is counted at an estimate when it starts, and corrected
//! when it ends. A tenant that comes back is lifted to where the others have got to, so idleness earns nothing.
//! Without `fair_by` everyone is one tenant, and the queue is first come first served.

use std::{
    collections::{BTreeSet, HashMap},
    task::Waker,
};

use tidegate_core::{Micros, SECOND};

use super::{
    Claim, Room, Tenant, Turn,
    accounts::{Accounts, Estimate},
    lane::{Lane, VirtualTime, weighted},
};

/// Under overload, a request waits for as long as one usually runs, but at least this long.
const SHORTEST_TARGET: Micros = SECOND / 10;
/// How many requests fit in a fair queue whose policy gives no size.
const USUAL_LENGTH: u64 = 1_000;
const FORGET_AFTER: Micros = 10 * SECOND;
/// Lanes with no request are kept for what their tenants owe: this many, and four for each waiter.
const SPARE_LANES: usize = 256;

impl Room {
    pub(super) fn size(self) -> u64 {
        match self {
            Self::Cost(most) => most,
            Self::Usual | Self::Short => USUAL_LENGTH,
        }
    }

    pub(super) fn taken_by(self, claim: &Claim) -> u64 {
        if let Self::Cost(_) = self { claim.cost.max(1) } else { 1 }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct LaneId {
    is_ordinary: bool,
    tenant: u64,
}

impl Claim {
    fn lane(&self) -> LaneId {
        LaneId { is_ordinary: self.is_ordinary, tenant: self.tenant.map_or(0, |tenant| tenant.id) }
    }

    fn weight(&self) -> u32 {
        self.tenant.map_or(Tenant::USUAL_WEIGHT, |tenant| tenant.weight)
    }
}

/// The least goes next.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_ordinary: bool,
    served: VirtualTime,
    arrival: u64,
    lane: LaneId,
}

/// The greatest makes way first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Length {
    is_ordinary: bool,
    /// The lane's size divided by its weight.
    size: i128,
    lane: LaneId,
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
    accounts: Accounts,
    /// For a fair queue that is worth keeping while it is empty, when it last had a waiter.
    last_contended: Option<Micros>,
    last_served: Micros,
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

    /// Stops keeping a queue that has been empty for long.
    pub(super) fn forget_if_idle(&mut self, now: Micros) {
        self.last_contended
            .take_if(|at| self.waiters == 0 && now.saturating_sub(*at) > FORGET_AFTER);
    }

    /// How long a request should wait under overload.
    fn target(&self) -> Micros {
        self.accounts.usual_hold().clamp(SHORTEST_TARGET, 3_600 * SECOND)
    }

    /// Every change to a lane goes through here, which keeps the lists and the counts.
    fn change<T>(&mut self, id: LaneId, act: impl FnOnce(&mut Lane) -> T) -> T {
        let entries = |lane: &Lane| {
            let rank = Rank {
                is_ordinary: id.is_ordinary,
                served: lane.served,
                arrival: lane.first_arrival()?,
                lane: id,
            };
            Some((
                rank,
                Length {
                    is_ordinary: id.is_ordinary,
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
        let floor = self.accounts.floor(claim);
        match self.lanes.get(&claim.lane()) {
            Some(lane) if !lane.places.is_empty() => lane.served,
            Some(lane) => lane.served.max(floor),
            None => floor,
        }
    }

    pub(super) fn has_anyone_before(&self, claim: &Claim) -> bool {
        let rank = Rank {
            is_ordinary: claim.is_ordinary,
            served: self.served(claim),
            arrival: claim.arrival,
            lane: claim.lane(),
        };
        self.ranks.first().is_some_and(|first| *first < rank)
    }

    /// The lanes that have to make way for a claim, longest first, each with how much of it has to. A lane gives up what
    /// makes it longer than the claim's own would be, and an ordinary lane gives up everything to a reserved claim.
    fn longer_lanes(&self, claim: &Claim, room: Room) -> impl Iterator<Item = (LaneId, u64)> {
        let size = self
            .lanes
            .get(&claim.lane())
            .map_or(0, |lane| lane.size)
            .saturating_add(room.taken_by(claim));
        let (own, weight) = (claim.lane(), claim.weight());
        let length = (own.is_ordinary, weighted(size as f64, weight));
        let longer = self
            .lengths
            .iter()
            .rev()
            .take_while(move |other| (other.is_ordinary, other.size) > length);
        longer.filter(move |other| other.lane != own).filter_map(move |other| {
            let lane = self.lanes.get(&other.lane)?;
            let kept = if other.is_ordinary == own.is_ordinary {
                size.saturating_mul(lane.weight.into()) / u64::from(weight)
            } else {
                0
            };
            Some((other.lane, lane.size.saturating_sub(kept)))
        })
    }

    fn excess(&self, claim: &Claim, room: Room) -> u64 {
        self.size.saturating_add(room.taken_by(claim)).saturating_sub(room.size())
    }

    pub(super) fn has_room(&self, claim: &Claim, room: Room) -> bool {
        let mut excess = self.excess(claim, room);
        let mut sizes = self.longer_lanes(claim, room).map(|(_, size)| size);
        while excess > 0 {
            let Some(size) = sizes.next() else { return false };
            excess = excess.saturating_sub(size);
        }
        true
    }

    /// False if there is no room.
    pub(super) fn join(&mut self, claim: &Claim, room: Room, now: Micros) -> bool {
        self.last_contended = claim.tenant.map(|_| now);
        self.sweep();
        let (target, served, has_room) =
            (self.target(), self.served(claim), self.has_room(claim, room));
        // While nobody is served, a long wait does not show that a tenant wants more than its share.
        let counts_stale = room == Room::Short && now.saturating_sub(self.last_served) <= target;
        self.change(claim.lane(), |lane| {
            (lane.served, lane.weight) = (served, claim.weight());
            // A short queue counts a stale waiter as lost already.
            if !has_room || counts_stale && lane.stale(target, now).is_some() {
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
            let Some((longest, _)) = self.longer_lanes(claim, room).next() else { return false };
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

    pub(super) fn leave(&mut self, claim: &Claim) {
        if self.head == Some(claim.arrival) {
            self.head = None;
        }
        if self.lanes.contains_key(&claim.lane()) {
            self.change(claim.lane(), |lane| lane.remove(claim.arrival));
        }
    }

    pub(super) fn give_up(&mut self, claim: &Claim, now: Micros) {
        let (target, was_head) = (self.target(), self.head == Some(claim.arrival));
        if !self.lanes.contains_key(&claim.lane()) {
            return;
        }
        self.change(claim.lane(), |lane| {
            let Some(place) = lane.remove(claim.arrival) else { return };
            lane.overload.note_loss(target, now);
            // A head that wants many permits keeps them idle while it gathers them, and its tenant pays for that.
            if was_head && claim.is_for_permits {
                let idled = claim.cost.saturating_sub(1) as f64
                    * now.saturating_sub(place.since) as f64
                    / 2.0;
                lane.served += weighted(idled, claim.weight());
            }
        });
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
    pub(super) fn serve(&mut self, claim: &Claim, now: Micros) -> Estimate {
        if self.waiters > 0 {
            self.last_contended = claim.tenant.map(|_| now);
        }
        self.forget_if_idle(now);
        self.sweep();
        self.last_served = now;
        let served = self.served(claim);
        let cost = self.accounts.start(
            claim,
            self.lanes.get(&claim.lane()),
            served,
            self.ranks.len(),
            now,
        );
        self.change(claim.lane(), |lane| {
            lane.remove(claim.arrival);
            lane.start(now);
            (lane.served, lane.weight) = (served + weighted(cost, claim.weight()), claim.weight());
        });
        Estimate { queue: self.id, at: now, cost }
    }

    /// Corrects what a request was counted at. `used` is its settled cost, or the time for which it held its permits.
    pub(super) fn settle(&mut self, claim: &Claim, estimate: Estimate, used: Option<u64>) {
        if estimate.queue != self.id {
            return;
        }
        let cost = used.map_or(estimate.cost, |used| self.accounts.end(claim, used));
        let held = used.filter(|_| claim.is_for_permits).map(|_| cost / claim.cost.max(1) as f64);
        // The others have been lifted by an estimate that was far too high. A full refund would put this tenant
        // before all of them for as long.
        let least = self.accounts.floor(claim) - weighted(cost, claim.weight());
        self.change(claim.lane(), |lane| {
            lane.end(estimate.at, held);
            let corrected = lane.served + weighted(cost - estimate.cost, claim.weight());
            lane.served = corrected.max(least.min(lane.served));
        });
    }

    /// Forgets the tenants that have no request here and owe least, so that memory follows the requests.
    fn sweep(&mut self) {
        if self.lanes.len() < 2 * self.lanes_after_sweep.max(SPARE_LANES) {
            return;
        }
        let is_idle = |lane: &Lane| lane.places.is_empty() && lane.running == 0;
        let debt = |id: &LaneId, lane: &Lane| lane.served - self.accounts.clock(id.is_ordinary);
        let idle = self.lanes.iter().filter(|(_, lane)| is_idle(lane));
        let mut debts: Vec<_> = idle.map(|(id, lane)| (debt(id, lane), *id)).collect();
        debts.sort_unstable();
        for (_, id) in &debts[..debts.len().saturating_sub(SPARE_LANES + 4 * self.waiters)] {
            self.lanes.remove(id);
        }
        self.lanes_after_sweep = self.lanes.len();
    }
}
