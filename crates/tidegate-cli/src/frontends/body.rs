//! A request's body, as it arrives in pieces, within bounds for each and for all together.

use std::time::Duration;

use bytes::{Bytes, BytesMut};

use crate::net::{BODIES, Reservation};

pub(super) const MAX_BODY_BYTES: usize = 1 << 20;
pub(super) const BODY_TIMEOUT: Duration = Duration::from_secs(10);
/// A body of this size is never turned away for the sake of others.
const SMALL: usize = 16 << 10;

pub(super) enum Overflow {
    TooLarge,
    NoRoom,
}

/// Nearly always it is one piece, which is not copied.
#[derive(Default)]
pub(super) struct Gathered {
    first: Bytes,
    joined: BytesMut,
    memory: Option<Reservation>,
}

impl Gathered {
    pub(super) fn so_far(&self) -> &[u8] {
        if self.joined.is_empty() { &self.first } else { &self.joined }
    }

    /// It may end up to `framing` bytes over the limit.
    #[inline]
    pub(super) fn add(&mut self, piece: Bytes, framing: usize) -> Result<(), Overflow> {
        let length = self.so_far().len() + piece.len();
        if length > MAX_BODY_BYTES + framing {
            return Err(Overflow::TooLarge);
        }
        if length > SMALL && !self.memory.get_or_insert_with(|| BODIES.empty()).grow_to(length) {
            return Err(Overflow::NoRoom);
        }
        if length == piece.len() {
            self.first = piece;
        } else {
            self.joined.extend_from_slice(&std::mem::take(&mut self.first));
            self.joined.extend_from_slice(&piece);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn finish(self) -> Bytes {
        if self.joined.is_empty() { self.first } else { self.joined.freeze() }
    }
}
