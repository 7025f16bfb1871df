//! Requests on a virtual clock: they are sent to the real engine, queue, run and end on time.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use tidegate::{Decision, Ending, Engine, ManualClock, Pending, Request, RequestError, Ticket};

/// What a request does once it is admitted.
#[derive(Clone, Copy)]
pub(crate) struct Work {
    pub(crate) takes: Duration,
    pub(crate) ending: Ending,
}

/// `T` is what the sender knows a queued request by.
pub(crate) struct Simulation<T> {
    queued: Vec<(T, Work, Pending)>,
    /// By when each ends, and then in the order they began.
    running: BTreeMap<(SystemTime, u64), (Ticket, Ending)>,
    begun: u64,
    /// Requests that queued and have since been decided, for the sender to take.
    pub(crate) decided: Vec<(T, Decision)>,
    pub(crate) clock: ManualClock,
    pub(crate) engine: Engine,
}

impl<T> Simulation<T> {
    /// The engine must run on that clock.
    pub(crate) fn new(engine: Engine, clock: ManualClock) -> Self {
        Self {
            engine,
            clock,
            queued: Vec::new(),
            running: BTreeMap::new(),
            begun: 0,
            decided: Vec::new(),
        }
    }

    /// `None` if it has to queue.
    #[inline]
    pub(crate) fn send(
        &mut self,
        request: &Request<'_>,
        work: Work,
        tag: impl FnOnce() -> T,
    ) -> Result<Option<Decision>, RequestError> {
        let mut pending = self.engine.submit(request)?;
        let mut decision = pending.wait_unless_queued();
        match &mut decision {
            Some(decision) => self.begin(decision, work),
            None => self.queued.push((tag(), work, pending)),
        }
        Ok(decision)
    }

    /// With `None`, for as long as any request is queued.
    pub(crate) fn advance_to(&mut self, time: Option<SystemTime>) {
        while !self.queued.is_empty() || !self.running.is_empty() {
            self.serve_queues();
            let ending = self.running.keys().next().map(|(ends, _)| *ends);
            let next = ending.into_iter().chain(self.clock.next_alarm()).min();
            let Some(next) =
                next.filter(|next| time.map_or(!self.queued.is_empty(), |time| *next <= time))
            else {
                break;
            };
            self.clock.advance_to(next);
            while let Some(ended) = self.running.first_entry().filter(|first| first.key().0 <= next)
            {
                let (ticket, ending) = ended.remove();
                pollster::block_on(ticket.finished(ending));
            }
        }
        time.into_iter()
            .filter(|time| *time > self.clock.now())
            .for_each(|time| self.clock.advance_to(time));
    }

    /// One that leaves a queue calls the next, so it goes round until none does.
    fn serve_queues(&mut self) {
        loop {
            let mut queued = self.queued.iter_mut().enumerate();
            let decided =
                queued.find_map(|(at, (.., pending))| Some((at, pending.wait_unless_queued()?)));
            let Some((at, mut decision)) = decided else { return };
            let (tag, work, _) = self.queued.remove(at);
            self.begin(&mut decision, work);
            self.decided.push((tag, decision));
        }
    }

    #[inline]
    fn begin(&mut self, decision: &mut Decision, work: Work) {
        if let Some(ticket) = decision.take_ticket()
            && let Some(ends) =
                self.clock.now().checked_add(decision.delay().saturating_add(work.takes))
        {
            self.begun += 1;
            self.running.insert((ends, self.begun), (ticket, work.ending));
        }
    }

    /// Lets every queued request be decided, and ends the rest.
    pub(crate) fn finish(&mut self) {
        self.advance_to(None);
        for (ticket, ending) in std::mem::take(&mut self.running).into_values() {
            pollster::block_on(ticket.finished(ending));
        }
    }
}
