//! Every client of one limit: its peak, and how often it was refused.
//!
//! A log may hold any number of clients. Past a bound, an idle one is kept only if it is among the worst hit,
//! or in a sample chosen by its id. The sample only ever narrows, so those in it were never forgotten, and each
//! stands for a known number of others.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    rc::Rc,
};

use foldhash::HashMap;
use tidegate::operate::LimitPart;

/// How many idle clients are kept as the sample, and for their own sake.
const SAMPLED: usize = 100_000;
const NOTABLE: usize = 10_000;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Harm {
    Refused,
    Delayed,
}

#[derive(Default)]
pub(super) struct Census {
    clients: HashMap<u64, Client>,
    /// One client in two to this power is in the sample.
    narrowing: u32,
    /// How many there were after the last sweep.
    kept: usize,
    highest_peak: u32,
    has_forgotten_harm: bool,
}

#[derive(Default)]
pub(super) struct Client {
    period_ends: u64,
    in_period: u32,
    /// The most that it asked for in one period of its rate, and what that rate allows.
    pub(super) peak: u32,
    pub(super) allowed: u32,
    pub(super) requests: u32,
    pub(super) named: Option<Box<Named>>,
}

/// Finding a name takes longer than deciding a request, so only a client that may be listed gets one.
pub(super) struct Named {
    pub(super) name: Rc<str>,
    pub(super) refused: u64,
    pub(super) delayed: u64,
    pub(super) harmed_between: Option<(u64, u64)>,
}

impl Client {
    fn name(&mut self, name: impl FnOnce() -> Rc<str>) -> &mut Named {
        self.named.get_or_insert_with(|| {
            Box::new(Named { name: name(), refused: 0, delayed: 0, harmed_between: None })
        })
    }

    fn suffer(&mut self, harm: Harm, time: u64, name: impl FnOnce() -> Rc<str>) -> Rc<str> {
        let named = self.name(name);
        *(if harm == Harm::Refused { &mut named.refused } else { &mut named.delayed }) += 1;
        named.harmed_between = Some((named.harmed_between.map_or(time, |(first, _)| first), time));
        named.name.clone()
    }

    /// Refusals, then delays.
    pub(super) fn harm(&self) -> (u64, u64) {
        self.named.as_ref().map_or((0, 0), |named| (named.refused, named.delayed))
    }
}

impl Census {
    /// Returns the client's name, if it was harmed.
    #[inline]
    pub(super) fn note(
        &mut self,
        id: u64,
        time: u64,
        part: &LimitPart,
        harm: Option<Harm>,
        name: impl Fn() -> Rc<str>,
    ) -> Option<Rc<str>> {
        self.sweep_if_due(time);
        let is_early = self.clients.len() < 100;
        let client = self.clients.entry(id).or_default();
        client.requests = client.requests.saturating_add(1);
        if let Some(rate) = part.rate {
            if time >= client.period_ends {
                (client.period_ends, client.in_period) =
                    ((time / rate.period() + 1) * rate.period(), 0);
            }
            client.in_period =
                client.in_period.saturating_add(part.cost.try_into().unwrap_or(u32::MAX));
            if client.in_period > client.peak {
                (client.peak, client.allowed) =
                    (client.in_period, rate.count().try_into().unwrap_or(u32::MAX));
                self.highest_peak = self.highest_peak.max(client.peak);
                if client.peak > self.highest_peak / 4 && (client.peak > 2 || is_early) {
                    client.name(&name);
                }
            }
        }
        Some(client.suffer(harm?, time, name))
    }

    pub(super) fn harm_by_name(&mut self, name: Rc<str>, time: u64, harm: Harm) -> Option<Rc<str>> {
        self.sweep_if_due(time);
        let id = BuildHasherDefault::<DefaultHasher>::default().hash_one(&name);
        Some(self.clients.entry(id).or_default().suffer(harm, time, || name))
    }

    fn is_sampled(narrowing: u32, id: u64) -> bool {
        id.trailing_zeros() >= narrowing
    }

    #[inline]
    fn sweep_if_due(&mut self, now: u64) {
        if self.clients.len() >= (2 * self.kept).max(SAMPLED + NOTABLE) {
            self.sweep(now);
        }
    }

    #[cold]
    fn sweep(&mut self, now: u64) {
        let idle = || self.clients.iter().filter(|(_, client)| client.period_ends <= now);
        while idle().filter(|(id, _)| Self::is_sampled(self.narrowing, **id)).count() > SAMPLED {
            self.narrowing += 1;
        }
        let weight = |id: &u64, client: &Client| (client.harm(), client.peak, *id);
        let mut named: Vec<_> = idle()
            .filter(|(_, client)| client.named.is_some())
            .map(|(id, client)| Reverse(weight(id, client)))
            .collect();
        let too_slight = (named.len() > NOTABLE).then(|| named.select_nth_unstable(NOTABLE).1.0);
        self.clients.retain(|id, client| {
            let is_notable = client.named.is_some() && Some(weight(id, client)) > too_slight;
            let is_kept =
                client.period_ends > now || Self::is_sampled(self.narrowing, *id) || is_notable;
            self.has_forgotten_harm |= !is_kept && client.harm() != (0, 0);
            is_kept
        });
        self.kept = self.clients.len();
    }

    pub(super) fn is_estimate(&self) -> bool {
        self.narrowing > 0
    }

    fn sample(&self) -> impl Iterator<Item = &Client> {
        self.clients
            .iter()
            .filter(|(id, _)| Self::is_sampled(self.narrowing, **id))
            .map(|(_, client)| client)
    }

    pub(super) fn count(&self) -> u64 {
        (self.sample().count() as u64) << self.narrowing
    }

    pub(super) fn count_harmed(&self, holds: impl Fn((u64, u64)) -> bool) -> u64 {
        match self.has_forgotten_harm {
            true => {
                (self.sample().filter(|client| holds(client.harm())).count() as u64)
                    << self.narrowing
            }
            false => self.clients.values().filter(|client| holds(client.harm())).count() as u64,
        }
    }

    /// How many clients had each peak and allowance.
    pub(super) fn peaks(&self) -> BTreeMap<(u32, u32), u64> {
        let mut peaks = BTreeMap::new();
        for client in self.sample().filter(|client| client.peak > 0) {
            *peaks.entry((client.peak, client.allowed)).or_default() += 1 << self.narrowing;
        }
        peaks
    }

    pub(super) fn named(&self) -> impl Iterator<Item = (&Client, &Named)> {
        self.clients.values().filter_map(|client| Some((client, client.named.as_deref()?)))
    }
}
