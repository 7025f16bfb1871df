//! What a finished admission amounts to.

use tidegate_core::{Micros, Outcome, Retry, SECOND};

use super::{Admission, End, Entry};
use crate::{
    controller::Feedback,
    decision::{Results, Summary},
    plan::Denial,
    snapshot::Role,
    tally::Metric,
    ticket::Holdings,
};

/// Nobody can say when a permit will come free, so a refused client is told to try again after this long.
const PERMIT_RETRY: Micros = SECOND;

pub(crate) struct Conclusion {
    pub(crate) results: Results,
    pub(crate) summary: Summary,
    /// What the request holds, and when it can start. `None` if it needs no ticket.
    pub(crate) ticket: Option<(Holdings, Micros)>,
}

impl Admission<'_> {
    pub(crate) fn conclude(mut self, now: Micros) -> Conclusion {
        if !matches!(self.end, Some(End::Admitted | End::Refused)) {
            self.summary.denial = Some(Denial::Cancelled);
        }
        let mut results = Results::default();
        if self.summary.denial.is_none() {
            for entry in &self.entries {
                let Some(outcome) = self.outcome_for_client(entry) else { continue };
                let result = results.add(&entry.charge, outcome);
                result.is_set_aside = entry.is_set_aside;
                result.has_queued |= entry.has_queued;
            }
        }
        let mut ticket = None;
        if self.end == Some(End::Admitted) && !self.is_peek() {
            let starts =
                if self.summary.has_had_turn { now } else { now.saturating_add(self.delay()) };
            ticket = self.take_holdings(starts).map(|holdings| (holdings, starts));
        }
        Conclusion { results, summary: self.summary, ticket }
    }

    /// `None` if the entry has no part in the answer, as a closed breaker and a key that is not banned have none.
    fn outcome_for_client(&self, entry: &Entry) -> Option<Outcome> {
        let outcome = entry.answer.filter(|answer| answer.is_for_client())?.outcome;
        let limit = &entry.charge.binding.limit;
        match entry.role() {
            Role::Ban if outcome.fits() => None,
            // A banned client is told the limit's own numbers, with nothing remaining.
            Role::Ban => {
                let own = self
                    .entries
                    .iter()
                    .find(|own| own.charge.owner == entry.charge.owner && own.role() == Role::Own);
                let tier = own.map(|own| &own.charge.binding.tier).or(limit.spec.tiers.first())?;
                Some(outcome.with_amounts(tier.rule.capacity(), 0))
            }
            // A lowered rate refuses for no longer than it stays lowered.
            Role::Throttle(_) => {
                let recovers_in = limit.controllers.recovers_in(&limit.spec, self.summary.decided);
                let waits_longer =
                    outcome.retry().is_some_and(|retry| retry > Retry::After(recovers_in));
                Some(if waits_longer { outcome.refused_for(recovers_in) } else { outcome })
            }
            Role::Own if entry.charge.binding.holds_permits() => {
                Some(outcome.with_wait(PERMIT_RETRY, !outcome.fits()))
            }
            // The next token is likely to go to a request that is waiting for it.
            Role::Own
                if entry.tenant.is_some()
                    && outcome.retry().is_some_and(|retry| retry < Retry::After(PERMIT_RETRY)) =>
            {
                Some(outcome.refused_for(PERMIT_RETRY))
            }
            _ => Some(outcome),
        }
    }

    /// `None` if no limit needs to know how the request completes.
    fn take_holdings(&mut self, starts: Micros) -> Option<Holdings> {
        let mut holdings =
            Holdings { feedback: std::mem::take(&mut self.adapting), ..Holdings::default() };
        holdings.feedback.append(&mut self.passes);
        let mut is_needed = self.options.settles || !holdings.feedback.is_empty();
        for entry in &mut self.entries {
            let (role, limit) = (entry.role(), &entry.charge.binding.limit);
            if role == Role::Breaker && entry.answer.is_none() {
                limit.tally.note(Metric::Allowed);
            }
            entry.is_held &= matches!(role, Role::Own | Role::Throttle(_));
            if !entry.is_held {
                continue;
            }
            is_needed |= limit.spec.is_settled_on_completion();
            if limit.spec.auto_min().is_some() {
                holdings.feedback.push(Feedback::auto(
                    &limit.controllers,
                    entry.charge.key.fingerprint,
                    entry.tenant.map_or(0, |tenant| tenant.id),
                    starts,
                ));
            }
            if entry.charge.binding.holds_permits() {
                holdings.gauges.push(limit.tally.span(Metric::Started, Metric::Ended));
            }
        }
        if !is_needed {
            return None;
        }
        holdings.holds.extend(self.entries.iter().filter_map(Entry::hold));
        holdings.shares.extend(
            self.entries.iter_mut().filter_map(|entry| entry.share.take().zip(entry.hold())),
        );
        Some(holdings)
    }
}
