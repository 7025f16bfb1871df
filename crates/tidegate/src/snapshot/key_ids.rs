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

    /// The number of the ticket for the request that a gateway knows by this id. The id alone does not give it away.
    pub(crate) fn ticket_number(&self, request_id: &str) -> u128 {
        // The label makes this longer than any key's digest, so no ticket is a key's id.
        self.0.read().number(&[b"ticket of request ", request_id.as_bytes()].concat())
    }

    /// Takes on the fleet's secret, so that a key has the same id on every node.
    pub(crate) async fn share(&self, shared: &dyn SharedStore) {
        let Secret(ours) = *self.0.read();
        if let Ok(secret) = shared.share_secret(ours).await {
            *self.0.write() = Secret(secret);
        }
    }
}
