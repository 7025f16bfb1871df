//! Clients, the controller and a backend.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, VecDeque},
};

use tidegate_core::{
    Micros,
    control::{AutoLimit, Call, Sample},
};

use crate::MS;

pub(crate) const UNLIMITED: usize = usize::MAX;

/// Workers that take requests from one queue. Like most backends, it finishes work whose client has left.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backend {
    pub(crate) workers: usize,
    pub(crate) service: Micros,
    /// Each request takes within this share of its usual time.
    pub(crate) jitter: f64,
    /// This share of requests usually take this long instead.
    pub(crate) slow: (f64, Micros),
    /// A client gives up after this long.
    pub(crate) timeout: Micros,
    /// Nothing is answered before this time.
    pub(crate) paused_until: Micros,
}

impl Backend {
    pub(crate) fn new(workers: usize, service: Micros) -> Self {
        Self {
            workers,
            service,
            jitter: 0.2,
            slow: (0.0, 0),
            timeout: Micros::MAX,
            paused_until: 0,
        }
    }

    pub(crate) fn mean(self) -> f64 {
        (1.0 - self.slow.0) * self.service as f64 + self.slow.0 * self.slow.1 as f64
    }

    /// Requests a second.
    pub(crate) fn capacity(self) -> f64 {
        1e6 * self.workers as f64 / self.mean()
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Load {
    /// So many requests a second, at random times.
    Random(f64),
    /// So many requests 100 µs apart, this often.
    Bursts(u64, Micros),
    /// So many clients, each of which sends again as soon as it is answered, or 100 ms after a refusal.
    Pool(u64),
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Report {
    pub(crate) offered: f64,
    pub(crate) refused: f64,
    pub(crate) served: f64,
    pub(crate) total_latency: f64,
    pub(crate) highest_limit: u64,
}

impl Report {
    pub(crate) fn share_refused(&self) -> f64 {
        self.refused / self.offered
    }

    /// Mean latency over mean service time.
    pub(crate) fn slowdown(&self, backend: Backend) -> f64 {
        self.total_latency / self.served / backend.mean()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Done(u64),
    TimedOut(u64),
    StreamEnds(u64),
    Arrives,
}

pub(crate) struct World {
    pub(crate) auto: AutoLimit,
    pub(crate) now: Micros,
    /// This share of the admitted requests are streams, which take no worker and stay open for about this long.
    pub(crate) streams: (f64, Micros),
    /// The share of the limit that is kept for requests that never come, in millionths.
    pub(crate) reserved: u64,
    random: u64,
    events: BinaryHeap<Reverse<(Micros, Event)>>,
    /// What each client that is waiting sent, and when.
    in_flight: BTreeMap<u64, (Call, Micros)>,
    sent: u64,
    queue: VecDeque<u64>,
    busy: usize,
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            auto: AutoLimit::default(),
            now: 0,
            streams: (0.0, 0),
            reserved: 0,
            random: seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1,
            events: BinaryHeap::new(),
            in_flight: BTreeMap::new(),
            sent: 0,
            queue: VecDeque::new(),
            busy: 0,
        }
    }

    pub(crate) fn uniform(&mut self) -> f64 {
        self.random ^= self.random << 13;
        self.random ^= self.random >> 7;
        self.random ^= self.random << 17;
        (self.random >> 11) as f64 / (1u64 << 53) as f64
    }

    fn after(&mut self, wait: Micros, event: Event) {
        self.events.push(Reverse((self.now + wait, event)));
    }

    /// `None` if the request is refused.
    fn admit(&mut self) -> Option<u64> {
        if self.in_flight.len() as u64 >= self.auto.limit(1, 100_000, self.reserved, self.now) {
            self.auto.turn_away(self.now);
            return None;
        }
        self.sent += 1;
        self.in_flight.insert(self.sent, (self.auto.begin(0, self.now), self.now));
        Some(self.sent)
    }

    pub(crate) fn open_streams(&mut self, count: u64, lasting: Micros) {
        for _ in 0..count {
            let id = self.admit().expect("room for a stream");
            self.after(lasting, Event::StreamEnds(id));
        }
    }

    /// Returns its latency, unless its client has left.
    fn end(&mut self, id: u64, failed: Option<bool>) -> Option<Micros> {
        let (call, sent) = self.in_flight.remove(&id)?;
        self.auto.end(call, Sample { latency: self.now - sent, failed }, self.now);
        Some(self.now - sent)
    }

    fn arrive(&mut self, backend: Backend, load: Load, report: &mut Report) {
        let admitted = self.admit();
        report.offered += 1.0;
        report.refused += f64::from(admitted.is_none());
        report.highest_limit = report.highest_limit.max(self.auto.found().unwrap_or(u64::MAX));
        match load {
            Load::Random(rate) => {
                let gap = -(1.0 - self.uniform()).ln() * 1e6 / rate;
                self.after(gap.round() as Micros, Event::Arrives);
            }
            Load::Bursts(size, every) if (report.offered as u64).is_multiple_of(size) => {
                self.after(every, Event::Arrives)
            }
            Load::Bursts(..) => self.after(100, Event::Arrives),
            Load::Pool(_) if admitted.is_none() => self.after(100 * MS, Event::Arrives),
            Load::Pool(_) => {}
        }
        let Some(id) = admitted else { return };
        if self.uniform() < self.streams.0 {
            let lasts = self.streams.1 as f64 * (0.5 + self.uniform());
            return self.after(lasts as Micros, Event::StreamEnds(id));
        }
        self.queue.push_back(id);
        if backend.timeout != Micros::MAX {
            self.after(backend.timeout, Event::TimedOut(id));
        }
    }

    fn start_work(&mut self, backend: Backend) {
        while self.busy < backend.workers
            && let Some(id) = self.queue.pop_front()
        {
            let usual =
                if self.uniform() < backend.slow.0 { backend.slow.1 } else { backend.service };
            let takes = usual as f64 * (1.0 + backend.jitter * (2.0 * self.uniform() - 1.0));
            self.busy += 1;
            self.after(
                takes as Micros + backend.paused_until.saturating_sub(self.now),
                Event::Done(id),
            );
        }
    }

    pub(crate) fn run(&mut self, backend: Backend, load: Load, length: Micros) -> Report {
        let (end, mut report) = (self.now + length, Report::default());
        self.events.retain(|Reverse((_, event))| *event != Event::Arrives);
        let clients = match load {
            Load::Pool(clients) => clients.saturating_sub(self.in_flight.len() as u64),
            _ => 1,
        };
        (0..clients).for_each(|nth| self.after(nth, Event::Arrives));
        while let Some(&Reverse((at, event))) = self.events.peek()
            && at < end
        {
            self.events.pop();
            self.now = at;
            let has_ended = match event {
                Event::Arrives => {
                    self.arrive(backend, load, &mut report);
                    false
                }
                Event::Done(id) => {
                    self.busy -= 1;
                    let latency = self.end(id, Some(false));
                    report.served += f64::from(latency.is_some());
                    report.total_latency += latency.unwrap_or(0) as f64;
                    latency.is_some()
                }
                Event::TimedOut(id) => self.end(id, Some(true)).is_some(),
                Event::StreamEnds(id) => self.end(id, Some(false)).is_some(),
            };
            if has_ended && matches!(load, Load::Pool(_)) {
                self.after(0, Event::Arrives);
            }
            self.start_work(backend);
        }
        self.now = end;
        report
    }

    /// Offers `times` the capacity.
    pub(crate) fn load(&mut self, backend: Backend, times: f64, length: Micros) -> Report {
        self.run(backend, Load::Random(times * backend.capacity()), length)
    }

    /// After `settling`, four times the capacity is served nearly in full and with little queueing.
    #[track_caller]
    pub(crate) fn assert_copes(
        &mut self,
        backend: Backend,
        settling: Micros,
        watching: Micros,
    ) -> Report {
        self.load(backend, 4.0, settling);
        let report = self.load(backend, 4.0, watching);
        let (busy, slowdown) = (
            report.served / (watching as f64 / 1e6) / backend.capacity(),
            report.slowdown(backend),
        );
        // Requests that are slower than their client's timeout cannot be served.
        let busy =
            if backend.slow.1 > backend.timeout { busy / (1.0 - backend.slow.0) } else { busy };
        assert!(
            busy >= 0.9 && slowdown <= 2.2,
            "{backend:?} is {busy:.2} busy and {slowdown:.2} times slower: {report:?}"
        );
        report
    }
}
