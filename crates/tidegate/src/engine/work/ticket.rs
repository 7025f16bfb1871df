//! An admitted request that the limits want to hear the end of.

use std::{fmt, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidegate_core::{MAX_TIME, Micros, control::Sample};

use super::live::{NO_SAMPLE, Watch};
use crate::{
    engine::{
        Loaded,
        plan::{Planned, Role},
        stores::{Answer, Home, Stores},
    },
    policy::limit::{Cost, Count, Kind, Limit},
    store::memory::{Amendment, Fingerprint},
};

/// How a request ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Ending {
    /// `None` if it says nothing of the backend.
    pub(crate) failed: Option<bool>,
    pub(crate) status: Option<u16>,
    pub(crate) cost: Option<u64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_unknown: bool,
}

impl Ending {
    /// It went well.
    pub fn success() -> Self {
        Self { failed: Some(false), ..Self::default() }
    }

    /// The backend failed or timed out.
    pub fn error() -> Self {
        Self { failed: Some(true), ..Self::default() }
    }

    /// It says nothing of the backend, as when it was cancelled before it began.
    pub fn ignore() -> Self {
        Self::default()
    }

    /// Nobody knows how it went. As `ignore`, but a limit with `count` keeps its charge.
    pub fn unknown() -> Self {
        Self { is_unknown: true, ..Self::default() }
    }

    /// It was answered with this HTTP status. A 5xx is an error.
    pub fn status(status: u16) -> Self {
        Self { failed: Some(status >= 500), status: Some(status), ..Self::default() }
    }

    /// Adds the status, for `count`, and leaves the outcome as it is.
    pub fn with_status(self, status: u16) -> Self {
        Self { status: Some(status), ..self }
    }

    /// Corrects the charge to the real cost, up or down, in every rate whose `cost` is not a number.
    pub fn with_cost(self, cost: u64) -> Self {
        Self { cost: Some(cost), ..self }
    }

    fn is_counted_by(self, count: &Count) -> bool {
        match (count, self.status) {
            (Count::Statuses(counted), Some(status)) => counted.contains(&status),
            // An error with no status may well have been one of them.
            _ => self.failed == Some(true) || self.is_unknown,
        }
    }
}

/// A charge that may have to be amended. It names its limit by identity, as the policy may be
/// reloaded before the request ends.
#[derive(Clone)]
pub(super) struct Hold {
    pub(super) limit: Arc<[u8]>,
    pub(super) tier: u32,
    pub(super) role: Role,
    pub(super) key: Fingerprint,
    pub(super) home: Home,
    pub(super) amount: u64,
    pub(super) receipt: Micros,
    /// From the limit's `settle_from`.
    pub(super) real_cost: Option<u64>,
}

impl Hold {
    pub(super) fn new(limit: &Limit, planned: &Planned, answer: &Answer) -> Self {
        let Planned { tier, role, key, cost: amount, .. } = *planned;
        Self {
            limit: limit.identity.clone(),
            tier,
            role,
            key,
            home: answer.home,
            amount,
            receipt: answer.outcome.receipt(),
            real_cost: None,
        }
    }

