//! Every rule the store has been used with. A slot names the rule that wrote it, so that it can be
//! reclaimed, or converted to a new rate, long after that rule left the policy.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use parking_lot::{RwLock, RwLockReadGuard};
use tidegate_core::Rule;

use super::slot::MAX_RULES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct RuleId(pub(super) u32);

/// A rule that a store knows.
#[derive(Clone, Debug)]
pub(crate) struct KnownRule {
    pub(super) id: RuleId,
    pub(crate) rule: Rule,
    /// Whether changes made under it go to the journal. Two users of one rule may differ in this.
    pub(super) is_journaled: bool,
    /// While a clone of this exists outside the registry, the id is not given to another rule.
    in_use: Arc<()>,
}

impl KnownRule {
    pub(crate) fn journaled(self, is_journaled: bool) -> Self {
        Self { is_journaled, ..self }
    }
}

/// The store cannot tell any more rules apart.
#[derive(Debug, thiserror::Error)]
#[error("more than {MAX_RULES} different rates are in use at once")]
pub(crate) struct TooManyRates;

#[derive(Default)]
pub(super) struct Rules(RwLock<Registry>);

#[derive(Default)]
struct Registry {
    by_id: Vec<KnownRule>,
    ids: HashMap<Rule, RuleId>,
    free: Vec<RuleId>,
}

impl Registry {
    fn add(&mut self, rule: &Rule) -> KnownRule {
        let id = self.free.pop().unwrap_or(RuleId(self.by_id.len() as u32));
        let known =
            KnownRule { id, rule: rule.clone(), is_journaled: false, in_use: Arc::default() };
        match self.by_id.get_mut(id.0 as usize) {
            Some(freed) => *freed = known.clone(),
            None => self.by_id.push(known.clone()),
        }
        self.ids.insert(rule.clone(), id);
        known
    }
}

impl Rules {
    pub(super) fn starting_with(rule: Rule) -> (Self, KnownRule) {
        let mut registry = Registry::default();
        let known = registry.add(&rule);
        (Self(RwLock::new(registry)), known)
    }

    pub(super) fn register(&self, rule: &Rule) -> Result<KnownRule, TooManyRates> {
        let mut registry = self.0.write();
        if let Some(id) = registry.ids.get(rule) {
            return Ok(registry.by_id[id.0 as usize].clone());
        }
        if registry.by_id.len() == MAX_RULES && registry.free.is_empty() {
            return Err(TooManyRates);
        }
        Ok(registry.add(rule))
    }

    /// Stops handing out the ids that nothing holds, and returns them. Counters may still name them.
    pub(super) fn retire_unused(&self) -> HashSet<RuleId> {
        let Registry { by_id, ids, free } = &mut *self.0.write();
        let unused = by_id.iter().filter(|known| Arc::strong_count(&known.in_use) == 1);
        let unused: HashSet<_> = unused.map(|known| known.id).collect();
        ids.retain(|_, id| !unused.contains(id));
        free.clear();
        unused
    }

    pub(super) fn free(&self, ids: HashSet<RuleId>) {
        self.0.write().free.extend(ids);
    }

    pub(super) fn read(&self) -> RuleLookup<'_> {
        RuleLookup(self.0.read())
    }
}

pub(super) struct RuleLookup<'a>(RwLockReadGuard<'a, Registry>);

impl RuleLookup<'_> {
    pub(super) fn get(&self, id: RuleId) -> &Rule {
        &self.known(id).rule
    }

    pub(super) fn known(&self, id: RuleId) -> &KnownRule {
        &self.0.by_id[id.0 as usize]
    }
}
