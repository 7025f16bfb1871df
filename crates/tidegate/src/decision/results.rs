//! What each limit said to a request.

use std::{cell::RefCell, cmp::Reverse, sync::Arc};

use tidegate_core::Outcome;

use crate::{
    plan::Charge,
    snapshot::{Binding, Role},
};

const MAX_SPARE_LISTS: usize = 256;
const MAX_SPARE_CAPACITY: usize = 16;

thread_local! {
    /// Lists that decisions have finished with. Held inline instead, they would make a decision several
    /// hundred bytes to copy at each return and await.
    static SPARE_LISTS: RefCell<Vec<Vec<LimitResult>>> = const { RefCell::new(Vec::new()) };
}

/// One limit's answer. A limit that charged several counters answers once, at its worst.
pub(crate) struct LimitResult {
    pub(crate) outcome: Outcome,
    /// Set for a throttle or an operator's override. Any other binding is the snapshot's for this limit and tier.
    pub(super) binding: Option<Arc<Binding>>,
    /// Tells the limit's keys apart.
    pub(super) owner: u64,
    pub(super) cost: u64,
    pub(crate) limit: u32,
    pub(super) tier: u32,
    /// In an Envoy call, the first descriptor to reach this counter.
    pub(crate) descriptor: u16,
    /// It is in `quota_mode` and has no room, and another such limit answers for it.
    pub(crate) is_set_aside: bool,
    /// The request waited in this limit's queue for a permit.
    pub(crate) has_queued: bool,
    /// It is from the key's own counter, and not from its ban or its preflights.
    is_own: bool,
}

impl LimitResult {
    #[inline(always)]
    fn new(charge: &Charge<'_>, mut outcome: Outcome) -> Self {
        let binding = &**charge.binding;
        if !charge.holdback.is_nothing() {
            outcome = without_holdback(charge, outcome);
        }
        let is_own = matches!(binding.role, Role::Own | Role::Throttle(_));
        let is_special = binding.numbers.is_some() || matches!(binding.role, Role::Throttle(_));
        Self {
            outcome,
            binding: is_special.then(|| Arc::clone(&charge.binding)),
            owner: charge.owner,
            cost: charge.cost,
            limit: binding.limit.position,
            tier: binding.tier_index,
            descriptor: charge.descriptor,
            is_set_aside: false,
            has_queued: false,
            is_own,
        }
    }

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
    #[cold]
    fn merge(&mut self, other: Self) {
        let is_throttled =
            self.binding.as_ref().is_some_and(|binding| matches!(binding.role, Role::Throttle(_)));
        let capacity = self.outcome.capacity().min(other.outcome.capacity());
        let badness = |result: &Self| {
            (result.outcome.retry(), Reverse(result.outcome.remaining()), result.outcome.delay())
        };
        if badness(&other) > badness(self) {
            (self.outcome, self.owner) = (other.outcome, other.owner);
            // A throttle's binding gives the rate in force, and a ban has no numbers of its own to give.
            if !is_throttled && other.is_own {
                (self.tier, self.binding) = (other.tier, other.binding);
            }
        }
        if is_throttled {
            self.outcome =
                self.outcome.with_amounts(capacity, self.outcome.remaining().min(capacity));
        }
    }
}

/// What is held back from a request is not among what remains for it.
#[cold]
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
}

impl Results {
    /// The counters of one limit and descriptor must be added one after another.
    #[inline(always)]
    pub(crate) fn add(&mut self, charge: &Charge<'_>, outcome: Outcome) -> &mut LimitResult {
        self.list.push(LimitResult::new(charge, outcome));
        let newest = self.list.len() - 1;
        let follows_same_limit =
            self.list[..newest].last().is_some_and(|last| last.limit == charge.position());
        if charge.is_shadow || newest > self.enforced || follows_same_limit {
            return self.place_newest(charge.is_shadow);
        }
        self.enforced += 1;
        &mut self.list[newest]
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

    pub(crate) fn all(&self) -> &[LimitResult] {
        &self.list
    }
}

impl Default for Results {
    #[inline]
    fn default() -> Self {
        let spare = SPARE_LISTS.try_with(|spares| spares.borrow_mut().pop());
        Self { list: spare.ok().flatten().unwrap_or_default(), enforced: 0 }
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
