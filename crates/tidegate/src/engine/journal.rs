//! What has changed since an engine's state was saved, as blocks of bytes to append to a file.
//!
//! This is stored data. Numbers are little-endian. A journal is `tidegate-journal\n`, the format's version in
//! 4 bytes, and any number of blocks:
//!
//! | Bytes | Hold |
//! |---|---|
//! | 8 | The time in Unix microseconds |
//! | 8, that many | The controls that changed, as a JSON array of `[id, control or null]` |
//! | 8, that many | The counters that changed, as `store/memory/records.rs` writes them |
//! | 32 | The SHA-256 of the saved state's seed and all the above |
//!
//! A block holds states and not amounts, so it does no harm to read one that the saved state already covers.

use std::{collections::BTreeMap, sync::Arc};

use sha2::{Digest, Sha256};
use tidegate_core::Micros;

use super::{Engine, StateError};
use crate::{node::Node, snapshot::Control, store::memory::Records};

const MAGIC: &[u8; 17] = b"tidegate-journal\n";
const VERSION: u32 = 1;

pub(super) type ControlsById = BTreeMap<String, Control>;
/// A control's id, with `None` if it was lifted.
type ControlChange = (String, Option<Control>);

pub(super) fn by_id(controls: Vec<Control>) -> ControlsById {
    controls.into_iter().map(|control| (control.id(), control)).collect()
}

/// What turns `old` into `new`.
pub(super) fn differences(old: &ControlsById, new: &ControlsById) -> Vec<ControlChange> {
    let lifted = old.keys().filter(|id| !new.contains_key(*id));
    let set = new.iter().filter(|(id, control)| old.get(*id) != Some(control)).map(|(id, _)| id);
    lifted.chain(set).map(|id| (id.clone(), new.get(id).cloned())).collect()
}

fn checksum(seed: &[u8; 32], block: &[u8]) -> [u8; 32] {
    Sha256::new_with_prefix(seed).chain_update(block).finalize().into()
}

pub(super) struct Block {
    pub(super) time: Micros,
    pub(super) controls: Vec<ControlChange>,
    pub(super) records: Vec<u8>,
}

/// Splits off a part that starts with its length.
fn split_part(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)
}

fn split_block<'a>(bytes: &'a [u8], seed: &[u8; 32]) -> Option<(Block, &'a [u8])> {
    let (time, rest) = bytes.split_first_chunk()?;
    let (controls, rest) = split_part(rest)?;
    let (records, rest) = split_part(rest)?;
    let expected = checksum(seed, &bytes[..bytes.len() - rest.len()]);
    let rest = rest.strip_prefix(&expected)?;
    let controls = serde_json::from_slice(controls).ok()?;
    let block = Block { time: u64::from_le_bytes(*time), controls, records: records.to_vec() };
    Records::new(records).reads_to_the_end().then_some((block, rest))
}

/// The blocks before the first that is not whole. A crash may have cut the journal short at any byte.
pub(super) fn read(bytes: &[u8], seed: &[u8; 32]) -> Result<Vec<Block>, StateError> {
    let mut blocks = Vec::new();
    let head = bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk);
    let Some((version, mut rest)) = head else { return Ok(blocks) };
    if let later @ 2..1_000 = u32::from_le_bytes(*version) {
        return Err(StateError::Newer(later));
    }
    while let Some((block, after)) = split_block(rest, seed) {
        blocks.push(block);
        rest = after;
    }
    Ok(blocks)
}

/// Follows an engine's controls, resets and bans, and its counters of limits of an hour or longer.
/// An engine can have only one.
pub struct Journal {
    node: Arc<Node>,
    /// As of the last block.
    controls: ControlsById,
}

impl Journal {
    /// Starts from the engine's present state.
    pub fn new(engine: &Engine) -> Self {
        let node = engine.node.clone();
        node.store.memory.track_changes();
        Self { controls: by_id(node.environment.controls.in_force(node.clock().now())), node }
    }

    /// What a journal's file starts with.
    pub fn header() -> Vec<u8> {
        [&MAGIC[..], &VERSION.to_le_bytes()].concat()
    }

    /// What has changed since the last call. It is empty if nothing has.
    pub fn next_block(&mut self) -> serde_json::Result<Vec<u8>> {
        let (node, now) = (&self.node, self.node.clock().now());
        let in_force = by_id(node.environment.controls.in_force(now));
        let changed = differences(&self.controls, &in_force);
        let controls = serde_json::to_vec(&changed)?;
        self.controls = in_force;
        let records = node.store.memory.save_changes(now);
        if changed.is_empty() && records.is_empty() {
            return Ok(Vec::new());
        }
        // The time is taken last, so a state that is later than it has all that the block has.
        let mut block = node.store.memory.time_of_save(node.clock().now()).to_le_bytes().to_vec();
        for part in [controls, records] {
            block.extend((part.len() as u64).to_le_bytes());
            block.extend(part);
        }
        block.extend(checksum(&node.environment.seed, &block));
        Ok(block)
    }
}

impl std::fmt::Debug for Journal {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Journal").finish_non_exhaustive()
    }
}
