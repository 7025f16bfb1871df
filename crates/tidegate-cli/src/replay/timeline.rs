//! Counts over time, in a bounded number of steps.

use std::{collections::VecDeque, ops::AddAssign};

use serde::Serialize;

const SECOND: u64 = 1_000_000;
const MAX_STEPS: u64 = 400;
/// In seconds. Each is a multiple of the one before, and after the last they double.
const WIDTHS: [u64; 12] = [1, 2, 10, 30, 60, 300, 600, 1_800, 3_600, 7_200, 21_600, 86_400];

#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Counts {
    pub(super) requests: u64,
    pub(super) refused: u64,
    pub(super) delayed: u64,
    /// Allowed, though a limit in shadow would have refused.
    pub(super) shadow_refused: u64,
}

impl AddAssign for Counts {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.refused += other.refused;
        self.delayed += other.delayed;
        self.shadow_refused += other.shadow_refused;
    }
}

pub(super) struct Timeline {
    /// In microseconds.
    width: u64,
    /// By when each starts. Those in which nothing happened are left out.
    steps: VecDeque<(u64, Counts)>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { width: SECOND, steps: VecDeque::new() }
    }
}

impl Timeline {
    #[inline]
    pub(super) fn add(&mut self, time: u64, counts: Counts) {
        match self.steps.back_mut() {
            Some((start, last)) if (*start..*start + self.width).contains(&time) => *last += counts,
            _ => self.add_elsewhere(time, counts),
        }
    }

    /// A request that queued is counted after later ones.
    fn add_elsewhere(&mut self, time: u64, counts: Counts) {
        self.widen_for(time.saturating_sub(self.steps.front().map_or(time, |(first, _)| *first)));
        let start = time - time % self.width;
        match self.steps.binary_search_by_key(&start, |(start, _)| *start) {
            Ok(at) => self.steps[at].1 += counts,
            Err(at) => self.steps.insert(at, (start, counts)),
        }
    }

    fn widen_for(&mut self, span: u64) {
        let mut width = self.width;
        while span / width >= MAX_STEPS {
            width = WIDTHS
                .iter()
                .map(|seconds| seconds * SECOND)
                .find(|next| *next > width)
                .unwrap_or(2 * width);
        }
        self.widen_to(width);
    }

    fn widen_to(&mut self, width: u64) {
        if width > self.width {
            self.width = width;
            std::mem::take(&mut self.steps)
                .into_iter()
                .for_each(|(start, counts)| self.add(start, counts));
        }
    }

    pub(super) fn seconds(&self) -> u64 {
        self.width / SECOND
    }

    /// In steps of that many seconds, which is no fewer than its own.
    pub(super) fn in_steps_of(mut self, seconds: u64) -> impl Iterator<Item = (u64, Counts)> {
        self.widen_to(seconds * SECOND);
        self.steps.into_iter()
    }
}