    /// `None` if its limit is gone, and its counter with it.
    pub(super) fn find<'a>(&self, loaded: &'a Loaded) -> Option<(&'a Limit, Planned)> {
        let position = *loaded.by_identity.get(&self.limit)?;
        let limit = &loaded.policy.limits[position as usize];
        let tier = if (self.tier as usize) < limit.tiers.len() { self.tier } else { 0 };
        Some((limit, Planned::new(position, tier, self.role, self.key, self.amount)))
    }

    /// Releases a permit or corrects a charge. `ending` is `None` if nobody reported one.
    pub(super) async fn close(&self, stores: &Stores, ending: Option<Ending>) {
        let loaded = stores.loaded.load_full();
        let Some((limit, planned)) = self.find(&loaded) else { return };
        let reported =
            ending.and_then(|ending| ending.cost).filter(|_| !matches!(limit.cost, Cost::Fixed(_)));
        let is_permit = matches!(limit.kind, Kind::Concurrency(_));
        let owed = match (&limit.count, ending) {
            _ if is_permit => 0,
            (Some(count), Some(ending)) if !ending.is_counted_by(count) => 0,
            _ => self.real_cost.or(reported).unwrap_or(self.amount),
        };
        let amendment = match owed.checked_sub(self.amount) {
            Some(0) => return,
            Some(more) => Amendment::Force(more),
            None => Amendment::Refund { amount: self.amount - owed, receipt: self.receipt },
        };
        stores.amend_eventually(&loaded, &planned, self.home, amendment, is_permit).await;
        stores.lines.call_head(self.key);
    }

    /// For a permit, takes it again from now, and returns that. One of the two must then be closed.
    /// `Err` if it has lapsed, or Redis cannot be reached.
    pub(super) async fn renewed(&self, stores: &Stores) -> Result<Option<Self>, ()> {
        let loaded = stores.loaded.load_full();
        let Some((limit, planned)) =
            self.find(&loaded).filter(|(limit, _)| matches!(limit.kind, Kind::Concurrency(_)))
        else {
            return Ok(None);
        };
        let receipt = stores
            .amend(&loaded, &planned, self.home, Amendment::Force(self.amount))
            .await
            .ok_or(())?
            .receipt();
        let renewed = Self { receipt, ..self.clone() };
        if receipt.min(MAX_TIME) >= self.receipt + limit.hold() {
            renewed.close(stores, None).await;
            return Err(());
        }
        Ok(Some(renewed))
    }
}

/// Holds an admitted request's permits, and reports how it ends.
///
/// [`finish`](Self::finish) it when the work is over. Dropping it also releases the permits; that
/// counts as an error during a panic, and otherwise as an end that was never reported, unless the
/// backend had [answered](Self::answered).
#[must_use = "dropping a ticket releases its permits"]
pub struct Ticket {
    pub(super) stores: Arc<Stores>,
    pub(super) open: Mutex<Open>,
}

#[derive(Default)]
pub(super) struct Open {
    pub(super) holds: Vec<Hold>,
    pub(super) watches: Vec<Watch>,
    answer: Option<Ending>,
    /// How long the backend took to begin an answer whose outcome comes only at its end.
    first_byte: Option<Micros>,
    /// When the backend could begin. `None` while it is the client that is being waited for.
    starts: Option<Micros>,
}

impl Open {
    fn sample(&self, ending: Option<Ending>, at: Micros) -> Sample {
        Sample {
            latency: at.saturating_sub(self.starts.unwrap_or(at)),
            failed: ending.and_then(|ending| ending.failed),
        }
    }
}

impl Ticket {
    pub(super) fn new(
        stores: Arc<Stores>,
        holds: Vec<Hold>,
        watches: Vec<Watch>,
        starts: Micros,
    ) -> Self {
        Self {
            stores,
            open: Mutex::new(Open {
                holds,
                watches,
                answer: None,
                first_byte: None,
                starts: Some(starts),
            }),
        }
    }

    pub(super) fn is_spent(&self) -> bool {
        let open = self.open.lock();
        open.holds.is_empty() && open.watches.is_empty()
    }

    /// Says whether the work is held up by its client, as by an upload. Latency counts from the last
    /// `false`, and a request that ends while it is `true` says nothing of the backend.
    pub fn waits_for_client(&self, waits: bool) {
        self.open.lock().starts = (!waits).then(|| self.stores.clock.now());
    }

    /// The backend has begun its response. Breakers and `adapt` take their latency from here, and the
    /// permits stay held, so call it before streaming a long body.
    pub fn answered(&self, ending: Ending) {
        let (mut open, now) = (self.open.lock(), self.stores.clock.now());
        open.answer = Some(ending);
        let sample = open.sample(Some(ending), now);
        open.watches.iter_mut().for_each(|watch| watch.hear(sample, &self.stores.reports, now));
    }

