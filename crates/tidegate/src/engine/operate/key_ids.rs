//! The ids that name keys in logs and in the admin API.

use parking_lot::RwLock;

use crate::secrecy::Secret;

/// Makes ids with a keyed digest. From a plain one, anyone who reads the log could work out a short API key.
pub(in crate::engine) struct KeyIds(RwLock<Secret>);

impl KeyIds {
    /// The seed is saved with the state, so a key keeps its id over a restart.
    pub(in crate::engine) fn new(seed: &[u8; 32]) -> Self {
        Self(RwLock::new(Secret(Secret(*seed).digest(b"key ids"))))
    }

    /// `digest` is the plain digest, by which the stores know the key.
    pub(super) fn of(&self, digest: u128) -> String {
        format!("{:032x}", self.0.read().number(&digest.to_be_bytes()))
    }

    /// Takes on the fleet's secret, so that a key has the same id on every node. False if Redis is down.
    #[cfg(feature = "redis")]
    pub(super) async fn share(&self, redis: &crate::store::redis::RedisStore) -> bool {
        let Secret(ours) = *self.0.read();
        let Some(shared) = redis.share_secret(ours).await else { return false };
        *self.0.write() = Secret(shared);
        true
    }
}
