//! One write to a server and its answers: as few script calls as the waiting decisions allow.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use redis::{Pipeline, Value, aio::MultiplexedConnection, cmd};
use tidegate_core::Micros;
use tokio::time::Instant;

use super::{
    Context,
    dial::ConnectionError,
    link::{Command, Link, Queue, Redirect, Route, Waiting, load_script, silence},
    wire::{self, Answer, Timing},
};
use crate::clock::micros;

/// Keeps one call under a millisecond or so of Redis's time.
const COUNTERS_PER_CALL: usize = 128;
const COUNTERS_PER_FLIGHT: usize = 512;

/// What we know of one connection's server.
#[derive(Default)]
pub(super) struct Session {
    /// A time it told, and when we asked. Counting from the asking errs on the late side.
    reading: Mutex<Option<(Micros, Instant)>>,
    lacks_script: AtomicBool,
}

impl Session {
    pub(super) fn set_time(&self, told: Micros, asked: Instant) {
        *self.reading.lock() = Some((told, asked));
    }

    pub(super) fn timing(&self, context: &Context, now: Instant) -> Timing {
        if context.clock.is_manual() {
            return Timing { expected: context.clock.now(), is_virtual: true, deadline: None };
        }
        let expected = self.reading.lock().map(|(told, asked)| told + micros(now - asked));
        let deadline = expected
            .map(|expected| expected.saturating_add(micros(context.settings.timeout)).min(1 << 53));
        Timing { expected: expected.unwrap_or(0), is_virtual: false, deadline }
    }
}

struct Call {
    route: Route,
    counters: usize,
    decisions: Vec<Waiting>,
}

pub(super) struct Batch {
    calls: Vec<Call>,
    commands: Vec<Command>,
}

impl Batch {
    /// Takes what is waiting, oldest first.
    pub(super) fn fill(queue: &mut Queue) -> Option<Self> {
        let (mut calls, mut counters) = (Vec::<Call>::new(), 0);
        while counters < COUNTERS_PER_FLIGHT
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
                    call.decisions.push(waiting);
                }
                None => calls.push(Call { route, counters: size, decisions: vec![waiting] }),
            }
        }
        let commands = queue
            .commands
            .drain(..queue.commands.len().min(COUNTERS_PER_FLIGHT))
            .collect::<Vec<_>>();
        (!calls.is_empty() || !commands.is_empty()).then_some(Self { calls, commands })
    }

    /// Fails if the server has to be given up. Whatever is unanswered by then is failed by being dropped.
    pub(super) async fn send(
        self,
        mut connection: MultiplexedConnection,
        link: &Link,
        session: &Session,
        context: &Context,
    ) -> Result<(), ConnectionError> {
        let sent = Instant::now();
        let timing = session.timing(context, sent);
        let mut pipeline = Pipeline::with_capacity(self.calls.len() + self.commands.len());
        let loads_script = session.lacks_script.swap(false, Relaxed);
        if loads_script {
            pipeline.add_command(load_script());
        }
        for call in &self.calls {
            if call.route == Route::Asking {
                pipeline.add_command(cmd("ASKING"));
            }
            let decisions = call.decisions.iter().map(|waiting| &waiting.operations);
            pipeline.add_command(wire::encode(decisions, &context.settings.prefix, &timing));
        }
        for command in &self.commands {
            if command.is_asking {
                pipeline.add_command(cmd("ASKING"));
            }
            pipeline.add_command(command.command.clone());
        }

        let timeout = context.settings.timeout;
        let answers = tokio::select! {
            biased;
            answers = connection.send_packed_commands(&pipeline, 0, pipeline.len()) => answers?,
            () = silence(timeout) => return Err(ConnectionError::passing(format!("no answer within {timeout:?}"))),
        };

        context.latency.record(sent.elapsed());
        let mut answers = answers.into_iter().skip(loads_script.into());
        let mut landed = Ok(());
        for call in self.calls {
            let answer = answers.nth((call.route == Route::Asking).into()).unwrap_or(Value::Nil);
            landed = landed.and(call.complete(answer, sent, link, session, context));
        }
        for command in self.commands {
            let answer = answers.nth(command.is_asking.into()).unwrap_or(Value::Nil);
            let _ = command.reply.send(answer.extract_error());
        }
        landed
    }
}

impl Call {
    fn complete(
        self,
        answer: Value,
        sent: Instant,
        link: &Link,
        session: &Session,
        context: &Context,
    ) -> Result<(), ConnectionError> {
        let redirect = match answer.extract_error() {
            Ok(answer) => {
                let bytes: Vec<u8> = redis::from_redis_value(answer).unwrap_or_default();
                let mut answer = Answer::new(&bytes)
                    .ok_or_else(|| ConnectionError::passing("its answer made no sense"))?;
                session.set_time(answer.now, sent);
                if !answer.did_nothing() {
                    for Waiting { operations, reply, .. } in self.decisions {
                        let readings = answer.decision(&operations).ok_or_else(|| {
                            context.saw_unreadable.store(true, Relaxed);
                            Redirect::Unreadable
                        });
                        let _ = reply.send((operations, readings));
                    }
                    return Ok(());
                }
                // Its clock has jumped, or ours.
                Redirect::Again
            }
            Err(error) => match (error.code(), link.redirection(&error)) {
                (Some("NOSCRIPT"), _) => {
                    session.lacks_script.store(true, Relaxed);
                    Redirect::Again
                }
                (Some("MOVED"), Some(owner)) => Redirect::Moved(owner),
                (Some("ASK"), Some(importer)) => Redirect::Ask(importer),
                (Some("TRYAGAIN"), _) => Redirect::Migrating,
                _ => return Err(error.into()),
            },
        };
        for Waiting { operations, reply, .. } in self.decisions {
            let _ = reply.send((operations, Err(redirect.clone())));
        }
        Ok(())
    }
}