    /// As [`answered`](Self::answered), for a response that may yet turn out to be an error.
    #[cfg(feature = "tower")]
    pub(crate) fn answered_for_now(&self, ending: Ending) {
        let mut open = self.open.lock();
        (open.answer, open.first_byte) =
            (Some(ending), Some(open.sample(None, self.stores.clock.now()).latency));
    }

    /// Takes the real cost for each limit with `settle_from`, from a response's headers or trailers.
    pub fn settle_from<'a>(&self, header: impl Fn(&str) -> Option<&'a str>) {
        let loaded = self.stores.loaded.load();
        for hold in &mut self.open.lock().holds {
            let written =
                hold.find(&loaded).and_then(|(limit, _)| header(limit.settle_from.as_ref()?));
            hold.real_cost = written.and_then(crate::parse_cost).or(hold.real_cost);
        }
    }

    /// How long its permits last unless [renewed](Self::renew). `None` if it holds none.
    pub fn hold(&self) -> Option<Duration> {
        let loaded = self.stores.loaded.load();
        let holds = self.open.lock();
        let limits =
            holds.holds.iter().filter_map(|hold| hold.find(&loaded)).map(|(limit, _)| limit);
        limits
            .filter(|limit| matches!(limit.kind, Kind::Concurrency(_)))
            .map(Limit::hold)
            .min()
            .map(Duration::from_micros)
    }

    /// Holds its permits for another [`hold`](Self::hold). False if one had lapsed already, or Redis
    /// cannot be reached. If this is dropped half way, a permit may stay taken until it lapses.
    pub async fn renew(&self) -> bool {
        let (holds, mut all_held) = (self.open.lock().holds.clone(), true);
        for (nth, old) in holds.into_iter().enumerate() {
            match old.renewed(&self.stores).await {
                Ok(Some(new)) => {
                    // It may have been finished, or renewed by another call, meanwhile.
                    let spare = match self
                        .open
                        .lock()
                        .holds
                        .get_mut(nth)
                        .filter(|held| held.receipt == old.receipt)
                    {
                        Some(held) => std::mem::replace(held, new),
                        None => new,
                    };
                    spare.close(&self.stores, None).await;
                }
                Ok(None) => {}
                Err(()) => all_held = false,
            }
        }
        all_held
    }

    /// Releases the permits and corrects the charges. Only the first call does anything. With Redis it
    /// returns at once, and the work is done in the background.
    pub fn finish(&self, ending: Ending) {
        self.finish_in_background(Some(ending));
    }

    /// As [`finish`](Self::finish), but ready only when Redis has been told.
    pub async fn finished(&self, ending: Ending) {
        self.close(Some(ending), self.stores.clock.now()).await;
    }

    /// Ends it as dropping it would, for one that is shared.
    pub fn release(&self) {
        let answer = self.open.lock().answer;
        self.finish_in_background(if std::thread::panicking() {
            Some(Ending::error())
        } else {
            answer
        });
    }

    fn finish_in_background(&self, ending: Option<Ending>) {
        self.stores.see_through(Box::pin(self.close(ending, self.stores.clock.now())));
    }

    pub(super) fn close(
        &self,
        ending: Option<Ending>,
        ended: Micros,
    ) -> impl Future<Output = ()> + Send + use<> {
        let (open, stores) = (std::mem::take(&mut *self.open.lock()), self.stores.clone());
        let sample = if open.starts.is_some() { open.sample(ending, ended) } else { NO_SAMPLE };
        let Open { holds, mut watches, first_byte, .. } = open;
        if let Some(latency) = first_byte {
            let heard = Sample { latency, failed: ending.and_then(|ending| ending.failed) };
            watches
                .iter_mut()
                .for_each(|watch| watch.hear(heard, &stores.reports, stores.clock.now()));
        }
        watches
            .into_iter()
            .for_each(|watch| watch.end(sample, &stores.reports, stores.clock.now()));
        async move {
            for hold in holds {
                hold.close(&stores, ending).await;
            }
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if !self.is_spent() {
            self.release();
        }
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Ticket").finish_non_exhaustive()
    }
}
