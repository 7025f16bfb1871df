//! What each limit said to a request.

use std::{cell::RefCell, cmp::Reverse, sync::Arc};

use tidegate_core::Outcome;

use crate::{
    plan::Charge,
    snapshot::{Binding, Role, Snapshot},
};

const MAX_SPARE_LISTS: usize = 256;
const MAX_SPARE_CAPACITY: usize = 16;

thread_local! {
    /// Lists that decisions have finished with. Held inline instead, they would make a decision several
    /// hundred bytes to copy at each return and await.
    static SPARE_LISTS: RefCell<Vec<Vec<LimitResult>>> = const { RefCell::new(Vec::new()) };
}

/// One limit's answer. A limit that charged several counters answers once, at its worst.
#[derive(Clone, Copy)]
pub(crate) struct LimitResult {
    pub(crate) outcome: Outcome,
    /// Tells the limit's keys apart.
    pub(super) owner: u64,
    pub(super) cost: u64,
    pub(crate) limit: u32,
    numbers: NumbersFrom,
    /// In an Envoy call, the first descriptor to reach this counter.
    pub(crate) descriptor: u16,
    /// It is in `quota_mode` and has no room, and another such limit answers for it.
    pub(crate) is_set_aside: bool,
    /// The request waited in this limit's queue for a permit.
    pub(crate) has_queued: bool,
    /// It is from the key's own counter, and not from its ban or its preflights.
    is_own: bool,
}

/// Where to find the binding that gave a result its numbers.
#[derive(Clone, Copy)]
enum NumbersFrom {
    /// In the snapshot, at this tier of the limit.
    Tier(u32),
    /// At this position of [`Results::kept`].
    Override(u32),
    Throttle(u32),
}

impl LimitResult {
    /// The greatest decides.
    #[inline]
    pub(crate) fn severity(&self) -> impl Ord + use<> {
        let retry = self.outcome.retry();
        let remaining = if retry.is_some() { 0 } else { self.outcome.remaining() };
        (!self.is_set_aside, retry, Reverse(remaining), Reverse(self.limit))
    }

    #[inline]
    pub(crate) fn refuses(&self) -> bool {
        !self.outcome.fits() && !self.is_set_aside
    }

    /// Takes in another counter of the same limit.
    fn merge(&mut self, other: Self) {
        let is_throttled = matches!(self.numbers, NumbersFrom::Throttle(_));
        let capacity = self.outcome.capacity().min(other.outcome.capacity());
        let badness = |result: &Self| {
            (result.outcome.retry(), Reverse(result.outcome.remaining()), result.outcome.delay())
        };
        if badness(&other) > badness(self) {
            (self.outcome, self.owner) = (other.outcome, other.owner);
            // A throttle's binding gives the rate in force, and a ban has no numbers of its own to give.
            if !is_throttled && other.is_own {
                self.numbers = other.numbers;
            }
        }
        if is_throttled {
            self.outcome =
                self.outcome.with_amounts(capacity, self.outcome.remaining().min(capacity));
        }
    }
}

/// What is held back from a request is not among what remains for it.
fn without_holdback(charge: &Charge<'_>, outcome: Outcome) -> Outcome {
    let whole = &charge.binding.rule.whole;
    let most = outcome.capacity() + whole.most_at_once() - whole.capacity();
    outcome.with_amounts(
        outcome.capacity().saturating_sub(charge.holdback.reduction_of(whole, most)),
        outcome.remaining().saturating_sub(charge.holdback.amount(whole, most)),
    )
}

/// The results of the enforced limits in the order of the file, and after them those of the shadow limits.
pub(crate) struct Results {
    list: Vec<LimitResult>,
    enforced: usize,
    /// The bindings of throttles and of operators' overrides, which the snapshot does not list.
    kept: Vec<Arc<Binding>>,
}

