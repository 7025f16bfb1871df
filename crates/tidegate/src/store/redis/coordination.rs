//! What nodes tell each other through Redis: operators' controls, tickets' records and messages.

use std::{collections::HashMap, sync::atomic::Ordering::Relaxed};

use redis::{Cmd, FromRedisValue, cmd};
use tidegate_core::Micros;
use tokio::time::Instant;

use super::RedisStore;
use crate::{
    clock::micros,
    key::digest,
    store::fleet::{
        ControlChange, Coordination, Exchange, Reply, StoredControls, Tag, TicketCommand,
        Unavailable,
    },
};

/// What the script puts before each control.
const END_BYTES: usize = 7;

const TICKETS: &str = concat!(include_str!("script/time.lua"), include_str!("script/tickets.lua"));
const CONTROLS: &str =
    concat!(include_str!("script/time.lua"), include_str!("script/controls.lua"));
const NEWS: &str = concat!(include_str!("script/time.lua"), include_str!("script/news.lua"));

pub(super) fn script(source: &str, key: &str) -> Cmd {
    cmd("EVAL").arg(source).arg(1).arg(key).take()
}

fn ticket_script(key: &str, verb: &str) -> Cmd {
    script(TICKETS, key).arg(verb).take()
}

impl RedisStore {
    pub(super) fn key(&self, tag: Tag, name: &str) -> String {
        let mut key = String::new();
        tag.write_prefix(&self.context.settings.prefix, &mut key);
        key + name
    }

    pub(super) async fn query<T: FromRedisValue>(
        &self,
        tag: Tag,
        command: Cmd,
    ) -> Result<T, Unavailable> {
        let answer = self.router.run_command(tag, command).await.map_err(|_| Unavailable)?;
        redis::from_redis_value(answer).map_err(|_| Unavailable)
    }

    /// What the clock of the tag's server should say.
    pub(super) fn store_time(&self, tag: Tag) -> Micros {
        let session = self.router.session(tag);
        session.map_or_else(|| self.context.clock.now(), |session| session.time_at(Instant::now()))
    }

    /// Runs a script that begins with `time.lua`.
    async fn query_timed<T: FromRedisValue>(
        &self,
        tag: Tag,
        mut script: Cmd,
    ) -> Result<T, Unavailable> {
        self.query(tag, script.arg(self.store_time(tag)).take()).await
    }
}

impl Coordination for RedisStore {
    fn node_id(&self) -> &str {
        &self.node_id
    }

    fn nodes(&self) -> u64 {
        self.nodes.load(Relaxed).max(1)
    }

    fn assume_nodes(&self, nodes: u64) {
        self.nodes.fetch_max(nodes, Relaxed);
    }

    fn on_nodes_changed(&self, listener: Box<dyn Fn() + Send + Sync>) {
        let _ = self.nodes_listener.set(listener);
    }

    fn share_secret(&self, ours: [u8; 32]) -> Reply<'_, Result<[u8; 32], Unavailable>> {
        Box::pin(async move {
            let mut command =
                script(include_str!("script/secret.lua"), &self.key(Tag::default(), "secret"));
            let shared: Vec<u8> = self.query(Tag::default(), command.arg(&ours[..]).take()).await?;
            shared.try_into().map_err(|_| Unavailable)
        })
    }

    fn controls(&self, known_version: Vec<u8>) -> Reply<'_, Result<StoredControls, Unavailable>> {
        Box::pin(async move {
            let (tag, key) = (Tag::default(), self.key(Tag::default(), "controls"));
            let version: Option<Vec<u8>> =
                self.query(tag, cmd("HGET").arg(&key).arg("").take()).await?;
            match version {
                None => return Ok(StoredControls::Missing),
                Some(version) if version == known_version => return Ok(StoredControls::Unchanged),
                Some(_) => {}
            }
            let mut fields: HashMap<Vec<u8>, Vec<u8>> =
                self.query(tag, cmd("HGETALL").arg(key).take()).await?;
            let Some(version) = fields.remove(&b""[..]) else { return Ok(StoredControls::Missing) };
            let records =
                fields.values().filter_map(|record| Some(record.get(END_BYTES..)?.to_vec()));
            Ok(StoredControls::Changed { version, records: records.collect() })
        })
    }

    fn change_controls(
        &self,
        changes: Vec<ControlChange>,
        prunes: bool,
    ) -> Reply<'_, Result<[Vec<u8>; 2], Unavailable>> {
        Box::pin(async move {
            let (tag, version) = (Tag::default(), crate::random::number().to_string());
            // With a deadline, a server that is stalled does not make the change after the operator was told
            // that it had failed.
            let deadline = self.store_time(tag) + micros(self.context.settings.timeout);
            let mut command = script(CONTROLS, &self.key(tag, "controls"));
            command.arg((self.context.clock.now(), &version, deadline, prunes));
            for (id, record) in changes {
                command.arg(id).arg(record.unwrap_or_default());
            }
            let before: Option<Vec<u8>> = self.query_timed(tag, command).await?;
            Ok([before.ok_or(Unavailable)?, version.into_bytes()])
        })
    }

    fn ticket(
        &self,
        number: u128,
        command: TicketCommand,
    ) -> Reply<'_, Result<Option<Vec<u8>>, Unavailable>> {
        Box::pin(async move {
            // A ticket is a credential, so its key is named after its digest.
            let digest = digest(&number.to_be_bytes());
            let tag = Tag::of(&digest);
            let key = self.key(tag, &format!("ticket:{:032x}", u128::from_be_bytes(digest)));
            match command {
                TicketCommand::Get => self.query(tag, cmd("GET").arg(key).take()).await,
                TicketCommand::Take => self.query(tag, cmd("GETDEL").arg(key).take()).await,
                TicketCommand::Put { record, life } => {
                    let mut command = cmd("SET");
                    command.arg(key).arg(record).arg(&["NX", "GET", "PX"]).arg(life / 1_000);
                    self.query(tag, command).await
                }
                TicketCommand::Swap { old, new, life } => {
                    let command =
                        ticket_script(&key, "swap").arg(&old).arg(new).arg(life / 1_000).take();
                    let is_swapped: bool = self.query_timed(tag, command).await?;
                    Ok(is_swapped.then_some(old))
                }
            }
        })
    }

    fn exchange_news(
        &self,
        cursor: u64,
        ours: Vec<u8>,
    ) -> Reply<'_, Result<Exchange, Unavailable>> {
        Box::pin(async move {
            let command =
                script(NEWS, &self.key(Tag::default(), "news")).arg(cursor).arg(ours).take();
            let (cursor, has_gap, news) = self.query_timed(Tag::default(), command).await?;
            Ok(Exchange { cursor, has_gap, news })
        })
    }

    fn send(&self, node: String, message: Vec<u8>) -> Reply<'_, Result<(), Unavailable>> {
        let inbox = self.key(Tag::default(), &format!("inbox:{node}"));
        Box::pin(
            self.query_timed(Tag::default(), ticket_script(&inbox, "post").arg(message).take()),
        )
    }

    fn receive(&self) -> Reply<'_, Result<Vec<(Micros, Vec<u8>)>, Unavailable>> {
        let inbox = self.key(Tag::default(), &format!("inbox:{}", self.node_id));
        Box::pin(self.query_timed(Tag::default(), ticket_script(&inbox, "collect")))
    }
}
