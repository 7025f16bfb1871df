//! Every rule the store has been used with. A slot names the rule that wrote it, so that it can be
//! reclaimed, or converted to a new rate, long after that rule left the policy.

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
pub struct TooManyRates;

#[derive(Default)]
pub(super) struct Rules(RwLock<Vec<Rule>>);

impl Rules {
    pub(super) fn starting_with(rule: Rule) -> (Self, KnownRule) {
        (Self(RwLock::new(vec![rule.clone()])), KnownRule { id: RuleId(0), rule })
    }

    pub(super) fn register(&self, rule: &Rule) -> Result<KnownRule, TooManyRates> {
        let mut rules = self.0.write();
        let index = rules.iter().position(|known| known == rule).unwrap_or(rules.len());
        if index == MAX_RULES {
            return Err(TooManyRates);
        }
        if index == rules.len() {
            rules.push(rule.clone());
        }
        Ok(KnownRule { id: RuleId(index as u32), rule: rule.clone() })
    }

    pub(super) fn read(&self) -> RuleLookup<'_> {
        RuleLookup(self.0.read())
    }
}

pub(super) struct RuleLookup<'a>(RwLockReadGuard<'a, Vec<Rule>>);

impl RuleLookup<'_> {
    pub(super) fn get(&self, id: RuleId) -> &Rule {
        &self.0[id.0 as usize]
    }
}
