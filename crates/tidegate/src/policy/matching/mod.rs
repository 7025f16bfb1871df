//! Whether a request is one that a rule is about.

mod index;
mod pattern;

use std::{fmt, sync::Arc};

use foldhash::HashSet;
use regex_automata::meta::Regex;

use super::attributes::{Read, View, address::Networks, value::Value};
pub(crate) use index::{Candidates, Index};
pub(crate) use pattern::Pattern;

/// Matchers of which any may hold.
#[derive(Clone, Default)]
pub(crate) struct AnyOf {
    pub(crate) matchers: Vec<Matcher>,
    index: Index,
}

/// Conditions that must all hold.
#[derive(Clone)]
pub(crate) struct Matcher(pub(crate) Vec<Condition>);

#[derive(Clone)]
pub(crate) struct Condition {
    pub(crate) read: Read,
    pub(crate) test: Test,
    /// For people: `path is /a or /b`.
    pub(crate) wording: String,
    /// Each value, as it was written.
    pub(crate) values: Arc<[String]>,
}

/// Ways for a value to pass, of which any will do.
#[derive(Clone, Default)]
pub(crate) struct Test {
    pub(crate) any_value: bool,
    pub(crate) exact: HashSet<Box<str>>,
    pub(crate) patterns: Vec<Pattern>,
    pub(crate) regexes: Vec<Regex>,
    pub(crate) networks: Networks,
    pub(crate) is_path: bool,
}

impl AnyOf {
    pub(crate) fn new(matchers: Vec<Matcher>) -> Self {
        Self { index: Index::new(matchers.iter().map(std::slice::from_ref)), matchers }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.matchers.is_empty()
    }

    /// The first matcher that holds.
    #[inline(always)]
    pub(crate) fn find(&self, view: &View<'_>) -> Option<&Matcher> {
        if self.is_empty() {
            return None;
        }
        self.search(view)
    }

    fn search(&self, view: &View<'_>) -> Option<&Matcher> {
        let holds = |matcher: &&Matcher| matcher.failure(view).is_none();
        if let [only] = &self.matchers[..] {
            return Some(only).filter(holds);
        }
        let mut found = Candidates::new();
        let candidates = self.index.candidates(std::slice::from_ref(view), &mut found).iter();
        candidates.map(|&at| &self.matchers[at as usize]).find(holds)
    }

    /// Whether one would hold if the request's rejected credential had been accepted, and had fitted it.
    pub(crate) fn might_hold(&self, view: &View<'_>) -> bool {
        let might =
            |condition: &Condition| condition.holds(view) || view.is_rejected(&condition.read);
        self.matchers.iter().any(|matcher| matcher.0.iter().all(might))
    }

    /// For what works in the caller's favour: it must hold however the request is read.
    #[inline(always)]
    pub(crate) fn holds_for_all(&self, views: &[View<'_>]) -> bool {
        !self.is_empty() && views.iter().all(|view| self.find(view).is_some())
    }
}

impl Matcher {
    /// The first condition that does not hold.
    #[inline]
    pub(crate) fn failure(&self, view: &View<'_>) -> Option<&Condition> {
        self.0.iter().find(|condition| !condition.holds(view))
    }
}

impl Condition {
    #[inline]
    fn holds(&self, view: &View<'_>) -> bool {
        view.with(&self.read, |found| self.test.passes(&found.value)) == Some(true)
    }
}

impl Test {
    #[inline]
    fn passes(&self, value: &Value<'_>) -> bool {
        let has_shape = |text: &str| {
            self.patterns.iter().any(|pattern| pattern.matches(text))
                || self.regexes.iter().any(|regex| regex.is_match(text))
        };
        match value {
            _ if self.any_value => true,
            Value::Ip(ip) if self.networks.find(*ip).is_some() => true,
            // Saves spelling the address out.
            Value::Ip(_) if self.patterns.is_empty() && self.regexes.is_empty() => false,
            _ => value
                .find_in_text(|text| (self.exact.contains(text) || has_shape(text)).then_some(()))
                .is_some(),
        }
    }
}

impl fmt::Display for Matcher {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let conditions: Vec<&str> = self.0.iter().map(|condition| &*condition.wording).collect();
        out.write_str(&if conditions.is_empty() {
            "anything holds".into()
        } else {
            conditions.join(" and ")
        })
    }
}

impl fmt::Display for AnyOf {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&list_some(self.matchers.iter().map(Matcher::to_string), ", or "))
    }
}

/// The first few of a list that may be thousands long.
pub(crate) fn list_some(items: impl ExactSizeIterator<Item = String>, between: &str) -> String {
    const SHOWN: usize = 5;
    let more =
        items.len().checked_sub(SHOWN).filter(|&more| more > 0).map(|more| format!("{more} more"));
    items.take(SHOWN).chain(more).collect::<Vec<_>>().join(between)
}
