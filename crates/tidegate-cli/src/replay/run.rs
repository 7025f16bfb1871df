//! One policy's part in a replay.

use std::{
    rc::Rc,
    time::{Duration, UNIX_EPOCH},
};

use tidegate::{
    Decision, Engine, ManualClock, Policy, Request,
    operate::{Description, LimitPart},
    policy::Needs,
};

use super::{
    census::{Census, Harm},
    timeline::{Counts, Timeline},
};
use crate::{logs::Entry, simulation::Simulation};

/// A log's day passes in a moment, and sweeping on its clock would be most of the work.
const SWEEP_EVERY: Duration = Duration::from_secs(3_600);

pub(super) struct Run<'a> {
    simulation: Simulation<(u64, Entry)>,
    names: &'a [String],
    /// Whether a client's address can be other than its line's.
    sees_through_proxies: bool,
    sent: u64,
    pub(super) totals: Counts,
    /// Refused with 400.
    pub(super) malformed: u64,
    pub(super) timeline: Timeline,
    /// One for each limit, and then one for `deny`.
    pub(super) tallies: Vec<Tally>,
    pub(super) needs: Vec<Needs>,
    pub(super) span: (u64, u64),
}

#[derive(Default)]
pub(super) struct Tally {
    pub(super) counts: Counts,
    pub(super) timeline: Timeline,
    /// Its keys; or for a limit without a key, its one counter.
    pub(super) keys: Census,
    /// Those that it harmed, where they are not keys.
    pub(super) addresses: Census,
    pub(super) longest_wait: Duration,
    pub(super) harmed_between: Option<(u64, u64)>,
}

/// What came of the request with that number.
pub(super) struct Fate {
    pub(super) number: u64,
    /// The client, if it was refused.
    pub(super) refused: Option<Rc<str>>,
}

impl<'a> Run<'a> {
    pub(super) fn new(policy: &Policy, names: &'a [String], start: u64) -> anyhow::Result<Self> {
        let clock = ManualClock::new(UNIX_EPOCH + Duration::from_micros(start));
        let engine =
            Engine::builder(policy.clone()).clock(&clock).sweep_every(SWEEP_EVERY).build()?;
        let needs = policy.needs();
        Ok(Self {
            simulation: Simulation::new(engine, clock),
            names,
            sees_through_proxies: policy.forwarding_header().is_some(),
            sent: 0,
            totals: Counts::default(),
            malformed: 0,
            timeline: Timeline::default(),
            tallies: (0..=needs.len()).map(|_| Tally::default()).collect(),
            needs,
            span: (start, start),
        })
    }

    pub(super) fn engine(&self) -> &Engine {
        &self.simulation.engine
    }

    #[inline]
    pub(super) fn send(
        &mut self,
        entry: &Entry,
        request: &Request<'_>,
        report: &mut impl FnMut(Fate),
    ) {
        self.span.1 = entry.time;
        self.simulation.advance_to(Some(UNIX_EPOCH + Duration::from_micros(entry.time)));
        self.take_in_decided(report);
        self.sent += 1;
        let number = self.sent;
        match self.simulation.send(request, entry.work(), || (number, entry.clone())) {
            Ok(Some(decision)) => {
                report(Fate { number, refused: self.take_in(entry, request, &decision) })
            }
            Ok(None) => {}
            Err(_) => {
                self.malformed += 1;
                self.count(entry.time, Counts { requests: 1, refused: 1, ..Counts::default() });
                report(Fate { number, refused: Some(address(entry, None)) });
            }
        }
    }

    pub(super) fn finish(&mut self, report: &mut impl FnMut(Fate)) {
        self.simulation.finish();
        self.take_in_decided(report);
    }

    #[inline]
    fn take_in_decided(&mut self, report: &mut impl FnMut(Fate)) {
        if !self.simulation.decided.is_empty() {
            for ((number, entry), decision) in std::mem::take(&mut self.simulation.decided) {
                report(Fate {
                    number,
                    refused: self.take_in(&entry, &entry.request(self.names), &decision),
                });
            }
        }
    }

    #[inline]
    fn count(&mut self, time: u64, counts: Counts) {
        self.totals += counts;
        self.timeline.add(time, counts);
    }

    /// Returns the client, if it was refused.
    #[inline]
    fn take_in(
        &mut self,
        entry: &Entry,
        request: &Request<'_>,
        decision: &Decision,
    ) -> Option<Rc<str>> {
        let described = std::cell::LazyCell::new(|| decision.describe(request));
        let sees_through_proxies = self.sees_through_proxies;
        let address = || address(entry, sees_through_proxies.then(|| &*described));
        let (mut client, mut is_delayed) = (None, false);
        decision.each_part(|part| {
            let (limit, tally) = (&self.needs[part.limit], &mut self.tallies[part.limit]);
            let key = || {
                let own = described.keys.iter().find(|(key, _)| key.limit() == limit.name);
                own.map_or_else(address, |(key, _)| key.shown().into())
            };
            let harmed = tally.note(entry.time, &part, limit.is_keyed, key, address);
            is_delayed |= !limit.is_shadow && !part.wait.is_zero();
            if part.refuses && decision.limit() == Some(&limit.name) {
                client = harmed;
            }
        });
        let is_refused = !decision.is_allowed();
        if let Some(deny) =
            self.tallies.last_mut().filter(|_| is_refused && decision.limit().is_none())
        {
            let counts = Counts { requests: 1, refused: 1, ..Counts::default() };
            deny.count(entry.time, counts);
            client = deny.addresses.harm_by_name(address(), entry.time, Harm::Refused);
        }
        let shadow_refused = u64::from(!is_refused && decision.is_refused_in_shadow());
        self.count(
            entry.time,
            Counts {
                requests: 1,
                refused: is_refused.into(),
                delayed: is_delayed.into(),
                shadow_refused,
            },
        );
        is_refused.then(|| client.unwrap_or_else(address))
    }
}

impl Tally {
    #[inline]
    fn count(&mut self, time: u64, counts: Counts) {
        self.counts += counts;
        self.timeline.add(time, counts);
        if counts.refused + counts.delayed > 0 {
            let (first, last) = self.harmed_between.unwrap_or((time, time));
            self.harmed_between = Some((first.min(time), last.max(time)));
        }
    }

    /// Returns the client, if it was harmed.
    #[inline]
    fn note(
        &mut self,
        time: u64,
        part: &LimitPart,
        is_keyed: bool,
        key: impl Fn() -> Rc<str>,
        address: impl Fn() -> Rc<str>,
    ) -> Option<Rc<str>> {
        let harm = match (part.refuses, part.wait.is_zero()) {
            (true, _) => Some(Harm::Refused),
            (false, false) => Some(Harm::Delayed),
            (false, true) => None,
        };
        let delayed = u64::from(harm == Some(Harm::Delayed));
        self.count(
            time,
            Counts { requests: 1, refused: part.refuses.into(), delayed, shadow_refused: 0 },
        );
        self.longest_wait = self.longest_wait.max(part.wait);
        match part.counter {
            Some(counter) if is_keyed => return self.keys.note(counter, time, part, harm, key),
            Some(counter) => {
                drop(self.keys.note(counter, time, part, None, || "everyone together".into()))
            }
            None => {}
        }
        harm.and_then(|harm| self.addresses.harm_by_name(address(), time, harm))
    }
}

fn address(entry: &Entry, described: Option<&Description>) -> Rc<str> {
    let ip = described
        .and_then(|described| described.ip.clone())
        .or(entry.peer.map(|peer| peer.to_string()));
    ip.map_or("(no address)".into(), |ip| format!("ip={ip}").into())
}
