//! The ids that name keys in logs and in the admin API.

use parking_lot::RwLock;

use crate::{secrecy::Secret, store::fleet::SharedStore};

/// Makes ids with a keyed digest. From a plain one, anyone who reads the log could work out a short API key.
pub(crate) struct KeyIds(RwLock<Secret>);

impl KeyIds {
    /// The seed is saved with the state, so a key keeps its id over a restart.
    pub(crate) fn new(seed: &[u8; 32]) -> Self {
        Self(RwLock::new(Secret(Secret(*seed).digest(b"key ids"))))
    }

    /// `digest` is the plain digest, by which the stores know the key.
    pub(crate) fn of(&self, digest: u128) -> String {
        format!("{:032x}", self.0.read().number(&digest.to_be_bytes()))
    }

    /// Takes on the fleet's secret, so that a key has the same id on every node.
    pub(crate) async fn share(&self, shared: &dyn SharedStore) {
        let Secret(ours) = *self.0.read();
        if let Ok(secret) = shared.share_secret(ours).await {
            *self.0.write() = Secret(secret);
        }
    }
}
