//! How far `warm_up` or `adapt` has lowered a rate.

use tidegate_core::{Micros, control::Adapter};

use crate::policy::limit::Limit;

const STEPS: u64 = Adapter::STEPS as u64;

/// The number of steps below the full rate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RateScale {
    WarmingUp(u8),
    Adapted(u8),
}

impl RateScale {
    /// Every [`index`](Self::index) is below this.
    pub(crate) const COUNT: usize = 2 * (STEPS as usize + 1);

    pub(super) fn warming_up(age: Micros, length: Micros) -> Option<Self> {
        let steps = STEPS - (age * STEPS / length).min(STEPS);
        (steps > 0).then_some(Self::WarmingUp(steps as u8))
    }

    pub(super) fn adapted(steps: impl Into<u64>) -> Option<Self> {
        let steps = steps.into();
        (steps > 0).then_some(Self::Adapted(steps as u8))
    }

    pub(crate) fn index(self) -> usize {
        match self {
            Self::WarmingUp(steps) => 2 * usize::from(steps),
            Self::Adapted(steps) => 2 * usize::from(steps) + 1,
        }
    }

    /// The rate in force, as a fraction of the full one.
    pub(crate) fn fraction(self, limit: &Limit) -> (u64, u64) {
        let (steps, (floor, over)) = match self {
            Self::WarmingUp(steps) => (steps, (1, 3)),
            Self::Adapted(steps) => {
                (steps, limit.adapt.as_ref().map_or((1, 1), |adapt| adapt.floor))
            }
        };
        (over * STEPS - (over - floor) * u64::from(steps), over * STEPS)
    }
}