impl Results {
    /// The counters of one limit and descriptor must be added one after another.
    #[inline(always)]
    pub(crate) fn add(&mut self, charge: &Charge<'_>, outcome: Outcome) -> &mut LimitResult {
        let (binding, limit, newest) = (&**charge.binding, charge.position(), self.list.len());
        let is_usual = binding.role == Role::Own
            && binding.numbers.is_none()
            && charge.holdback.is_nothing()
            && !charge.is_shadow
            && newest == self.enforced
            && self.list.last().is_none_or(|last| last.limit != limit);
        // For speed it is written as the usual case, and corrected below if it is not.
        self.list.push(LimitResult {
            outcome,
            owner: charge.owner,
            cost: charge.cost,
            limit,
            numbers: NumbersFrom::Tier(binding.tier_index),
            descriptor: charge.descriptor,
            is_set_aside: false,
            has_queued: false,
            is_own: true,
        });
        if !is_usual {
            self.correct_newest(charge);
            return self.place_newest(charge.is_shadow);
        }
        self.enforced += 1;
        &mut self.list[newest]
    }

    #[cold]
    fn correct_newest(&mut self, charge: &Charge<'_>) {
        let Some(result) = self.list.last_mut() else { return };
        if !charge.holdback.is_nothing() {
            result.outcome = without_holdback(charge, result.outcome);
        }
        let is_throttle = matches!(charge.binding.role, Role::Throttle(_));
        result.is_own = is_throttle || charge.binding.role == Role::Own;
        if is_throttle || charge.binding.numbers.is_some() {
            let at = self.kept.len() as u32;
            result.numbers =
                if is_throttle { NumbersFrom::Throttle(at) } else { NumbersFrom::Override(at) };
            self.kept.push(Arc::clone(&charge.binding));
        }
    }

    /// Moves the newest result to the end of its group, or merges it with the one that is there.
    #[cold]
    fn place_newest(&mut self, is_shadow: bool) -> &mut LimitResult {
        let result = self.list.remove(self.list.len() - 1);
        let group = if is_shadow { self.enforced..self.list.len() } else { 0..self.enforced };
        let is_same =
            |last: &LimitResult| (last.limit, last.descriptor) == (result.limit, result.descriptor);
        if self.list[group.clone()].last().is_some_and(is_same) {
            self.list[group.end - 1].merge(result);
            return &mut self.list[group.end - 1];
        }
        self.list.insert(group.end, result);
        self.enforced += usize::from(!is_shadow);
        &mut self.list[group.end]
    }

    #[inline]
    pub(crate) fn enforced(&self) -> &[LimitResult] {
        &self.list[..self.enforced]
    }

    #[inline]
    pub(crate) fn in_shadow(&self) -> &[LimitResult] {
        &self.list[self.enforced..]
    }

    /// The binding that gave one of these results its numbers.
    #[inline]
    pub(super) fn binding_of<'a>(
        &'a self,
        result: &LimitResult,
        snapshot: &'a Snapshot,
    ) -> &'a Binding {
        match result.numbers {
            NumbersFrom::Tier(tier) => &snapshot.limit(result.limit).tiers[tier as usize],
            NumbersFrom::Override(at) | NumbersFrom::Throttle(at) => &self.kept[at as usize],
        }
    }

    pub(crate) fn all(&self) -> &[LimitResult] {
        &self.list
    }
}

impl Default for Results {
    #[inline]
    fn default() -> Self {
        let spare = SPARE_LISTS.try_with(|spares| spares.borrow_mut().pop());
        Self { list: spare.ok().flatten().unwrap_or_default(), enforced: 0, kept: Vec::new() }
    }
}

impl Drop for Results {
    #[inline]
    fn drop(&mut self) {
        let mut list = std::mem::take(&mut self.list);
        list.clear();
        if (1..=MAX_SPARE_CAPACITY).contains(&list.capacity()) {
            let _ = SPARE_LISTS.try_with(|spares| {
                let mut spares = spares.borrow_mut();
                if spares.len() < MAX_SPARE_LISTS {
                    spares.push(list);
                }
            });
        }
    }
}
