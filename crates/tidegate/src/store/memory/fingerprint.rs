//! The stand-in for a key. No key text is kept.

use std::hash::{BuildHasher, RandomState};

use polymur_hash::PolymurHash;

/// A keyed hash of a limit and a key.
///
/// 80 bits tell counters apart: `order`, `check` and at least 8 bits of `shard`. Among 100 million
/// keys, two share a counter with a chance of 4 in a billion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Fingerprint {
    /// Never `u64::MAX`, which marks an empty slot.
    pub(super) order: u64,
    pub(super) shard: u32,
    pub(super) check: u8,
}

/// Two independent universal hashes under secret seeds.
///
/// Their bound on collisions holds for any keys chosen without knowing the seeds, and neither a
/// seed nor a fingerprint ever leaves the store. They take a third of SipHash's time.
#[derive(Clone)]
pub(crate) struct Fingerprinter([PolymurHash; 2]);

impl Fingerprinter {
    /// One `secret` and `scope` always give the same fingerprints, and different scopes give
    /// unrelated ones.
    pub(crate) fn new(secret: &RandomState, scope: &[u8]) -> Self {
        let seed = |nth: u8| secret.hash_one((scope, nth));
        Self([0, 2].map(|nth| PolymurHash::from_u64x2_seed(seed(nth), seed(nth + 1))))
    }

    #[inline(always)]
    pub(crate) fn of(&self, key: &[u8]) -> Fingerprint {
        let (first, second) = (self.0[0].hash(key), self.0[1].hash(key));
        Fingerprint {
            order: second.min(u64::MAX - 1),
            shard: first as u32,
            check: (first >> 32) as u8,
        }
    }
}
