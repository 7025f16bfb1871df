//! Tokens that have been verified. A signature costs tens of microseconds, and a client repeats its token.

use std::{hash::BuildHasher, sync::Arc};

use parking_lot::Mutex;

use super::Claims;

const MAX_TOKENS: usize = 16_384;
/// A token can be in any of this many places, so that few push each other out before all are full.
const WAYS: usize = 16;
const MAX_TOKEN_BYTES: usize = 4_096;

pub(super) struct Cache {
    /// In each set the oldest entry comes first.
    sets: Box<[Mutex<Vec<Entry>>]>,
    hasher: foldhash::fast::RandomState,
}

struct Entry {
    hash: u64,
    token: Box<str>,
    claims: Arc<Claims>,
}

impl Default for Cache {
    fn default() -> Self {
        let sets = (0..MAX_TOKENS / WAYS).map(|_| Mutex::default()).collect();
        Self { sets, hasher: Default::default() }
    }
}

impl Cache {
    pub(super) fn get(&self, token: &str) -> Option<Arc<Claims>> {
        let hash = self.hasher.hash_one(token);
        let set = self.sets[hash as usize % self.sets.len()].lock();
        let entry = set.iter().find(|entry| entry.hash == hash && *entry.token == *token)?;
        Some(entry.claims.clone())
    }

    pub(super) fn insert(&self, token: &str, claims: Arc<Claims>) {
        if token.len() > MAX_TOKEN_BYTES {
            return;
        }
        let hash = self.hasher.hash_one(token);
        let mut set = self.sets[hash as usize % self.sets.len()].lock();
        if set.len() == WAYS {
            set.remove(0);
        }
        set.push(Entry { hash, token: token.into(), claims });
    }
}
