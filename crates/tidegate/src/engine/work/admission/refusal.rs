//! What follows a refusal: charges given back or made regardless, and strikes.

use tidegate_core::Retry;

use super::{Admission, Part};
use crate::{
    engine::{
        plan::Role,
        stores::{Answer, Home},
        work::ban,
    },
    store::memory::Amendment,
};

impl Admission {
    /// Refuses an admitted request whose turn comes later than its caller can wait. Says whether it
    /// still stands.
    pub(super) async fn is_in_time(&mut self) -> bool {
        let patience = self.patience;
        let excess = |part: &Part| {
            let delay = part.answer.filter(|_| self.has_a_say(part))?.outcome.delay();
            (delay > patience).then(|| delay - patience)
        };
        if !self.parts.iter().any(|part| excess(part).is_some()) {
            return true;
        }
        let excesses: Vec<_> = self.parts.iter().map(excess).collect();
        self.is_too_late = true;
        self.give_back().await;
        for (part, excess) in self.parts.iter_mut().zip(excesses) {
            if let Some((answer, excess)) = part.answer.as_mut().zip(excess) {
                answer.outcome = answer.outcome.refused_for(excess);
            }
        }
        false
    }

    /// Charges the limits with `charge_refused` for whatever they have not been charged.
    pub(super) async fn charge_regardless(&mut self) {
        for part in self.parts.iter_mut().filter(|part| !part.is_charged && part.planned.cost > 0) {
            let is_owed =
                self.loaded.limit(&part.planned).charge_refused && part.planned.role == Role::Own;
            let Some(answer) = part.answer.as_mut().filter(|_| is_owed) else { continue };
            let debt = Amendment::Force(part.planned.cost);
            let Some(charged) =
                self.stores.amend(&self.loaded, &part.planned, answer.home, debt).await
            else {
                continue;
            };
            answer.outcome = match answer.outcome.retry() {
                None => charged,
                Some(Retry::Never) => {
                    answer.outcome.with_amounts(charged.capacity(), charged.remaining())
                }
                // The debt has put off the retry, though never past the time when all is free again.
                Some(Retry::After(_)) if part.planned.cost > 1 || part.planned.is_ordinary => {
                    charged.refused_for(charged.reset_after())
                }
                Some(Retry::After(_)) => charged.refused_for(charged.more_after()),
            };
        }
    }

    /// Undoes the rates of a request that was charged for them and then could not go ahead.
    pub(super) async fn give_back(&mut self) {
        for part in self.parts.iter_mut().filter(|part| part.is_charged && part.planned.cost > 0) {
            part.is_charged = false;
            let Some(answer) = &mut part.answer else { continue };
            let refund =
                Amendment::Refund { amount: part.planned.cost, receipt: answer.outcome.receipt() };
            answer.outcome = self
                .stores
                .amend(&self.loaded, &part.planned, answer.home, refund)
                .await
                .unwrap_or(answer.outcome);
        }
    }

    /// The plan puts a key's ban and strikes right after its other counters.
    pub(super) async fn strike(&mut self) {
        for at in 2..self.parts.len() {
            let [before @ .., ban, strikes] = &self.parts[..=at] else { continue };
            let is_same_key = |part: &&Part| {
                part.planned.limit == ban.planned.limit && part.planned.role != Role::Strikes
            };
            if strikes.planned.role == Role::Strikes
                && before.iter().rev().take_while(is_same_key).any(Part::ran_out)
                && ban.answer.is_some_and(|answer| answer.outcome.fits())
            {
                let sentence =
                    ban::strike(&self.stores, &self.loaded, &ban.planned, &strikes.planned).await;
                self.parts[at - 1].answer =
                    sentence.map(|outcome| Answer { outcome, home: Home::Memory });
            }
        }
    }
}
