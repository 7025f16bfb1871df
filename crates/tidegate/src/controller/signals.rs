//! Readings from outside, for `adapt`.

use std::time::Duration;

use parking_lot::Mutex;
use tidegate_core::{
    Micros, SECOND,
    control::{Pressure, WHOLE},
};

use crate::clock::micros;

const GOOD_FOR: Micros = 10 * SECOND;

/// How hard a backend or a machine is pressed. Shares run from 0 to 1. Leave out what is not known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Signals {
    /// The 95th percentile.
    pub latency: Option<Duration>,
    /// The share of requests that fail.
    pub errors: Option<f64>,
    /// Requests in flight or waiting.
    pub queue: Option<u64>,
    /// The share of the CPU in use.
    pub cpu: Option<f64>,
    /// The share of memory in use.
    pub memory: Option<f64>,
}

type Source = [Option<(u64, Micros)>; 5];

/// The last value of each signal with its time, from the backend and from this machine.
#[derive(Default)]
pub(crate) struct Reports(Mutex<[Source; 2]>);

impl Reports {
    pub(crate) fn set(&self, signals: Signals, is_own_machine: bool, now: Micros) {
        let share = |share: Option<f64>| share.map(|share| (share * WHOLE as f64).round() as u64);
        let values = [
            signals.latency.map(micros),
            share(signals.errors),
            signals.queue,
            share(signals.cpu),
            share(signals.memory),
        ];
        for (kept, value) in self.0.lock()[usize::from(is_own_machine)].iter_mut().zip(values) {
            *kept = value.map(|value| (value, now)).or(*kept);
        }
    }

    /// The worse of the two sources, for each signal.
    pub(super) fn at(&self, time: Micros) -> Pressure {
        let sources = *self.0.lock();
        let [latency, errors, queue, cpu, memory] = std::array::from_fn(|signal| {
            let good = sources
                .iter()
                .filter_map(|source| source[signal])
                .filter(|(_, at)| (*at..at + GOOD_FOR).contains(&time));
            good.map(|(value, _)| value).max()
        });
        Pressure { latency, errors, queue, cpu, memory }
    }
}
