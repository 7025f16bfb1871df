//! The stand-in for a key. No key text is kept.

use polymur_hash::PolymurHash;

/// A keyed hash of a limit and a key.
///
/// 80 bits tell counters apart: `order`, `check` and the low 8 bits of `shard`. Among 100 million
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
/// Their bound on collisions holds for any keys chosen without knowing the seeds, and no
/// seed or fingerprint is ever shown to a client. They take a third of SipHash's time.
#[derive(Clone)]
pub(crate) struct Fingerprinter([PolymurHash; 2]);

impl Fingerprinter {
    /// Fingerprints are saved with what gives their seeds, so one seed must always give the same ones.
    pub(crate) fn new([a, b, c, d]: [u64; 4]) -> Self {
        Self([PolymurHash::from_u64x2_seed(a, b), PolymurHash::from_u64x2_seed(c, d)])
    }

    pub(crate) fn random() -> Self {
        Self::new(std::array::from_fn(|_| crate::random::number()))
    }

    #[inline(always)]
    pub(crate) fn of(&self, key: &[u8]) -> Fingerprint {
        let (first, second) = (self.0[0].hash(key), self.0[1].hash(key));
        Fingerprint::new(second, first as u8, (first >> 32) as u8)
    }
}

impl Fingerprint {
    /// A store with more than 256 shards takes the other bits from `order`, so these three are all there is.
    #[inline(always)]
    pub(super) fn new(order: u64, shard: u8, check: u8) -> Self {
        let order = order.min(u64::MAX - 1);
        Self { order, shard: u32::from(shard) | (order as u32) << 8, check }
    }

    /// Enough to tell keys apart in statistics.
    #[inline]
    pub(crate) fn short(self) -> u64 {
        self.order
    }

    pub(super) fn to_bytes(self) -> [u8; 10] {
        let [a, b, c, d, e, f, g, h] = self.order.to_le_bytes();
        [a, b, c, d, e, f, g, h, self.shard as u8, self.check]
    }

    pub(super) fn from_bytes([order @ .., shard, check]: [u8; 10]) -> Self {
        Self::new(u64::from_le_bytes(order), shard, check)
    }
}
