//! Tickets' records, and each node's inbox.

use redis::{Cmd, FromRedisValue, cmd};
use tidegate_core::Micros;

use super::{RedisStore, Undecided, naming::Tag};

fn script(key: &str, verb: &str) -> Cmd {
    cmd("EVAL").arg(include_str!("script/tickets.lua")).arg(1).arg(key).arg(verb).take()
}

impl RedisStore {
    pub(crate) fn node_id(&self) -> &str {
        &self.node_id
    }

    pub(super) async fn on_key<T: FromRedisValue>(
        &self,
        tag: Tag,
        name: String,
        command: impl FnOnce(&str) -> Cmd,
    ) -> Result<T, Undecided> {
        let mut key = String::new();
        tag.write_prefix(&self.context.settings.prefix, &mut key);
        let answer = self.router.run_errand(tag, command(&(key + &name))).await;
        answer
            .ok()
            .and_then(|answer| redis::from_redis_value(answer).ok())
            .ok_or(Undecided::StoreError)
    }

    /// A ticket is a credential, so its key is named after its digest.
    async fn on_ticket<T: FromRedisValue>(
        &self,
        number: u128,
        command: impl FnOnce(&str) -> Cmd,
    ) -> Result<T, Undecided> {
        let digest = super::naming::digest(&number.to_be_bytes());
        self.on_key(
            Tag::of(&digest),
            format!("ticket:{:032x}", u128::from_be_bytes(digest)),
            command,
        )
        .await
    }

    pub(crate) async fn put_ticket(
        &self,
        number: u128,
        record: Vec<u8>,
        life: Micros,
    ) -> Result<(), Undecided> {
        self.on_ticket(number, |key| cmd("PSETEX").arg(key).arg(life / 1_000).arg(record).take())
            .await
    }

    pub(crate) async fn get_ticket(&self, number: u128) -> Result<Option<Vec<u8>>, Undecided> {
        self.on_ticket(number, |key| cmd("GET").arg(key).take()).await
    }

    pub(crate) async fn take_ticket(&self, number: u128) -> Result<Option<Vec<u8>>, Undecided> {
        self.on_ticket(number, |key| cmd("GETDEL").arg(key).take()).await
    }

    pub(crate) async fn swap_ticket(
        &self,
        number: u128,
        old: Vec<u8>,
        new: Vec<u8>,
        life: Micros,
    ) -> Result<bool, Undecided> {
        self.on_ticket(number, |key| script(key, "swap").arg(old).arg(new).arg(life / 1_000).take())
            .await
    }

    pub(crate) async fn post(&self, node: &str, message: Vec<u8>) -> Result<(), Undecided> {
        self.on_key(Tag::default(), format!("inbox:{node}"), |key| {
            script(key, "post").arg(message).take()
        })
        .await
    }

    /// Each message with its age.
    pub(crate) async fn collect_post(&self) -> Result<Vec<(Micros, Vec<u8>)>, Undecided> {
        self.on_key(Tag::default(), format!("inbox:{}", self.node_id), |key| script(key, "collect"))
            .await
    }
}
