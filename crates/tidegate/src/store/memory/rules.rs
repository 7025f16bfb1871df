//! Every rule the store has been used with. A slot names the rule that wrote it, so that it can be
//! reclaimed, or converted to a new rate, long after that rule left the policy.

use std::collections::HashMap;

use parking_lot::{RwLock, RwLockReadGuard};
use tidegate_core::Rule;

use super::slot::MAX_RULES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RuleId(pub(super) u32);

/// A rule that a store knows.
#[derive(Clone, Debug)]
pub(crate) struct KnownRule {
    pub(super) id: RuleId,
    pub(crate) rule: Rule,
}

/// The store cannot tell any more rules apart.
#[derive(Debug, thiserror::Error)]
#[error("more than {MAX_RULES} different rates since this process started; restart it")]
pub(crate) struct TooManyRates;

#[derive(Default)]
pub(super) struct Rules(RwLock<Registry>);

#[derive(Default)]
struct Registry {
    by_id: Vec<Rule>,
    ids: HashMap<Rule, RuleId>,
}

impl Registry {
    fn add(&mut self, rule: &Rule) -> RuleId {
        *self.ids.entry(rule.clone()).or_insert_with(|| {
            self.by_id.push(rule.clone());
            RuleId(self.by_id.len() as u32 - 1)
        })
    }
}

impl Rules {
    pub(super) fn starting_with(rule: Rule) -> (Self, KnownRule) {
        let mut registry = Registry::default();
        let id = registry.add(&rule);
        (Self(RwLock::new(registry)), KnownRule { id, rule })
    }

    pub(super) fn register(&self, rule: &Rule) -> Result<KnownRule, TooManyRates> {
        let mut registry = self.0.write();
        if registry.by_id.len() == MAX_RULES && !registry.ids.contains_key(rule) {
            return Err(TooManyRates);
        }
        Ok(KnownRule { id: registry.add(rule), rule: rule.clone() })
    }

    pub(super) fn read(&self) -> RuleLookup<'_> {
        RuleLookup(self.0.read())
    }
}

pub(super) struct RuleLookup<'a>(RwLockReadGuard<'a, Registry>);

impl RuleLookup<'_> {
    pub(super) fn get(&self, id: RuleId) -> &Rule {
        &self.0.by_id[id.0 as usize]
    }
}
