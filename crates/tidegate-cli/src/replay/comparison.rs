//! Who one policy refuses and the other does not.

use std::{cmp::Reverse, rc::Rc};

use foldhash::HashMap;

use super::{
    leaders::{Leaders, Weight},
    report::{Against, Change, ChangedClient},
    run::Fate,
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    New,
    Old,
}

#[derive(Default)]
pub(super) struct Comparison {
    /// Requests that only one policy has decided so far, as the other has them in a queue.
    half_decided: HashMap<u64, Option<Rc<str>>>,
    clients: Leaders<Refusals>,
    newly_refused: u64,
    no_longer_refused: u64,
}

#[derive(Default)]
struct Refusals {
    before: u64,
    after: u64,
}

impl Weight for Refusals {
    fn weight(&self) -> u64 {
        self.before.max(self.after)
    }
}

impl Comparison {
    pub(super) fn note(&mut self, side: Side, fate: &Fate) {
        let Some(other) = self.half_decided.remove(&fate.number) else {
            return drop(self.half_decided.insert(fate.number, fate.refused.clone()));
        };
        let (old, new) =
            if side == Side::Old { (&fate.refused, &other) } else { (&other, &fate.refused) };
        self.newly_refused += u64::from(new.is_some() && old.is_none());
        self.no_longer_refused += u64::from(old.is_some() && new.is_none());
        // A request that both refuse is one client's, whatever each limit calls that client.
        if let Some(client) = new.as_ref().or(old.as_ref()) {
            self.clients.update(client, |refusals| {
                refusals.before += u64::from(old.is_some());
                refusals.after += u64::from(new.is_some());
            });
        }
    }

    pub(super) fn report(&self, policy: &str, refused: u64, top: usize) -> Against {
        let change = |requests, order: fn(&Refusals) -> (u64, u64)| {
            let changed =
                self.clients.kept.iter().map(|(name, refusals)| (order(refusals), name, refusals));
            let mut changed: Vec<_> = changed.filter(|((less, more), ..)| more > less).collect();
            changed.sort_unstable_by_key(|((less, more), name, _)| (Reverse(more - less), *name));
            let listed = |(_, name, refusals): &(_, &String, &Refusals)| ChangedClient {
                client: (*name).clone(),
                refused_before: refusals.before,
                refused_after: refusals.after,
            };
            Change {
                requests,
                clients: changed.iter().filter(|((less, _), ..)| *less == 0).count() as u64,
                top_clients: changed.iter().take(top).map(listed).collect(),
            }
        };
        Against {
            policy: policy.to_owned(),
            refused,
            newly_refused: change(self.newly_refused, |refusals| (refusals.before, refusals.after)),
            no_longer_refused: change(self.no_longer_refused, |refusals| {
                (refusals.after, refusals.before)
            }),
            clients_are_estimated: self.clients.has_forgotten,
        }
    }
}
