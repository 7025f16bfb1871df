//! What is known of the server at the other end of one connection.

use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use redis::{Cmd, RedisResult, cmd};
use smallvec::smallvec;
use tidegate_core::{Micros, Rule, SECOND};
use tokio::time::Instant;

use super::{
    Context,
    dial::{Connection, ConnectionError},
    wire::{self, Answer, Timing},
};
use crate::{
    clock::micros,
    key::digest,
    store::fleet::{Action, Counter, CounterId, Operation, ServerId, Tag},
};

pub(super) struct Session {
    pub(super) server: ServerId,
    /// A time that it told, and when we asked. Counting from the asking errs on the late side.
    reading: Mutex<(Micros, Instant)>,
    pub(super) lacks_script: AtomicBool,
}

pub(super) fn load_script() -> Cmd {
    cmd("SCRIPT").arg("LOAD").arg(wire::SOURCE).take()
}

/// The answer to `TIME`, which some services refuse.
pub(super) fn told_time(answer: RedisResult<(u64, u64)>) -> Option<Micros> {
    let (seconds, rest) = answer.ok()?;
    Some(seconds.saturating_mul(SECOND).saturating_add(rest).min(tidegate_core::MAX_TIME))
}

impl Session {
    /// Fails unless the server can decide. `tag` is one that it should hold.
    pub(super) async fn start(
        connection: &mut Connection,
        tag: Tag,
        context: &Context,
    ) -> Result<Self, ConnectionError> {
        connection.ask::<String>(&load_script()).await??;
        let info: String = connection.ask(cmd("INFO").arg("server")).await?.unwrap_or_default();
        let run_id = info.lines().find(|line| line.starts_with("run_id:")).unwrap_or_default();
        let asked = Instant::now();
        let time = told_time(connection.ask(&cmd("TIME")).await?);
        let session = Self {
            server: ServerId(u64::from_le_bytes(digest(run_id.as_bytes()))),
            reading: Mutex::new((time.unwrap_or_else(|| context.clock.now()), asked)),
            lacks_script: false.into(),
        };
        session.probe(connection, tag, context).await?;
        Ok(session)
    }

    /// Reads a counter that nobody uses, which fails on a replica, a full server or a Cluster that is down. A script
    /// with no keys would not do: some services refuse it, and a Cluster runs it even when it is down.
    async fn probe(
        &self,
        connection: &mut Connection,
        tag: Tag,
        context: &Context,
    ) -> Result<(), ConnectionError> {
        let counter = Counter {
            id: CounterId::guard(tag, 0),
            rule: Rule::window_until(1, 1).into(),
            is_long: false,
        };
        let operations = smallvec![Operation { counter, amount: 0, keep: 0, action: Action::Peek }];
        let sent = Instant::now();
        let timing = Timing { deadline: None, ..self.timing(context, sent) };
        let call = wire::encode([&operations].into_iter(), &context.settings.prefix, &timing);
        let answer: Vec<u8> = match connection.ask(&call).await? {
            // The tag is moving, which decisions will follow.
            Err(error) if error.redirect_node().is_some() => return Ok(()),
            answer => answer?,
        };
        if sent.elapsed() > context.settings.timeout {
            return Err(ConnectionError::passing("it answers more slowly than the timeout"));
        }
        let answer = Answer::new(&answer, self.server);
        self.note_answer(
            &answer.ok_or(ConnectionError::passing("its answer made no sense"))?,
            sent,
            context,
        );
        Ok(())
    }

    /// Takes the time from the script's answer, unless that is a test's.
    pub(super) fn note_answer(&self, answer: &Answer<'_>, asked: Instant, context: &Context) {
        if !context.clock.is_manual() {
            self.set_time(answer.now, asked);
        }
    }

    pub(super) fn set_time(&self, told: Micros, asked: Instant) {
        *self.reading.lock() = (told, asked);
    }

    /// What the server's clock should say at `now`.
    pub(super) fn time_at(&self, now: Instant) -> Micros {
        let (told, asked) = *self.reading.lock();
        told + micros(now - asked)
    }

    pub(super) fn timing(&self, context: &Context, now: Instant) -> Timing {
        if context.clock.is_manual() {
            return Timing { expected: context.clock.now(), is_virtual: true, deadline: None };
        }
        let expected = self.time_at(now);
        let deadline = expected.saturating_add(micros(context.settings.timeout)).min(1 << 53);
        Timing { expected, is_virtual: false, deadline: Some(deadline) }
    }
}
