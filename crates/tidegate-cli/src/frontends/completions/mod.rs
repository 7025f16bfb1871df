//! The port where nginx, HAProxy and Kong report how requests end, one datagram for each.
//!
//! It needs no token. Only a gateway knows a ticket, and nothing is ever sent back.

mod line;

use std::{
    sync::Arc,
    task::{Context, Waker},
    time::Duration,
};

use futures_util::FutureExt;
use tidegate::{Engine, Limiter, TicketError};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use tokio_util::task::TaskTracker;

use crate::{
    monitor::{Monitor, ReportResult},
    server::Datagrams,
};
pub(crate) use line::Line;

const MAX_DATAGRAM_BYTES: usize = 8 << 10;
/// Past this many reports that wait for Redis, the socket is left unread.
const MAX_UNDER_WAY: usize = 1_024;
/// A gateway sends each report once, so while Redis is down this many are tried again, each second for a minute.
const MAX_RETRYING: usize = 16_384;
const RETRIES: u32 = 60;
/// Each abandoned request is remembered for a while, and anybody can name one.
const MAX_ABANDONED: &str = "5000/s";
/// A service manager starts the next server only when this one has exited, and until then requests pass unchecked.
const MAX_DRAIN: Duration = Duration::from_secs(5);

pub(crate) struct Completions {
    engine: Arc<Engine>,
    monitor: Arc<Monitor>,
    /// The reports that wait for Redis.
    applying: TaskTracker,
    retrying: Semaphore,
    abandoned: Limiter,
}

impl Completions {
    pub(crate) const NAME: &str = "the port for gateways' reports";

    pub(crate) fn new(engine: Arc<Engine>, monitor: Arc<Monitor>) -> anyhow::Result<Arc<Self>> {
        let (retrying, abandoned) =
            (Semaphore::new(MAX_RETRYING), Limiter::new(MAX_ABANDONED.parse()?));
        Ok(Arc::new(Self { engine, monitor, applying: TaskTracker::new(), retrying, abandoned }))
    }

    /// Reads reports until the server drains, and then until the requests that it admitted have been reported.
    pub(crate) async fn serve(self: Arc<Self>, datagrams: Datagrams) {
        let draining = datagrams.draining.clone();
        let is_in_use = || self.monitor.reports.read()[ReportResult::Accepted as usize] > 0;
        let all_reported = async {
            while is_in_use() && self.engine.tickets().any_running() {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        let drained = draining.cancelled().then(|()| timeout(MAX_DRAIN, all_reported));
        tokio::select! {
            () = self.clone().receive(datagrams) => {}
            _ = drained => {}
        }
        self.applying.close();
        self.applying.wait().await;
    }

    async fn receive(self: Arc<Self>, mut datagrams: Datagrams) {
        let (under_way, mut buffer) =
            (Arc::new(Semaphore::new(MAX_UNDER_WAY)), vec![0; MAX_DATAGRAM_BYTES]);
        while let Ok(place) = under_way.clone().acquire_owned().await {
            let length = datagrams.receive(&mut buffer).await;
            match Line::parse(&buffer[..length]) {
                None => self.count(ReportResult::Malformed),
                Some(Line::Abandoned { .. }) if !self.abandoned.check(()).is_allowed() => {
                    self.count(ReportResult::Dropped)
                }
                Some(line) => {
                    // Without Redis this ends at once, and needs no task.
                    let mut applying = self.clone().apply(line, place).boxed();
                    if applying.poll_unpin(&mut Context::from_waker(Waker::noop())).is_pending() {
                        self.applying.spawn(applying);
                    }
                }
            }
        }
    }

    async fn apply(self: Arc<Self>, line: Line, place: OwnedSemaphorePermit) {
        let mut result = self.try_once(&line).await;
        drop(place);
        if result == Err(TicketError::StoreFailed)
            && let Ok(_place) = self.retrying.try_acquire()
        {
            for _ in 0..RETRIES {
                tokio::time::sleep(Duration::from_secs(1)).await;
                result = self.try_once(&line).await;
                if result != Err(TicketError::StoreFailed) {
                    break;
                }
            }
        }
        self.count(match result {
            Ok(()) => ReportResult::Accepted,
            Err(TicketError::Unknown) => ReportResult::UnknownTicket,
            Err(_) => ReportResult::Dropped,
        });
    }

    async fn try_once(&self, line: &Line) -> Result<(), TicketError> {
        let tickets = self.engine.tickets();
        match line {
            Line::Finished { ticket, ending, report } => {
                tickets.finish_with(ticket, *ending, Some(report.clone())).await
            }
            Line::NothingHeld => Ok(()),
            Line::Abandoned { request_id } => tickets.abandon(request_id).await,
        }
    }

    fn count(&self, result: ReportResult) {
        self.monitor.reports.add(result as usize, 1);
    }
}
