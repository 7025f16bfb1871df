//! A decision limit by limit, for keeping figures on every key.

use std::time::Duration;

use crate::{Decision, Rate, engine::decision::Applied, policy::limit::Kind};

/// One limit's part in a decision. Limits in shadow have theirs too.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LimitPart {
    /// The limit's position in the policy.
    pub limit: usize,
    /// Tells the limit's keys apart within one engine, without their text. `None` if it refused without
    /// looking at a counter.
    pub counter: Option<u64>,
    /// What the request costs in this limit.
    pub cost: u64,
    /// The rate that this request gets, if the limit is a rate.
    pub rate: Option<Rate>,
    /// Whether this limit refused it, or in shadow would have.
    pub refuses: bool,
    /// How long this limit makes it wait, or in shadow would.
    pub wait: Duration,
}

impl Decision {
    /// Shows `visit` each limit that had a part in it.
    #[inline]
    pub fn each_part(&self, mut visit: impl FnMut(LimitPart)) {
        if let Some(limit) = self.denying_limit() {
            let wait = Duration::ZERO;
            visit(LimitPart { limit, counter: None, cost: 0, rate: None, refuses: true, wait });
        }
        let is_allowed = self.is_allowed();
        for applied in self.applied.iter().chain(self.shadowed.iter().flatten()) {
            let (limit, Applied { outcome, .. }) = (self.limit_of(applied), applied);
            let wait = match limit.kind {
                _ if !is_allowed || !outcome.fits() => 0,
                Kind::Rate => outcome.delay(),
                _ if self.queued_at == Some(applied.limit) => self.waited,
                _ => 0,
            };
            let tier = limit.tiers.get(applied.tier as usize);
            visit(LimitPart {
                limit: applied.limit as usize,
                counter: Some(applied.counter),
                cost: applied.cost,
                rate: tier.filter(|_| matches!(limit.kind, Kind::Rate)).map(|tier| tier.quota.rate),
                refuses: !outcome.fits() && !applied.is_set_aside,
                wait: Duration::from_micros(wait),
            });
        }
    }
}
