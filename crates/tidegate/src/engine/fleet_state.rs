//! What a node of a fleet has to remember over a restart, in case Redis is down then or has lost something.
//!
//! This is stored data: `tidegate-fleet 1`, a line end, JSON, and the SHA-256 of all that in 32 bytes.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Engine, StateError};
use crate::{snapshot::Control, store::fleet::SavedOutage};

const HEAD: &[u8] = b"tidegate-fleet 1\n";
/// After this long, a counter may have been reset without the node having heard of it.
const KNOWLEDGE_LASTS: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
struct FleetState {
    nodes: u64,
    controls: Vec<Control>,
    counters: SavedOutage,
}

#[doc(hidden)]
impl Engine {
    /// The fleet's size, the controls, and what this node owes Redis. With `is_last` it has all that the node knows
    /// of the counters too. `None` without Redis. While all is well, the bytes stay the same.
    pub fn save_fleet_state(&self, is_last: bool) -> Option<Vec<u8>> {
        let fleet = self.node.store.fleet.as_ref()?;
        let state = FleetState {
            nodes: fleet.shared.nodes(),
            controls: self.node.environment.controls.in_force(self.node.clock().now()),
            counters: fleet.save(is_last),
        };
        let mut bytes = HEAD.to_vec();
        serde_json::to_writer(&mut bytes, &state).ok()?;
        let digest = Sha256::digest(&bytes);
        bytes.extend(digest);
        Some(bytes)
    }

    /// Takes in what a node saved `age` ago. Its debts become this node's only if that node `has_stopped`.
    pub fn restore_fleet_state(
        &self,
        bytes: &[u8],
        age: Duration,
        has_stopped: bool,
    ) -> Result<(), StateError> {
        let (covered, digest) = bytes.split_last_chunk::<32>().ok_or(StateError::Damaged)?;
        let json = covered.strip_prefix(HEAD).filter(|_| Sha256::digest(covered)[..] == digest[..]);
        let FleetState { nodes, controls, mut counters } =
            json.and_then(|json| serde_json::from_slice(json).ok()).ok_or(StateError::Damaged)?;
        let Some(fleet) = &self.node.store.fleet else { return Ok(()) };
        if !has_stopped {
            counters.backlog.clear();
        }
        if age > KNOWLEDGE_LASTS {
            counters.known.clear();
        }
        fleet.restore(counters);
        if fleet.shared.health().error.is_some() {
            fleet.shared.assume_nodes(nodes);
            self.node.follow_fleet_size();
        }
        // Once this node has the fleet's own controls, those are the truth.
        let table = &self.node.environment.controls;
        if table.version().is_empty() {
            for control in controls {
                table.set(control.id(), Some(control));
            }
        }
        Ok(())
    }
}
