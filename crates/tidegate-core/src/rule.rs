//! One interface over the five algorithms.

use crate::{
    Micros, Outcome, State, Terms,
    bucket::Bucket,
    outcome::Answer,
    window::{Purpose, Span, Window},
};

/// A checked [`Quota`](crate::Quota), ready to decide with.
///
/// Asking ([`fits`](Self::fits)) is apart from taking ([`charge`](Self::charge)), so that a caller
/// can charge several counters or none.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rule(pub(crate) Kind);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Bucket(Bucket),
    Window(Window),
}

/// What a store has to do with a state that [`Rule::adopt`] has restated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Adoption {
    /// Keep it, under the new rule.
    Converted,
    /// Answer from it, and keep the old state under the old rule. The key has used more than the new bucket
    /// holds. Forgetting the excess would hand it back if the old rule returned, and paying it off at the new,
    /// slower rate could take years. So it drains at the old rate, and until then nothing fits.
    Deferred,
}

/// What a request wants of a counter.
#[derive(Clone, Copy, Debug)]
pub struct Ask {
    /// What it costs.
    pub cost: u64,
    /// What it must leave for others.
    pub keep: u64,
    /// Whether to take the cost if it fits.
    pub charge: bool,
}

impl Ask {
    /// Takes `cost` if it fits.
    #[inline]
    pub fn charge(cost: u64) -> Self {
        Self { cost, keep: 0, charge: true }
    }

    /// How much room there has to be.
    #[inline]
    pub fn needed(self) -> u64 {
        self.cost.max(1).saturating_add(self.keep)
    }
}

impl Rule {
    /// The most that is available at once: a bucket's burst, or a window's count.
    #[inline]
    pub fn capacity(&self) -> u64 {
        match &self.0 {
            Kind::Bucket(bucket) => bucket.burst,
            Kind::Window(window) => window.limit,
        }
    }

    /// Whether `cost` would be admitted now. A cost of 0 fits when a cost of 1 would.
    #[inline(always)]
    pub fn fits(&self, state: &State, now: Micros, cost: u64) -> bool {
        match &self.0 {
            Kind::Bucket(bucket) => bucket.fits(state.word(), now, cost.max(1)),
            Kind::Window(window) => window.fits(state, now, cost.max(1)),
        }
    }

    /// Takes a `cost` that [`fits`](Self::fits).
    ///
    /// `may_grow` is asked before the state takes that many more [heap bytes](State::heap_bytes).
    /// If it says no, the state remembers times less finely, which only ever makes it stricter.
    #[inline(always)]
    pub fn charge(
        &self,
        state: &mut State,
        now: Micros,
        cost: u64,
        may_grow: impl FnOnce(usize) -> bool,
    ) {
        match &self.0 {
            _ if cost == 0 => {}
            Kind::Bucket(bucket) => *state = State::Word(bucket.charge(state.word(), now, cost)),
            Kind::Window(window) => window.charge(state, now, cost, may_grow),
        }
    }

    /// Describes the counter. `refused` is the cost that did not fit, if one did not.
    #[inline(always)]
    pub fn outcome(&self, state: &State, now: Micros, refused: Option<u64>) -> Outcome {
        let refused = refused.map(|cost| cost.max(1));
        Outcome(match &self.0 {
            Kind::Bucket(bucket) => Answer::Bucket(bucket.outcome(state.word(), now, refused)),
            Kind::Window(window) => Answer::Worked(window.outcome(state, now, refused)),
        })
    }

    /// Asks whether `cost` fits with `keep` left over, takes it if so and `charge` is set, and
    /// describes the result.
    #[inline(always)]
    pub fn decide(
        &self,
        state: &mut State,
        now: Micros,
        ask @ Ask { cost, charge, .. }: Ask,
        may_grow: impl FnOnce(usize) -> bool,
    ) -> Outcome {
        let needed = ask.needed();
        let fits = self.fits(state, now, needed);
        if fits && charge {
            self.charge(state, now, cost, may_grow);
        }
        self.outcome(state, now, (!fits).then_some(needed))
    }

    /// The most that an idle counter admits at once: its capacity, and a bucket's queue.
    pub fn most_at_once(&self) -> u64 {
        match self.terms() {
            Terms::Bucket { ceiling: (whole, _), .. } => whole,
            _ => self.capacity(),
        }
    }

    /// Whether its hits are permits, which a store must never drop or merge.
    pub fn holds_permits(&self) -> bool {
        matches!(&self.0, Kind::Window(Window { span: Span::Log(log), .. }) if log.purpose == Purpose::Permits)
    }

    /// Names the charge just made, for [`refund`](Self::refund).
    pub fn receipt(&self, state: &State, now: Micros) -> Micros {
        match &self.0 {
            Kind::Bucket(_) => now,
            Kind::Window(_) => Window::newest(state),
        }
    }

    /// Turns an [outcome's receipt](Outcome::receipt) into what [`refund`](Self::refund) takes. A bucket refills
    /// its oldest charges first, so `amount` only begins to come back by itself shortly before the bucket is full.
    pub fn charged_at(&self, amount: u64, receipt: Micros) -> Micros {
        match &self.0 {
            Kind::Bucket(bucket) => receipt.saturating_sub(bucket.refill_time(amount)),
            Kind::Window(_) => receipt,
        }
    }

    /// Gives back up to `amount` of a charge, as far as that cannot admit too much: to a window only
    /// while the charge still counts, and to a bucket only what has not been refilled since.
    pub fn refund(&self, state: &mut State, now: Micros, amount: u64, receipt: Micros) {
        match &self.0 {
            Kind::Bucket(bucket) => {
                *state = State::Word(bucket.refund(state.word(), now, amount, receipt))
            }
            Kind::Window(window) => window.refund(state, amount, receipt),
        }
    }

    /// Whether it is one of the two buckets.
    #[inline]
    pub fn is_bucket(&self) -> bool {
        matches!(self.0, Kind::Bucket(_))
    }

    /// How much of the capacity is in use, rounded up. Debt counts, so it can be more than all.
    pub fn used(&self, state: &State, now: Micros) -> u64 {
        match &self.0 {
            Kind::Bucket(bucket) => bucket.used(state.word(), now),
            Kind::Window(window) => window.used(state, now),
        }
    }

    /// Whether forgetting the state would change nothing.
    #[inline]
    pub fn is_idle(&self, state: &State, now: Micros) -> bool {
        match &self.0 {
            Kind::Bucket(bucket) => bucket.missing(state.word(), now) == 0,
            Kind::Window(window) => window.used(state, now) == 0,
        }
    }

    /// Takes over a state that `old` wrote, keeping all that was used. The two rules must be of one
    /// algorithm, and if it is a window, of one period.
    pub fn adopt(&self, old: &Self, state: &mut State, now: Micros) -> Adoption {
        let (Kind::Bucket(new), Kind::Bucket(old)) = (&self.0, &old.0) else {
            return Adoption::Converted;
        };
        let (full_at, adoption) = new.adopt(old, state.word(), now);
        *state = State::Word(full_at);
        adoption
    }

    /// Whether both are buckets, or both count over the same windows.
    pub fn has_same_span(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Kind::Bucket(_), Kind::Bucket(_)) => true,
            (Kind::Window(one), Kind::Window(other)) => one.span == other.span,
            _ => false,
        }
    }
}
