//! Sends a timeline's requests, and counts what came of each step.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use anyhow::bail;
use tidegate::{Decision, Engine, ManualClock, RequestError};

use super::file::Requests;
use crate::simulation::{Simulation, Work};

/// What came of one step.
#[derive(Default)]
pub(super) struct Tally {
    pub(super) allowed: u64,
    pub(super) last: Option<Result<Decision, RequestError>>,
}

#[derive(Clone, Copy)]
struct Sent {
    step: usize,
    is_last: bool,
}

pub(super) struct Player {
    tallies: BTreeMap<usize, Tally>,
    simulation: Simulation<Sent>,
}

impl Player {
    pub(super) fn new(engine: Engine, clock: ManualClock) -> Self {
        Self { simulation: Simulation::new(engine, clock), tallies: BTreeMap::new() }
    }

    pub(super) fn engine(&self) -> &Engine {
        &self.simulation.engine
    }

    pub(super) fn send(&mut self, step: usize, requests: &Requests) -> anyhow::Result<()> {
        let work = Work { takes: requests.takes, ending: requests.ending };
        for nth in 1..=requests.times {
            let gap = if nth > 1 { requests.every } else { Duration::ZERO };
            self.advance_to(self.simulation.clock.now().checked_add(gap))?;
            let sent = Sent { step, is_last: nth == requests.times };
            match self.simulation.send(&requests.request, work, || sent) {
                Ok(Some(decision)) => self.take_in(sent, decision)?,
                Ok(None) => {}
                Err(error) => self.tallies.entry(step).or_default().last = Some(Err(error)),
            }
        }
        Ok(())
    }

    /// With `None`, time stands still, and only what is already due happens.
    pub(super) fn advance_to(&mut self, time: Option<SystemTime>) -> anyhow::Result<()> {
        self.simulation.advance_to(time.or(Some(self.simulation.clock.now())));
        self.take_in_decided()
    }

    fn take_in_decided(&mut self) -> anyhow::Result<()> {
        let decided = std::mem::take(&mut self.simulation.decided);
        decided.into_iter().try_for_each(|(sent, decision)| self.take_in(sent, decision))
    }

    fn take_in(&mut self, sent: Sent, decision: Decision) -> anyhow::Result<()> {
        if decision.store_failed() {
            bail!(
                self.engine().store_error().unwrap_or_else(|| "a call to Redis failed".to_owned())
            );
        }
        let tally = self.tallies.entry(sent.step).or_default();
        tally.allowed += u64::from(decision.is_allowed());
        if sent.is_last {
            tally.last = Some(Ok(decision));
        }
        Ok(())
    }

    /// Lets every request end, and says what came of each step.
    pub(super) fn finish(&mut self) -> anyhow::Result<BTreeMap<usize, Tally>> {
        self.simulation.finish();
        self.take_in_decided()?;
        Ok(std::mem::take(&mut self.tallies))
    }
}
