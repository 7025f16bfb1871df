//! What a node does for the fleet between decisions: it returns leases, exchanges news, and brings the store up to
//! date after a fault.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::join_all;
use smallvec::smallvec;

use super::{Action, Counter, Fleet, Operation, ServerId, Tag, Undecided, outage::Queued};

const ROUND: Duration = Duration::from_millis(100);
/// So that upkeep does not crowd out decisions.
const AT_ONCE: usize = 512;

/// The server of each tag. `None` where it cannot be reached.
type Servers = [Option<ServerId>; Tag::COUNT];

pub(super) fn start(fleet: &Arc<Fleet>) {
    let weak = Arc::downgrade(fleet);
    fleet.shared.spawn(Box::pin(async move {
        let mut checked = Servers::default();
        for round in 0.. {
            let Some(pause) = weak.upgrade().map(|fleet| fleet.shared.sleep(ROUND)) else { return };
            pause.await;
            let Some(fleet) = weak.upgrade() else { return };
            let (now, servers) = (fleet.clock.now(), fleet.servers());
            if round % 3 == 0 {
                fleet.cache.sweep(now);
            }
            if servers.iter().all(Option::is_some) {
                fleet.outage.knowledge.sweep(round, now);
            }
            for tag in Tag::all()
                .filter(|tag| tag.index() % 8 == round % 8 && servers[tag.index()].is_none())
            {
                fleet.outage.sweep(tag, now);
            }
            fleet.return_leases(fleet.cache.take_returns()).await;
            // The news comes first, so that a counter which an operator has reset is not put back.
            fleet.exchange_news().await;
            if servers != checked && fleet.look_for_losses(&servers).await {
                checked = servers;
            }
            fleet.pay_debts().await;
            fleet.report_dropped(round);
        }
    }));
}

impl Fleet {
    fn servers(&self) -> Servers {
        let mut tags = Tag::all();
        std::array::from_fn(|_| self.shared.server(tags.next()?))
    }

    pub(super) async fn return_leases(&self, returns: Vec<Operation>) {
        for batch in returns.chunks(AT_ONCE) {
            join_all(batch.iter().map(|operation| self.apply_eventually(operation.clone(), None)))
                .await;
        }
    }

    pub(super) async fn exchange_news(&self) {
        let news = &self.outage.news;
        let Some((cursor, ours)) = news.take_outgoing(self.outage.needs_news()) else {
            return;
        };
        let Ok(exchange) = self.shared.exchange_news(cursor, ours.clone()).await else {
            return news.put_back(&ours);
        };
        let now = self.clock.now();
        news.exchanged(&exchange, now);
        exchange.news.iter().for_each(|message| self.outage.hear(message, now, &*self.shared));
    }

    /// Reads each known counter whose server has been replaced, which shows what that has lost. False if some
    /// could not be read.
    async fn look_for_losses(&self, servers: &Servers) -> bool {
        let counters = self.outage.knowledge.left_behind(|tag| servers[tag.index()]);
        let read = async |counter: &Counter| {
            let peek =
                Operation { counter: counter.clone(), amount: 0, keep: 0, action: Action::Peek };
            matches!(self.send(smallvec![peek], None).await, Ok(_) | Err(Undecided::Unreadable))
        };
        for batch in counters.chunks(AT_ONCE) {
            if join_all(batch.iter().map(read)).await.contains(&false) {
                return false;
            }
        }
        if !counters.is_empty() {
            tracing::warn!(
                "Redis has restarted or failed over. This node knows {} of its counters, and puts back what they have lost",
                counters.len()
            );
        }
        true
    }

    pub(super) async fn pay_debts(&self) {
        let (servers, outage) = (self.servers(), &self.outage);
        let in_doubt = outage.doubts.resolve(outage, |tag| servers[tag.index()], self.clock.now());
        // A refund must not overtake the debt that it is about, so each counter's go one after another.
        let pay = async |list: &Vec<Queued>| {
            for queued in list {
                if self.send(queued.guarded(), None).await.is_err() {
                    return;
                }
                outage.backlog.remove(queued);
            }
        };
        let (mut tags, mut due) =
            (Tag::all().filter(|tag| servers[tag.index()].is_some()).peekable(), Vec::new());
        while let Some(tag) = tags.next() {
            due.extend(outage.due(tag, &in_doubt, self.clock.now()));
            if due.len() >= AT_ONCE || tags.peek().is_none() {
                for batch in std::mem::take(&mut due).chunks(AT_ONCE) {
                    join_all(batch.iter().map(pay)).await;
                }
            }
        }
    }

    /// Every ten seconds at most.
    fn report_dropped(&self, round: usize) {
        if !round.is_multiple_of(100) {
            return;
        }
        if let dropped @ 1.. = self.outage.backlog.dropped.swap(0, Relaxed) {
            tracing::error!(
                "too many keys were used while Redis was down, so {dropped} charges and refunds will not reach it"
            );
        }
    }
}
