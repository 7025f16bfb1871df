//! One write to a server and its answers: as few script calls as the waiting decisions allow.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use futures_util::future::BoxFuture;
use redis::{Pipeline, RedisResult, Value, aio::MultiplexedConnection, cmd};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    Context,
    dial::ConnectionError,
    link::{Command, Link, Queue},
    session::{Session, load_script},
    waiting::{Redirect, Route, Sent},
    wire::{self, Answer},
};
use crate::store::fleet::ServerId;

/// Keeps one call under a millisecond or so of Redis's time.
const COUNTERS_PER_CALL: usize = 128;
const COUNTERS_PER_BATCH: usize = 512;

/// Where a batch goes.
pub(super) struct Destination {
    pub(super) link: Arc<Link>,
    pub(super) session: Arc<Session>,
    pub(super) context: Arc<Context>,
}

struct Call {
    route: Route,
    counters: usize,
    decisions: Vec<Sent>,
}

pub(super) struct Batch {
    calls: Vec<Call>,
    commands: Vec<Command>,
}

impl Batch {
    /// Takes what is waiting, oldest first.
    pub(super) fn fill(queue: &mut Queue, server: ServerId) -> Option<Self> {
        let (mut calls, mut counters) = (Vec::<Call>::new(), 0);
        while counters < COUNTERS_PER_BATCH
            && let Some(waiting) = queue.decisions.pop_front()
        {
            let (route, size) = (waiting.route, waiting.operations.len());
            counters += size;
            let latest = calls
                .iter_mut()
                .rev()
                .find(|call| call.route == route && matches!(route, Route::Shared(_)));
            match latest.filter(|call| call.counters < COUNTERS_PER_CALL) {
                Some(call) => {
                    call.counters += size;
                    call.decisions.push(Sent::new(waiting, server));
                }
                None => calls.push(Call {
                    route,
                    counters: size,
                    decisions: vec![Sent::new(waiting, server)],
                }),
            }
        }
        let commands = queue
            .commands
            .drain(..queue.commands.len().min(COUNTERS_PER_BATCH))
            .collect::<Vec<_>>();
        (!calls.is_empty() || !commands.is_empty()).then_some(Self { calls, commands })
    }

    /// Fails if the server has to be given up. Answers that are overdue are then awaited in the background.
    pub(super) async fn send(
        mut self,
        mut connection: MultiplexedConnection,
        to: Arc<Destination>,
    ) -> Result<(), ConnectionError> {
        let (sent, timeout) = (Instant::now(), to.context.settings.timeout);
        let loads_script = to.session.lacks_script.swap(false, Relaxed);
        let pipeline = self.pipeline(loads_script, sent, &to);
        let mut answers: BoxFuture<'static, RedisResult<Vec<Value>>> = Box::pin(async move {
            let mut answers = connection.send_packed_commands(&pipeline, 0, pipeline.len()).await?;
            answers.drain(..answers.len().min(loads_script.into()));
            Ok(answers)
        });
        loop {
            let decisions = self.calls.iter().flat_map(|call| &call.decisions);
            let due = decisions
                .filter_map(|decision| decision.deadline)
                .fold(sent + timeout, Instant::min);
            // The last part of the wait comes apart from the rest. So neither a pause in this process nor
            // time spent in its own backlog is taken for silence from Redis.
            let silence = async {
                sleep_until(due - timeout / 8).await;
                sleep(timeout / 8).await;
            };
            tokio::select! {
                biased;
                answers = &mut answers => {
                    to.context.latency.record(sent.elapsed());
                    return self.complete(answers?, sent, &to);
                }
                () = silence => {}
            }
            let (is_outage, now) = (due == sent + timeout, Instant::now());
            for decision in self.calls.iter_mut().flat_map(|call| &mut call.decisions) {
                if is_outage
                    || decision.deadline.is_some_and(|deadline| deadline <= now + timeout / 8)
                {
                    decision.release();
                }
            }
            if is_outage {
                break;
            }
        }
        self.commands.clear();
        to.context.runtime.clone().spawn(async move {
            if let Ok(answers) = answers.await {
                let _ = self.complete(answers, sent, &to);
            }
        });
        Err(ConnectionError::passing(format!("no answer within {timeout:?}")))
    }

    fn pipeline(&self, loads_script: bool, sent: Instant, to: &Destination) -> Pipeline {
        let timing = to.session.timing(&to.context, sent);
        let mut pipeline = Pipeline::with_capacity(self.calls.len() + self.commands.len());
        if loads_script {
            pipeline.add_command(load_script());
        }
        for call in &self.calls {
            if call.route == Route::Asking {
                pipeline.add_command(cmd("ASKING"));
            }
            let decisions = call.decisions.iter().map(|decision| &decision.operations);
            pipeline.add_command(wire::encode(decisions, &to.context.settings.prefix, &timing));
        }
        for command in &self.commands {
            if command.is_asking {
                pipeline.add_command(cmd("ASKING"));
            }
            pipeline.add_command(command.command.clone());
        }
        pipeline
    }

    fn complete(
        self,
        answers: Vec<Value>,
        sent: Instant,
        to: &Destination,
    ) -> Result<(), ConnectionError> {
        let (mut answers, mut result) = (answers.into_iter(), Ok(()));
        for call in self.calls {
            let answer = answers.nth((call.route == Route::Asking).into()).unwrap_or(Value::Nil);
            result = result.and(call.complete(answer, sent, to));
        }
        for command in self.commands {
            let answer =
                answers.nth(command.is_asking.into()).unwrap_or(Value::Nil).extract_error();
            // With no traffic, the heartbeat is all that can notice this.
            if let Err(error) = &answer
                && error.code() == Some("CLUSTERDOWN")
            {
                result = Err(ConnectionError::passing(error));
            }
            let _ = command.reply.send(answer);
        }
        result
    }
}

impl Call {
    fn complete(
        self,
        answer: Value,
        sent: Instant,
        to: &Destination,
    ) -> Result<(), ConnectionError> {
        let mut result = Ok(());
        let redirect = match answer.extract_error() {
            Ok(answer) => {
                let bytes: Vec<u8> = redis::from_redis_value(answer).unwrap_or_default();
                let mut answer = Answer::new(&bytes, to.session.server)
                    .ok_or_else(|| ConnectionError::passing("its answer made no sense"))?;
                to.session.note_answer(&answer, sent, &to.context);
                if !answer.did_nothing() {
                    for decision in self.decisions {
                        let readings = answer.decision(&decision.operations).ok_or_else(|| {
                            to.context.saw_unreadable.store(true, Relaxed);
                            Redirect::Unreadable
                        });
                        decision.answer(readings);
                    }
                    return Ok(());
                }
                // It came after its deadline, or a clock has jumped.
                Redirect::Again
            }
            Err(error) => match (error.code(), to.link.redirection(&error)) {
                (Some("NOSCRIPT"), _) => {
                    to.session.lacks_script.store(true, Relaxed);
                    Redirect::Again
                }
                (Some("MOVED"), Some(owner)) => Redirect::Moved(owner),
                (Some("ASK"), Some(importer)) => Redirect::Ask(importer),
                (Some("TRYAGAIN"), _) => Redirect::Migrating,
                (code, _)
                    if self.route == Route::Shared(None)
                        && (code == Some("CROSSSLOT")
                            || error.to_string().contains("CROSSSLOT")) =>
                {
                    Redirect::CrossSlot
                }
                _ => {
                    result = Err(error.into());
                    Redirect::Failed
                }
            },
        };
        for decision in self.decisions {
            decision.answer(Err(redirect.clone()));
        }
        result
    }
}
