//! One counter in 24 bytes: the key's fingerprint and the state, side by side.

use tidegate_core::State;

use super::{Fingerprint, rules::RuleId};

#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub(super) order: u64,
    low: u64,
    /// From the top: 8 bits of check, the rule, three flags, and the word's upper bits.
    high: u64,
}

const WORD_MASK: u64 = (1 << (State::WORD_BITS - 64)) - 1;
const SPILLED: u64 = WORD_MASK + 1;
const SEEN_AGAIN: u64 = SPILLED << 1;
const CHANGED: u64 = SEEN_AGAIN << 1;
const RULE_SHIFT: u32 = CHANGED.trailing_zeros() + 1;
const CHECK_SHIFT: u32 = 56;

/// How many different rules a slot can name.
pub(super) const MAX_RULES: usize = 1 << (CHECK_SHIFT - RULE_SHIFT);
const RULE_MASK: u64 = (MAX_RULES as u64 - 1) << RULE_SHIFT;

/// What a slot holds.
#[derive(Clone, Copy)]
pub(super) enum Content {
    Word(u128),
    /// The index of a state that is too large for the slot.
    Spilled(usize),
}

impl Slot {
    /// Sorts after every key, so that a search stops at it without a second test.
    pub(super) const EMPTY: Self = Self { order: u64::MAX, low: 0, high: 0 };

    #[inline]
    pub(super) fn new(key: Fingerprint, rule: RuleId, content: Content) -> Self {
        let mut slot = Self { order: key.order, low: 0, high: u64::from(key.check) << CHECK_SHIFT };
        slot.set_rule(rule);
        slot.set_content(content);
        slot
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.order == Self::EMPTY.order
    }

    #[inline]
    pub(super) fn check(&self) -> u8 {
        (self.high >> CHECK_SHIFT) as u8
    }

    #[inline]
    pub(super) fn rule(&self) -> RuleId {
        RuleId(((self.high & RULE_MASK) >> RULE_SHIFT) as u32)
    }

    #[inline]
    pub(super) fn set_rule(&mut self, rule: RuleId) {
        self.high = self.high & !RULE_MASK | u64::from(rule.0) << RULE_SHIFT;
    }

    pub(super) fn was_seen_again(&self) -> bool {
        self.high & SEEN_AGAIN != 0
    }

    #[inline]
    pub(super) fn mark_seen_again(&mut self) {
        self.high |= SEEN_AGAIN;
    }

    /// Whether the journal has yet to take its latest state.
    #[inline]
    pub(super) fn is_changed(&self) -> bool {
        self.high & CHANGED != 0
    }

    #[inline]
    pub(super) fn set_changed(&mut self, is_changed: bool) {
        self.high = self.high & !CHANGED | if is_changed { CHANGED } else { 0 };
    }

    #[inline]
    pub(super) fn content(&self) -> Content {
        if self.high & SPILLED == 0 {
            Content::Word(u128::from(self.high & WORD_MASK) << 64 | u128::from(self.low))
        } else {
            Content::Spilled(self.low as usize)
        }
    }

    #[inline]
    pub(super) fn set_content(&mut self, content: Content) {
        let (low, high) = match content {
            Content::Word(word) => (word as u64, (word >> 64) as u64),
            Content::Spilled(index) => (index as u64, SPILLED),
        };
        self.low = low;
        self.high = self.high & !(SPILLED | WORD_MASK) | high;
    }
}
