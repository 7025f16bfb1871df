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

use std::{
    collections::HashSet,
    io::{self, Write},
};

use sha2::{Digest, Sha256};
use tidegate_core::{Micros, SECOND};

use super::{
    Engine,
    journal::{self, Block, ControlsById, by_id},
};
use crate::{
    node::Node,
    snapshot::{Control, Effect},
    store::memory::{Fingerprint, MemoryStore, Records},
};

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
    /// What has changed since, oldest first.
    journal: Vec<Block>,
}

fn check_time(time: Micros) -> Result<(), StateError> {
    if time > crate::Clock::default().now() + 86_400 * SECOND {
        return Err(StateError::FromTheFuture);
    }
    Ok(())
}

impl SavedState {
    /// Reads the seed from the start of a saved state. Only states with the same seed can be merged.
    pub fn read_seed(mut input: impl io::Read) -> Option<[u8; 32]> {
        let mut head = [0; MAGIC.len() + 4 + 32];
        input.read_exact(&mut head).ok()?;
        head.strip_prefix(MAGIC)?.strip_prefix(&VERSION.to_le_bytes())?.try_into().ok()
    }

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
        check_time(time)?;
        Ok(Self { seed, time, controls, bytes, records, journal: Vec::new() })
    }

    /// Adds the changes that a [`Journal`](journal::Journal) wrote. It leaves out those that are older than this
    /// state or belong to another, and everything from the first damaged block on.
    pub fn add_journal(&mut self, bytes: &[u8]) -> Result<(), StateError> {
        for block in journal::read(bytes, &self.seed)? {
            check_time(block.time)?;
            if block.time >= self.time {
                self.journal.push(block);
            }
        }
        Ok(())
    }

    fn records(&self) -> Records<'_> {
        Records::new(&self.bytes[self.records.clone()])
    }

    /// The present by this state, since time never runs backwards for a counter whatever the clock has done.
    fn now(&self, node: &Node) -> Micros {
        let latest = self.journal.last().map_or(self.time, |block| block.time);
        node.store.memory.time_of_save(latest.max(node.clock().now()))
    }

    fn put_counters(&self, store: &MemoryStore, now: Micros, wanted: impl Fn(Fingerprint) -> bool) {
        store.restore(self.records(), now, &wanted);
        for block in &self.journal {
            store.restore(Records::new(&block.records), now, &wanted);
        }
    }

    fn latest_controls(&self) -> ControlsById {
        let mut controls = by_id(self.controls.clone());
        for (id, control) in self.journal.iter().flat_map(|block| &block.controls) {
            match control {
                Some(control) => controls.insert(id.clone(), control.clone()),
                None => controls.remove(id),
            };
        }
        controls
    }

    pub(super) fn restore(self, node: &Node) {
        self.put_counters(&node.store.memory, self.now(node), |_| true);
        for (id, control) in self.latest_controls() {
            node.environment.controls.set(id, Some(control));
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
        let mut digest = Sha256::new();
        let now = self.node.store.memory.time_of_save(self.node.clock().now());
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

    /// Takes on what another engine with the same seed counted and was told.
    ///
    /// `base` gives the state, with no journal, that both went on from. Without one, each key gets the greater
    /// of its two usages, and no control is lifted. It is called late, so that one state at a time is in memory.
    #[doc(hidden)]
    pub fn merge_state(&self, theirs: SavedState, base: impl FnOnce() -> Option<SavedState>) {
        let (memory, now) = (&self.node.store.memory, theirs.now(&self.node));
        let (counters, controls) = (memory.scratch(), theirs.latest_controls());
        theirs.put_counters(&counters, now, |_| true);
        drop(theirs);
        let base = base();
        memory.merge(&counters, base.as_ref().map(SavedState::records), now, |_| true);
        self.merge_controls(&controls, base.map(|base| base.controls).unwrap_or_default());
    }

    /// As [`merge_state`](Self::merge_state), where the base is `theirs` without its journal.
    #[doc(hidden)]
    pub fn merge_journal(&self, theirs: SavedState) {
        let (memory, now) = (&self.node.store.memory, theirs.now(&self.node));
        let changed = theirs.journal.iter().flat_map(|block| Records::new(&block.records).keys());
        let (changed, counters): (HashSet<_>, _) = (changed.collect(), memory.scratch());
        theirs.put_counters(&counters, now, |key| changed.contains(&key));
        memory.merge(&counters, Some(theirs.records()), now, |key| changed.contains(&key));
        self.merge_controls(&theirs.latest_controls(), theirs.controls);
    }

    /// Where both have set one control, this engine's stays, except that of two bans the longer does.
    fn merge_controls(&self, theirs: &ControlsById, base: Vec<Control>) {
        let controls = &self.node.environment.controls;
        let (ours, base) = (by_id(controls.in_force(self.node.clock().now())), by_id(base));
        for (id, control) in journal::differences(&base, theirs) {
            let gives_way = |own: &Control| {
                let ends_later = control.as_ref().is_some_and(|other| other.until > own.until);
                base.get(&id) == Some(own) || own.effect == Effect::Ban && ends_later
            };
            if ours.get(&id).is_none_or(gives_way) {
                controls.set(id, control);
            }
        }
    }
}
