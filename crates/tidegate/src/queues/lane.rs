//! One tenant's waiters in order of arrival, and what that tenant has had.

use std::{collections::BTreeMap, task::Waker};

use tidegate_core::Micros;

use super::{Tenant, overload::Overload};

/// Overload leaves a lane this many waiters, so that a tenant whose turns are far apart does not lose them.
const SHORTEST_LANE: usize = 4;

/// Cost divided by weight.
pub(super) type VirtualTime = i128;

pub(super) fn weighted(cost: f64, weight: u32) -> VirtualTime {
    (cost * 1e6 / f64::from(weight)) as VirtualTime
}

pub(super) struct Place {
    /// How much of the queue's room it takes.
    size: u64,
    pub(super) since: Micros,
    pub(super) is_woken: bool,
    pub(super) waker: Option<Waker>,
}

impl Place {
    pub(super) fn wake(&mut self) {
        self.is_woken = true;
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

pub(super) struct Lane {
    /// By arrival.
    pub(super) places: BTreeMap<u64, Place>,
    pub(super) size: u64,
    pub(super) weight: u32,
    /// What the tenant has had. The lane with the least goes next.
    pub(super) served: VirtualTime,
    pub(super) overload: Overload,
    /// How long its requests have lately held a permit.
    usual_hold: Option<f64>,
    pub(super) running: u64,
    sum_of_starts: u128,
}

impl Default for Lane {
    fn default() -> Self {
        Self {
            places: BTreeMap::new(),
            size: 0,
            weight: Tenant::USUAL_WEIGHT,
            served: VirtualTime::MIN,
            overload: Overload::default(),
            usual_hold: None,
            running: 0,
            sum_of_starts: 0,
        }
    }
}

impl Lane {
    pub(super) fn first_arrival(&self) -> Option<u64> {
        self.places.keys().next().copied()
    }

    pub(super) fn insert(&mut self, arrival: u64, size: u64, now: Micros) {
        self.size += size;
        self.places.insert(arrival, Place { size, since: now, is_woken: false, waker: None });
    }

    pub(super) fn remove(&mut self, arrival: u64) -> Option<Place> {
        self.places.remove(&arrival).inspect(|place| self.size -= place.size)
    }

    pub(super) fn push_out(&mut self, arrival: u64, target: Micros, now: Micros) {
        if let Some(mut place) = self.remove(arrival) {
            place.wake();
            self.overload.note_loss(target, now);
        }
    }

    /// The oldest waiter, if it has waited longer than the target and the lane can spare it.
    pub(super) fn stale(&self, target: Micros, now: Micros) -> Option<u64> {
        let (&arrival, place) = self.places.first_key_value()?;
        (self.places.len() > SHORTEST_LANE && now.saturating_sub(place.since) > target)
            .then_some(arrival)
    }

    /// How long its next request will hold a permit. Those that are still running count, or a tenant with long
    /// requests would take every permit before the first of them had shown how long they are.
    pub(super) fn expected_hold(&self, of_others: f64, now: Micros) -> f64 {
        let mean_start = self
            .sum_of_starts
            .checked_div(self.running.into())
            .map_or(now, |start| start as Micros);
        self.usual_hold.unwrap_or(of_others).max(now.saturating_sub(mean_start) as f64)
    }

    pub(super) fn start(&mut self, now: Micros) {
        self.running += 1;
        self.sum_of_starts += u128::from(now);
        self.overload.note_served();
    }

    pub(super) fn end(&mut self, started: Micros, held: Option<f64>) {
        self.running = self.running.saturating_sub(1);
        self.sum_of_starts = self.sum_of_starts.saturating_sub(started.into());
        if let Some(held) = held {
            self.usual_hold =
                Some(self.usual_hold.map_or(held, |usual| usual + (held - usual) / 4.0));
        }
    }
}
