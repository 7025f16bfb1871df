//! Sends a timeline's requests to the engine, lets them queue and run, and ends them on time.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use anyhow::bail;
use tidegate::{Decision, Ending, Engine, ManualClock, Pending, RequestError, Ticket};

use super::file::Requests;

/// What came of one step.
#[derive(Default)]
pub(super) struct Tally {
    pub(super) allowed: u64,
    pub(super) last: Option<Result<Decision, RequestError>>,
}

/// A request, and what to do with it once it is admitted.
struct Sent {
    step: usize,
    is_last: bool,
    takes: Duration,
    ending: Ending,
}

pub(super) struct Player<'a> {
    engine: &'a Engine,
    clock: &'a ManualClock,
    queued: Vec<(Sent, Pending)>,
    /// By when each ends, and then in the order they began.
    running: BTreeMap<(SystemTime, u64), (Ticket, Ending)>,
    begun: u64,
    tallies: BTreeMap<usize, Tally>,
}

impl<'a> Player<'a> {
    pub(super) fn new(engine: &'a Engine, clock: &'a ManualClock) -> Self {
        Self {
            engine,
            clock,
            queued: Vec::new(),
            running: BTreeMap::new(),
            begun: 0,
            tallies: BTreeMap::new(),
        }
    }

    pub(super) fn send(&mut self, step: usize, requests: &Requests) -> anyhow::Result<()> {
        for nth in 1..=requests.times {
            let gap = if nth > 1 { requests.every } else { Duration::ZERO };
            self.advance_to(self.clock.now().checked_add(gap))?;
            let sent = Sent {
                step,
                is_last: nth == requests.times,
                takes: requests.takes,
                ending: requests.ending,
            };
            match self.engine.submit(&requests.request) {
                Ok(mut pending) => match pending.wait_unless_queued() {
                    Some(decision) => self.take_in(&sent, decision)?,
                    None => self.queued.push((sent, pending)),
                },
                Err(error) => self.tallies.entry(step).or_default().last = Some(Err(error)),
            }
        }
        Ok(())
    }

    /// With `None`, for as long as any request is queued.
    pub(super) fn advance_to(&mut self, time: Option<SystemTime>) -> anyhow::Result<()> {
        loop {
            self.serve_queues()?;
            let ending = self.running.keys().next().map(|(ends, _)| *ends);
            let next = ending.into_iter().chain(self.clock.next_alarm()).min();
            let Some(next) =
                next.filter(|next| time.map_or(!self.queued.is_empty(), |time| *next <= time))
            else {
                break;
            };
            self.clock.advance_to(next);
            while let Some(ended) = self.running.first_entry().filter(|first| first.key().0 <= next)
            {
                let (ticket, ending) = ended.remove();
                pollster::block_on(ticket.finished(ending));
            }
        }
        time.into_iter().for_each(|time| self.clock.advance_to(time));
        Ok(())
    }

    /// One that leaves a queue calls the next, so it goes round until none does.
    fn serve_queues(&mut self) -> anyhow::Result<()> {
        loop {
            let decided = self
                .queued
                .iter_mut()
                .enumerate()
                .find_map(|(at, (_, pending))| Some((at, pending.wait_unless_queued()?)));
            let Some((at, decision)) = decided else { return Ok(()) };
            let (sent, _) = self.queued.remove(at);
            self.take_in(&sent, decision)?;
        }
    }

    fn take_in(&mut self, sent: &Sent, mut decision: Decision) -> anyhow::Result<()> {
        if decision.store_failed() {
            bail!(
                self.engine.redis_trouble().unwrap_or_else(|| "a call to Redis failed".to_owned())
            );
        }
        if let Some((ticket, ends)) = decision
            .take_ticket()
            .zip(self.clock.now().checked_add(decision.delay().saturating_add(sent.takes)))
        {
            self.begun += 1;
            self.running.insert((ends, self.begun), (ticket, sent.ending));
        }
        let tally = self.tallies.entry(sent.step).or_default();
        tally.allowed += u64::from(decision.is_allowed());
        if sent.is_last {
            tally.last = Some(Ok(decision));
        }
        Ok(())
    }

    /// Lets every queued request be decided, ends the rest, and says what came of each step.
    pub(super) fn finish(mut self) -> anyhow::Result<BTreeMap<usize, Tally>> {
        self.advance_to(None)?;
        self.running
            .values()
            .for_each(|(ticket, ending)| pollster::block_on(ticket.finished(*ending)));
        Ok(self.tallies)
    }
}
