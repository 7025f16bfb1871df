//! Limits in `quota_mode` are alternatives: a request needs room in only one of them.
//!
//! Those that refuse are set aside and the rest are tried again, so each try is still all or nothing.

use smallvec::SmallVec;

use super::{Admission, Part, Phase};

/// A limit as one descriptor reached it. All its counters must have room.
type Alternative = (u32, u16);

impl Admission {
    fn alternative(&self, part: &Part) -> Option<Alternative> {
        let limit = self.loaded.limit(&part.planned);
        limit.quota_mode.then_some((part.planned.limit, part.planned.descriptor))
    }

    pub(super) async fn try_alternatives(&mut self, phase: Phase) -> bool {
        while !self.try_once(phase).await {
            let refusing = self.parts.iter().filter(|part| self.refuses(part));
            let spent: SmallVec<[Alternative; 4]> =
                refusing.filter_map(|part| self.alternative(part)).collect();
            if spent.is_empty() || self.denial.is_some() {
                return false;
            }
            for at in 0..self.parts.len() {
                self.parts[at].is_set_aside |=
                    self.alternative(&self.parts[at]).is_some_and(|one| spent.contains(&one));
            }
            if !self.parts.iter().any(|part| !part.is_set_aside && self.alternative(part).is_some())
            {
                self.refuse_by_the_soonest();
                return false;
            }
        }
        true
    }

    /// The client may come back as soon as any one of them has room.
    fn refuse_by_the_soonest(&mut self) {
        let wait = |one: &Alternative| {
            let counters = self.parts.iter().filter(|part| self.alternative(part) == Some(*one));
            counters.filter_map(|part| part.answer?.outcome.retry()).max()
        };
        let soonest = self.parts.iter().filter_map(|part| self.alternative(part)).min_by_key(wait);
        for at in 0..self.parts.len() {
            self.parts[at].is_set_aside &= self.alternative(&self.parts[at]) != soonest;
        }
    }
}
