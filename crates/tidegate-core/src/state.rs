//! What one key has used.

use crate::window::History;

/// One counter's memory. The default is a counter that was never charged.
///
/// A state means something only to the [`Rule`](crate::Rule) that last wrote it.
#[derive(Clone, Debug)]
pub enum State {
    /// All of a bucket or a fixed window, or a sliding algorithm with hits at one time only. At
    /// most [`State::WORD_BITS`] wide, so that a store can keep it beside its key.
    Word(u128),
    /// A sliding algorithm's hits at several times.
    History(Box<History>),
}

impl Default for State {
    #[inline]
    fn default() -> Self {
        Self::Word(0)
    }
}

impl State {
    /// How many low bits of [`State::Word`] can be set.
    pub const WORD_BITS: u32 = 100;

    /// The memory held outside the state itself.
    #[inline]
    pub fn heap_bytes(&self) -> usize {
        match self {
            Self::Word(_) => 0,
            Self::History(history) => history.bytes(),
        }
    }

    #[inline]
    pub(crate) fn word(&self) -> u128 {
        match self {
            Self::Word(word) => *word,
            Self::History(_) => 0,
        }
    }
}
