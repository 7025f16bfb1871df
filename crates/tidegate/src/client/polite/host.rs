//! What is known of one host's limit, and when the next request may go. Time is an argument.

use tidegate_core::{Micros, SECOND};

use super::hints::{Hints, Quota};

/// Two answers this close together show how fast others are spending the same quota.
const BACK_TO_BACK: Micros = 250_000;
const MAX_OTHERS: u64 = 1_000;
const FIRST_BACKOFF: Micros = 100_000;
const MAX_BACKOFF: Micros = 30 * SECOND;
/// In tenths: a retry costs a whole one, and each new request earns two.
const FULL_BUDGET: u64 = 1_000;

#[derive(Default)]
pub(super) struct Host {
    /// The server has said that nothing will pass before this.
    closed_until: Micros,
    /// Our own pause, which leaves room for other clients.
    paused_until: Micros,
    /// What is left, and when that was heard.
    remaining: Option<(u64, Micros)>,
    /// From then on, `remaining` may be out of date, and one more request may find out.
    stale_at: Micros,
    /// How much other clients spend for each request of ours.
    others: u64,
    /// Of the limit that those two are about.
    identity: u64,
    in_flight: u64,
    sent: u64,
    refusals_in_a_row: u32,
    budget_spent: u64,
}

/// What was known when a request left.
#[derive(Clone, Copy)]
pub(super) struct Departure {
    at: Micros,
    remaining: Option<u64>,
    identity: u64,
    /// The count of requests that had been answered.
    answered: u64,
}

pub(super) enum Verdict {
    Go(Departure),
    /// Until then, or until an answer comes.
    Wait(Micros),
    /// It is closed for this long, which is longer than the caller will wait.
    GiveUp(Micros),
}

/// From half of the longest for this attempt up to all of it.
pub(super) fn backoff(attempt: u32) -> Micros {
    let longest = FIRST_BACKOFF.saturating_mul(1 << attempt.min(20)).min(MAX_BACKOFF);
    fastrand::u64(longest / 2..=longest)
}

impl Host {
    pub(super) fn ask(&mut self, now: Micros, deadline: Micros) -> Verdict {
        if self.closed_until > deadline.max(now) {
            return Verdict::GiveUp(self.closed_until - now);
        }
        // Courtesy alone never makes a caller miss its deadline.
        let share =
            self.remaining.map_or(u64::MAX, |(remaining, _)| remaining.saturating_sub(self.others));
        let is_beyond_share = self.in_flight >= share.max(1);
        let pause = self.paused_until.max(if is_beyond_share { self.stale_at } else { 0 });
        let opens = self.closed_until.max(if pause > deadline && self.in_flight == 0 {
            0
        } else {
            pause.min(deadline)
        });
        if now < opens {
            return Verdict::Wait(opens);
        }
        if self.in_flight + 1 >= share {
            self.stale_at = self.stale_at.max(now + SECOND);
        }
        let recent = self.remaining.filter(|(_, heard)| now.saturating_sub(*heard) <= BACK_TO_BACK);
        let departure = Departure {
            at: now,
            remaining: recent.map(|(left, _)| left),
            identity: self.identity,
            answered: self.sent - self.in_flight,
        };
        (self.in_flight, self.sent) = (self.in_flight + 1, self.sent + 1);
        Verdict::Go(departure)
    }

    /// A request has ended, with an answer or without.
    pub(super) fn land(&mut self) {
        self.in_flight -= 1;
    }

    pub(super) fn record(
        &mut self,
        departure: Departure,
        hints: Hints,
        is_refusal: bool,
        now: Micros,
    ) {
        // Answers overtake each other, so one that left before the latest news can only lower it.
        let known = self
            .remaining
            .filter(|(_, heard)| departure.at < *heard)
            .map(|(remaining, _)| remaining);
        match hints.quota.filter(|quota| known.is_none_or(|known| quota.remaining <= known)) {
            Some(quota) => self.take_in(departure, quota, is_refusal, now),
            None if hints.quota.is_none() && known.is_none() && now >= self.paused_until => {
                // With no figures to go by, each success after a refusal lets one more go at once.
                let grown = self.remaining.map(|(remaining, _)| remaining.saturating_add(1));
                self.remaining = grown.map(|remaining| (remaining, departure.at));
            }
            None => {}
        }
        if !is_refusal {
            self.refusals_in_a_row = self.refusals_in_a_row.saturating_sub(known.is_none().into());
            return;
        }
        // A volley that is refused together counts once.
        self.refusals_in_a_row += u32::from(departure.at >= self.paused_until);
        self.remaining = Some((0, now));
        let told = hints
            .retry_after
            .or(hints.quota.filter(|quota| quota.remaining == 0).map(|quota| quota.more_after));
        self.closed_until = self.closed_until.max(now.saturating_add(told.unwrap_or(0)));
        // Those who were refused together should not all come back together.
        let back =
            self.closed_until.saturating_add(backoff(self.refusals_in_a_row.saturating_sub(1)));
        self.paused_until = self.paused_until.max(back);
    }

    fn take_in(&mut self, departure: Departure, quota: Quota, is_refusal: bool, now: Micros) {
        let Quota { remaining, more_after, interval, burst, identity } = quota;
        // What went between two answers, and not to our own requests, went to others.
        if std::mem::replace(&mut self.identity, identity) != identity
            || departure.identity != identity
        {
            self.others = 0;
        } else if let Some(before) =
            departure.remaining.filter(|_| now - departure.at.min(now) <= SECOND)
        {
            let ours = self.sent - departure.answered;
            let spent = before.saturating_sub(remaining).saturating_sub(ours);
            self.others = spent.min(MAX_OTHERS).max(self.others - self.others.div_ceil(8));
        } else if is_refusal && self.remaining.is_some() && departure.at >= self.paused_until {
            // We waited as told, and others took what came.
            self.others = self.others.saturating_mul(2).clamp(1, MAX_OTHERS);
        } else if !is_refusal
            && remaining >= self.others.min(burst.map_or(u64::MAX, |burst| burst / 2))
        {
            // Quota is going spare.
            self.others -= self.others.div_ceil(4);
        }
        self.remaining = Some((remaining, now));
        let more_at = now.saturating_add(more_after);
        self.stale_at = more_at;
        if remaining == 0 {
            self.closed_until = self.closed_until.max(more_at);
        }
        if remaining <= self.others {
            // Long enough for everybody to have a turn.
            let round = interval.unwrap_or(0).saturating_mul(self.others).min(2 * MAX_BACKOFF);
            let round = fastrand::u64(round / 2..=round.saturating_add(round / 2));
            self.paused_until = self.paused_until.max(more_at.max(now.saturating_add(round)));
        }
    }

    pub(super) fn closed_until(&self) -> Micros {
        self.closed_until
    }

    pub(super) fn earn_retries(&mut self) {
        self.budget_spent = self.budget_spent.saturating_sub(2);
    }

    pub(super) fn spend_a_retry(&mut self) -> bool {
        let has_one = self.budget_spent + 10 <= FULL_BUDGET;
        self.budget_spent += if has_one { 10 } else { 0 };
        has_one
    }

    /// Whether forgetting it would lose nothing that the server has asked for.
    pub(super) fn is_idle(&self, now: Micros) -> bool {
        self.in_flight == 0 && now >= self.closed_until.max(self.paused_until)
    }
}
