//! A rule and its state as plain numbers below 2^53, for a store that does the admitting itself.

use crate::{
    DAY, MAX_COUNT, MAX_PERIOD, Micros, Rule, State,
    bucket::Bucket,
    rule::Kind,
    window::{self, FixedWindow, Purpose, SlidingLog, SlidingWindow, Span, Window},
};

/// All that is needed to admit under a [`Rule`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Terms {
    /// `tokens` arrive every `micros`. A fraction of a token is counted in parts of `1 / micros`.
    /// After an admission at most `ceiling` (whole tokens, parts) may be missing.
    Bucket { tokens: u64, micros: Micros, burst: u64, ceiling: (u64, u64) },
    /// Windows of `period` from the epoch, or with `None`, [those of a calendar](Rule::window_end).
    Fixed { limit: u64, period: Option<Micros> },
    /// At most `limit` in any `period`.
    Log { limit: u64, period: Micros },
    /// The same, with so few hits that they can be kept in one piece.
    ShortLog { limit: u64, period: Micros },
    /// At most `limit` over `slices` slices of `period` and the fading one before them.
    Sliding { limit: u64, period: Micros, slices: u64 },
}

impl Terms {
    /// A kind and five numbers, for stored data.
    pub fn to_numbers(self) -> (u8, [u64; 5]) {
        match self {
            Self::Bucket { tokens, micros, burst, ceiling } => {
                (1, [tokens, micros, burst, ceiling.0, ceiling.1])
            }
            Self::Fixed { limit, period } => (2, [limit, period.unwrap_or(0), 0, 0, 0]),
            Self::Sliding { limit, period, slices } => (3, [limit, period, slices, 0, 0]),
            Self::Log { limit, period } => (4, [limit, period, 0, 0, 0]),
            Self::ShortLog { limit, period } => (5, [limit, period, 0, 0, 0]),
        }
    }

    /// Reads what [`to_numbers`](Self::to_numbers) gave. `None` if the kind is not known.
    pub fn from_numbers(kind: u8, [a, b, c, d, e]: [u64; 5]) -> Option<Self> {
        Some(match kind {
            1 => Self::Bucket { tokens: a, micros: b, burst: c, ceiling: (d, e) },
            2 => Self::Fixed { limit: a, period: (b > 0).then_some(b) },
            3 => Self::Sliding { limit: a, period: b, slices: c },
            4 => Self::Log { limit: a, period: b },
            5 => Self::ShortLog { limit: a, period: b },
            _ => return None,
        })
    }
}

impl Rule {
    /// The rule's numbers.
    pub fn terms(&self) -> Terms {
        match &self.0 {
            Kind::Bucket(bucket) => bucket.terms(),
            &Kind::Window(Window { limit, ref span }) => match span {
                Span::Fixed(FixedWindow::Every(period)) => {
                    Terms::Fixed { limit, period: Some(*period) }
                }
                Span::Fixed(_) => Terms::Fixed { limit, period: None },
                &Span::Log(SlidingLog { period, purpose: Purpose::Rate }) => {
                    Terms::Log { limit, period }
                }
                &Span::Log(SlidingLog { period, .. }) => Terms::ShortLog { limit, period },
                Span::Sliding(sliding) => sliding.terms(limit),
            },
        }
    }

    /// A rule that reads a state as the one with these numbers did. `None` if they are out of range.
    ///
    /// A fixed window's hits carry their own end, so any calendar will do for reading them.
    pub fn from_terms(terms: Terms) -> Option<Self> {
        let window = |limit: u64, period: Micros, span| {
            (limit <= MAX_COUNT && (1..=MAX_PERIOD).contains(&period))
                .then_some(Kind::Window(Window { limit, span }))
        };
        let log = |limit, period, purpose| {
            window(limit, period, Span::Log(SlidingLog { period, purpose }))
        };
        let kind = match terms {
            Terms::Bucket { tokens, micros, burst, ceiling } => {
                Bucket::from_terms(tokens, micros, burst, ceiling).map(Kind::Bucket)
            }
            Terms::Fixed { limit, period } => {
                let period = period.unwrap_or(DAY);
                window(limit, period, Span::Fixed(FixedWindow::Every(period)))
            }
            Terms::Log { limit, period } => log(limit, period, Purpose::Rate),
            Terms::ShortLog { limit, period } => log(limit, period, Purpose::Tally),
            Terms::Sliding { limit, period, slices } => {
                window(limit, period, Span::Sliding(SlidingWindow::new(period, slices)))
                    .filter(|_| (1..=SlidingWindow::MAX_SLICES).contains(&slices))
            }
        };
        kind.map(Self)
    }

    /// One fixed window, which ends at `end`. It stands in for a calendar's window where only that one matters.
    pub fn window_until(limit: u64, end: Micros) -> Self {
        Self(Kind::Window(Window { limit, span: Span::Fixed(FixedWindow::Every(end.max(1))) }))
    }

    /// For a fixed window, the end of the one that holds `now`.
    pub fn window_end(&self, now: Micros) -> Option<Micros> {
        match &self.0 {
            Kind::Window(Window { span: Span::Fixed(fixed), .. }) => Some(fixed.end_of(now)),
            _ => None,
        }
    }

    /// For a bucket, the state in which `missing` (whole tokens, parts) was missing at `at`.
    pub fn bucket_state(&self, at: Micros, missing: (u64, u64)) -> Option<State> {
        match &self.0 {
            Kind::Bucket(bucket) => Some(State::Word(bucket.full_at(at, missing))),
            Kind::Window(_) => None,
        }
    }
}

impl State {
    /// A window's state, from stamps and their numbers of hits, oldest first. A fixed window's one
    /// stamp is its end.
    pub fn from_hits(hits: impl ExactSizeIterator<Item = (Micros, u64)>) -> Self {
        window::from_hits(hits)
    }

    /// What [`from_hits`](Self::from_hits) would make this from.
    pub fn hits(&self) -> Vec<(Micros, u64)> {
        window::to_hits(self)
    }
}
