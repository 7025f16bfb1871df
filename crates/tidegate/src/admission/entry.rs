//! How far one planned charge has got.

use tidegate_core::Micros;

use crate::{
    controller::Feedback,
    ledger::Hold,
    plan::Charge,
    queues::{Claim, Share, Tenant},
    snapshot::{LimitState, Role},
    store::Answer,
};

/// A limit in `quota_mode`, as one descriptor reached it. All its counters must have room.
pub(super) type Alternative = (u32, u16);

/// Where a request stands in the queue for one counter.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Position {
    First,
    Behind,
    /// The counter has room for it, which has to go to those ahead.
    BehindWithRoom,
}

pub(crate) struct Entry {
    pub(super) charge: Charge<'static>,
    /// It is for a permit, or for a rate with `fair_by`. A reload does not change this for a request under way.
    pub(super) is_queued_for: bool,
    pub(super) tenant: Option<Tenant>,
    /// The share of the limit that is kept for other requests, in millionths.
    pub(super) reserved: u32,
    /// What it has been counted against its tenant.
    pub(super) share: Option<Share>,
    /// `None` until its counter has answered, and where the limit has no say.
    pub(super) answer: Option<Answer>,
    /// The counter has taken the charge, and will have to give it back if the request does not go ahead.
    pub(super) is_held: bool,
    /// Its limit is in `quota_mode`, and has no room.
    pub(super) is_set_aside: bool,
    pub(super) position: Position,
    pub(super) has_queued: bool,
    /// A call to charge it in the fleet failed, and may have run. Another try there could charge it twice.
    pub(super) is_offline: bool,
}

impl Entry {
    /// `None` for the throttle of a limit that is at its full rate.
    pub(crate) fn new(charge: &Charge<'_>, tenant: Option<Tenant>, now: Micros) -> Option<Self> {
        let mut charge = charge.to_static();
        if charge.awaits_scale {
            let scale = charge.binding.limit.controllers.scale(charge.spec(), now)?;
            charge = charge.under(charge.binding.throttled(scale)?.clone());
        }
        Some(Self {
            is_queued_for: charge.binding.is_queued_for(),
            reserved: charge.holdback.reserved,
            charge,
            tenant,
            share: None,
            answer: None,
            is_held: false,
            is_set_aside: false,
            position: Position::First,
            has_queued: false,
            is_offline: false,
        })
    }

    /// The ledger's record of what the counter has taken.
    pub(super) fn hold(&self) -> Option<Hold> {
        let answer = self.answer.as_ref().filter(|_| self.is_held)?;
        Some(Hold::new(self.charge.clone(), answer))
    }

    /// What it would wait for. `None` if its counter has no queue of its own.
    pub(super) fn claim(&self, arrival: u64) -> Option<Claim> {
        let charge = &self.charge;
        (self.is_queued_for && charge.is_to_main_counter() && !charge.is_shadow).then(|| Claim {
            key: charge.key.fingerprint,
            is_ordinary: self.reserved > 0,
            arrival,
            tenant: self.tenant,
            cost: charge.cost,
            is_for_permits: charge.binding.holds_permits(),
        })
    }

    pub(super) fn role(&self) -> Role {
        self.charge.binding.role
    }

    pub(super) fn has_a_say(&self) -> bool {
        !self.charge.is_shadow && !self.is_set_aside
    }

    pub(super) fn ran_out(&self) -> bool {
        self.answer.as_ref().is_some_and(|answer| !answer.outcome.fits())
    }

    pub(super) fn refuses(&self) -> bool {
        self.has_a_say() && self.ran_out()
    }

    /// How long this counter makes an admitted request wait.
    pub(super) fn delay(&self) -> Micros {
        match &self.answer {
            Some(answer) if self.has_a_say() => answer.outcome.delay(),
            _ => 0,
        }
    }

    /// A limit in shadow must not stand in for another.
    pub(super) fn alternative(&self) -> Option<Alternative> {
        let is_alternative = self.charge.spec().quota_mode && !self.charge.is_shadow;
        is_alternative.then(|| (self.charge.position(), self.charge.descriptor))
    }
}

/// The entries of each limit.
pub(super) fn by_limit(entries: &[Entry]) -> impl Iterator<Item = (&LimitState, &[Entry])> {
    let groups = entries.chunk_by(|one, next| one.charge.position() == next.charge.position());
    groups.map(|entries| (&*entries[0].charge.binding.limit, entries))
}

/// One for each limit whose `adapt` measures the requests themselves.
pub(super) fn adapt_feedback(entries: &[Entry]) -> Vec<Feedback> {
    let feedback = |(limit, _): (&LimitState, _)| {
        let thresholds = limit.spec.adapt.as_ref()?.thresholds;
        thresholds.need_endings().then(|| Feedback::adapt(&limit.controllers, thresholds))
    };
    by_limit(entries).filter_map(feedback).collect()
}
