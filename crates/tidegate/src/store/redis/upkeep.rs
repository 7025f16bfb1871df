//! What goes on beside the decisions: finding the servers, counting the nodes and reporting outages.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use futures_util::future::join_all;
use redis::cmd;

use tokio::time::{Instant, sleep, timeout};

use super::{
    RedisStore, coordination::script, dial::ConnectionError, discover::Discovery,
    session::told_time,
};
use crate::store::fleet::{Coordination, Tag};

const HEARTBEAT_EVERY: Duration = Duration::from_secs(1);
/// A node that crashes stops counting after this long.
const NODE_LIFE_MILLIS: u64 = 3_500;
/// After Redis has lost the list of nodes, the others get this many beats to sign in again.
const BEATS_TO_SETTLE: u32 = 3;
const REDISCOVER_AT_MOST_EVERY: Duration = Duration::from_millis(200);

impl RedisStore {
    /// The first contact. Its error, if lasting, stops the engine from starting.
    pub(super) async fn join(&self, discovery: &mut Discovery<'_>) -> Result<(), ConnectionError> {
        self.router.install(discovery.layout().await);
        // Every link has connected or failed by the time it answers.
        for link in self.router.owners() {
            let memory = link.run_command(cmd("INFO").arg("memory").take()).await;
            let memory: String =
                memory.ok().and_then(|info| redis::from_redis_value(info).ok()).unwrap_or_default();
            if memory.contains("maxmemory_policy:")
                && !memory.contains("maxmemory_policy:noeviction")
                && !memory.contains("\nmaxmemory:0\r")
            {
                tracing::warn!(
                    "Redis at {} evicts keys when it is full, which resets limits; set maxmemory-policy to noeviction",
                    link.address
                );
            }
        }
        self.router.error().map_or(Ok(()), Err)?;
        self.nodes.store(self.heartbeat(NODE_LIFE_MILLIS).await?.0.max(1), Relaxed);
        Ok(())
    }

    /// Runs for as long as it is polled.
    pub(super) async fn keep_up(&self, discovery: Discovery<'_>) {
        tokio::join!(self.follow_layout(discovery), self.count_nodes(), self.follow_clocks());
    }

    async fn follow_layout(&self, mut discovery: Discovery<'_>) {
        let mut last_said = None;
        loop {
            // An outage can be over before it is looked for.
            let tripped = self.context.last_trip.lock().take();
            let error = self.router.error();
            let was_down = error.is_some();
            let news = error.or(tripped).map(|error| error.text);
            match &news {
                _ if news == last_said => {}
                Some(text) => tracing::error!("on_store_error is in force. {text}"),
                None => tracing::info!("Redis is back"),
            }
            last_said = news;
            if was_down {
                discovery.move_on();
            }
            if self.context.saw_unreadable.swap(false, Relaxed) {
                tracing::error!(
                    "a key in Redis holds something this version cannot read; on_store_error decides for it"
                );
            }

            sleep(REDISCOVER_AT_MOST_EVERY).await;
            let is_asked = was_down
                || timeout(
                    HEARTBEAT_EVERY - REDISCOVER_AT_MOST_EVERY,
                    self.context.rediscover.notified(),
                )
                .await
                .is_ok();
            // An old primary that is still up goes on taking writes that will be lost, so Sentinels
            // are asked even when all is well.
            if is_asked || self.context.settings.sentinel.is_some() {
                self.router.install(discovery.layout().await);
            }
            self.router.close_unused();
        }
    }

    /// Where scripts cannot tell the time, this keeps the node's estimate from drifting. It also finds a server
    /// that has failed while no decision went to it.
    async fn follow_clocks(&self) {
        loop {
            sleep(HEARTBEAT_EVERY).await;
            let ask = async |link: std::sync::Arc<super::link::Link>| {
                let (session, asked) = (link.session()?, Instant::now());
                let answer = link.send_command(cmd("TIME"), false).await.ok()?;
                let told = told_time(answer.and_then(|time| Ok(redis::from_redis_value(time)?)))?;
                session.set_time(told, asked);
                Some(())
            };
            join_all(self.router.owners().into_iter().map(ask)).await;
        }
    }

    async fn count_nodes(&self) {
        // A count that was remembered from before a restart stands until the others have had time to sign in.
        let mut unsettled_beats = BEATS_TO_SETTLE;
        loop {
            sleep(HEARTBEAT_EVERY).await;
            let Ok((count, had_lapsed)) = self.heartbeat(NODE_LIFE_MILLIS).await else {
                self.context.rediscover.notify_one();
                continue;
            };
            unsettled_beats =
                if had_lapsed { BEATS_TO_SETTLE } else { unsettled_beats.saturating_sub(1) };
            let known = self.nodes();
            if count > known || count < known && unsettled_beats == 0 {
                self.nodes.store(count.max(1), Relaxed);
                if let Some(listener) = self.nodes_listener.get() {
                    listener();
                }
                tracing::info!(nodes = count, "the fleet has changed");
            }
        }
    }

    /// How many nodes are alive, and whether this one had not been counted.
    pub(super) async fn heartbeat(&self, life_millis: u64) -> Result<(u64, bool), ConnectionError> {
        let tag = Tag::default();
        let source = concat!(include_str!("script/time.lua"), include_str!("script/heartbeat.lua"));
        let mut command = script(source, &self.key(tag, "nodes"));
        command.arg(&self.node_id).arg(life_millis).arg(self.store_time(tag));
        redis::from_redis_value(self.router.run_command(tag, command).await?)
            .map_err(ConnectionError::passing)
    }

    /// Deletes every key under the prefix.
    pub(super) async fn delete_all(&self) -> Result<(), ConnectionError> {
        let pattern = format!("{}:{{*", self.context.settings.prefix);
        for link in self.router.owners() {
            let mut cursor = 0u64;
            loop {
                let scan = cmd("SCAN")
                    .arg(cursor)
                    .arg("MATCH")
                    .arg(&pattern)
                    .arg("COUNT")
                    .arg(1_000)
                    .take();
                let keys: Vec<String>;
                (cursor, keys) = redis::from_redis_value(link.run_command(scan).await?)
                    .map_err(ConnectionError::passing)?;
                // One by one, as they are in many slots.
                let deleted = join_all(
                    keys.iter().map(|key| link.run_command(cmd("UNLINK").arg(key).take())),
                )
                .await;
                deleted.into_iter().try_for_each(|deleted| deleted.map(drop))?;
                if cursor == 0 {
                    break;
                }
            }
        }
        Ok(())
    }
}
