//! The three algorithms that count hits in a span of time. They share one memory, [`History`], and
//! differ in when a hit stops counting.

mod fixed;
mod history;
mod log;
mod sliding;

pub(crate) use fixed::FixedWindow;
pub use history::History;
pub(crate) use history::{from_hits, to_hits};
pub(crate) use log::{Purpose, SlidingLog};
pub(crate) use sliding::SlidingWindow;

use crate::{Micros, Retry, State, outcome::Figures};
use history::{Hits, Stamp};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Window {
    pub(crate) limit: u64,
    pub(crate) span: Span,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Span {
    Fixed(FixedWindow),
    Log(SlidingLog),
    Sliding(SlidingWindow),
}

impl Span {
    /// Hits stamped before this no longer count at all.
    fn horizon(&self, now: Micros) -> Micros {
        match self {
            Self::Fixed(_) => FixedWindow::horizon(now),
            Self::Log(log) => log.horizon(now),
            Self::Sliding(sliding) => sliding.horizon(now),
        }
    }

    /// The count, rounded up.
    fn used(&self, hits: Hits<'_>, now: Micros) -> u64 {
        match self {
            Self::Sliding(sliding) => sliding.used(hits, now),
            _ => hits.total() - hits.before(self.horizon(now)),
        }
    }

    /// The first instant at which the oldest `count` hits have stopped counting.
    fn forgets(&self, hits: Hits<'_>, count: u64) -> Micros {
        match self {
            Self::Fixed(_) => hits.stamp_of(count),
            Self::Log(log) => log.forgets(hits, count),
            Self::Sliding(sliding) => sliding.forgets(hits, count),
        }
    }

    fn stamp(&self, newest: Micros, now: Micros) -> Stamp {
        match self {
            Self::Fixed(fixed) => fixed.stamp(newest, now),
            Self::Log(_) => Stamp { at: now, joins_newest: newest == now },
            Self::Sliding(sliding) => sliding.stamp(newest, now),
        }
    }
}

impl Window {
    pub(crate) fn used(&self, state: &State, now: Micros) -> u64 {
        history::read(state, |hits| self.span.used(hits, now))
    }

    pub(crate) fn fits(&self, state: &State, now: Micros, cost: u64) -> bool {
        self.used(state, now).saturating_add(cost) <= self.limit
    }

    pub(crate) fn charge(
        &self,
        state: &mut State,
        now: Micros,
        cost: u64,
        may_grow: impl FnOnce(usize) -> bool,
    ) {
        let newest = Self::newest(state);
        history::record(
            state,
            self.span.horizon(now),
            self.span.stamp(newest, now),
            cost,
            may_grow,
        );
    }

    pub(crate) fn newest(state: &State) -> Micros {
        history::read(state, |hits| hits.newest())
    }

    pub(crate) fn refund(&self, state: &mut State, amount: u64, stamp: Micros) {
        history::take_back(state, stamp, amount, |found| match &self.span {
            Span::Sliding(sliding) => sliding.stamp(stamp, found).joins_newest,
            _ => found == stamp,
        });
    }

    pub(crate) fn outcome(&self, state: &State, now: Micros, refused: Option<u64>) -> Figures {
        history::read(state, |hits| {
            let used = self.span.used(hits, now);
            let until_used = |at_most: u64| {
                if used <= at_most {
                    return 0;
                }
                self.span.forgets(hits, hits.total() - at_most).saturating_sub(now)
            };
            let remaining = self.limit.saturating_sub(used);
            Figures {
                capacity: self.limit,
                delay: 0,
                receipt: Some(hits.newest()),
                retry: refused.map(|cost| match self.limit.checked_sub(cost) {
                    Some(at_most) => Retry::After(until_used(at_most)),
                    None => Retry::Never,
                }),
                remaining,
                used,
                more_after: until_used(self.limit.saturating_sub(remaining + 1)),
                reset_after: until_used(0),
            }
        })
    }
}
