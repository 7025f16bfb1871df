//! An engine's counters and controls as bytes, so that they can outlive its process.
//!
//! This is stored data. Numbers are little-endian.
//!
//! | Bytes | Hold |
//! |---|---|
//! | 15, 4 | `tidegate-state\n`, and the format's version |
//! | 32, 8 | The seed of the fingerprints, and the time in Unix microseconds |
//! | 8, that many | The controls, as a JSON array |
//! | The rest | The counters, as `store/memory/records.rs` writes them |
//! | 32 | The SHA-256 of all the above |

use std::io::{self, Write};

use sha2::{Digest, Sha256};
use tidegate_core::{Micros, SECOND};

use super::Engine;
use crate::{node::Node, snapshot::Control, store::memory::Records};

const MAGIC: &[u8; 15] = b"tidegate-state\n";
const VERSION: u32 = 1;

/// Bytes that are not a whole saved state that this version can use.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StateError {
    /// It is something else, cut short or changed.
    #[error("it is damaged")]
    Damaged,
    /// A later release wrote it.
    #[error("it is in format {0}, and this version reads format {VERSION}")]
    Newer(u32),
    /// Its counters would not refill until then.
    #[error("it was written more than a day in the future")]
    FromTheFuture,
}

/// What [`Engine::save_state`] wrote, checked. Give it to [`EngineBuilder::restore`](crate::EngineBuilder::restore).
pub struct SavedState {
    pub(crate) seed: [u8; 32],
    time: Micros,
    controls: Vec<Control>,
    bytes: Vec<u8>,
    records: std::ops::Range<usize>,
}

impl SavedState {
    /// Checks every byte, so that nothing is restored from a damaged state.
    pub fn new(bytes: Vec<u8>) -> Result<Self, StateError> {
        let rest = bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk);
        let (version, rest) = rest.ok_or(StateError::Damaged)?;
        let read = || {
            let (covered, digest) = bytes.split_last_chunk::<32>()?;
            let rest = rest
                .get(..rest.len().checked_sub(32)?)
                .filter(|_| Sha256::digest(covered)[..] == digest[..])?;
            let (seed, rest) = rest.split_first_chunk()?;
            let (time, rest) = rest.split_first_chunk()?;
            let (length, rest) = rest.split_first_chunk()?;
            let (controls, records) =
                rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
            let controls = serde_json::from_slice(controls)
                .ok()
                .filter(|_| Records::new(records).reads_to_the_end())?;
            Some((
                *seed,
                u64::from_le_bytes(*time),
                controls,
                covered.len() - records.len()..covered.len(),
            ))
        };
        let (seed, time, controls, records) = match u32::from_le_bytes(*version) {
            VERSION => read().ok_or(StateError::Damaged)?,
            0 | 1_000.. => return Err(StateError::Damaged),
            later => return Err(StateError::Newer(later)),
        };
        if time > crate::Clock::default().now() + 86_400 * SECOND {
            return Err(StateError::FromTheFuture);
        }
        Ok(Self { seed, time, controls, bytes, records })
    }

    pub(super) fn restore(self, node: &Node) {
        // Time never runs backwards for a counter, whatever the clock has done meanwhile.
        let now = self.time.max(node.clock().now());
        node.store.memory.restore(Records::new(&self.bytes[self.records]), now);
        for control in self.controls {
            node.environment.controls.set(control.id(), Some(control));
        }
    }
}

impl std::fmt::Debug for SavedState {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("SavedState").field("bytes", &self.bytes.len()).finish_non_exhaustive()
    }
}

impl Engine {
    /// Writes the counters in memory, but for permits, and the controls. No key's text is among them.
    ///
    /// Requests go on meanwhile. Keep it private: with it, a guess at a key can be checked.
    #[doc(hidden)]
    pub fn save_state(&self, mut out: impl Write) -> io::Result<()> {
        let (mut digest, now) = (Sha256::new(), self.node.clock().now());
        let mut write = |bytes: &[u8]| {
            digest.update(bytes);
            out.write_all(bytes)
        };

        let controls = serde_json::to_vec(&self.node.environment.controls.in_force(now))?;
        let length = (controls.len() as u64).to_le_bytes();
        write(
            &[
                &MAGIC[..],
                &VERSION.to_le_bytes(),
                &self.node.environment.seed,
                &now.to_le_bytes(),
                &length,
                &controls,
            ]
            .concat(),
        )?;
        self.node.store.memory.save(now, &mut write)?;
        out.write_all(&digest.finalize())
    }
}
