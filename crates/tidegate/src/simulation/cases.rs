//! Orders of events that are too rare, or too slight in their effect, for the random runs to be relied on.

use std::{pin::pin, sync::Arc, task::Poll};

use parking_lot::Mutex;
use pollster::block_on;

use super::{
    run::poll,
    store::{Fate, Link, Server},
};
use crate::{
    Call, Descriptor, Ending, Engine, ManualClock, Request, TicketError, store::fleet::Fleet,
};

fn node(server: &Arc<Mutex<Server>>, id: &str, policy: &str) -> (Engine, Arc<Link>) {
    let clock = ManualClock::default();
    server.lock().nodes = 1;
    let link = Link::new(server, (&clock).into(), id.into(), false);
    let shared = link.clone();
    let builder = Engine::builder(policy.parse().unwrap()).clock(&clock);
    (
        builder
            .fleet(Box::new(|clock| Ok(Fleet::join(shared, clock.clone(), true))))
            .build()
            .unwrap(),
        link,
    )
}

fn used(engine: &Engine, limit: &str) -> u64 {
    let key = engine.admin().keys_of(&Request::new().only(limit)).unwrap().remove(0);
    block_on(engine.admin().look_up(&key)).unwrap().used
}

#[test]
fn a_ticket_whose_record_was_written_unanswered_is_settled_once() {
    let server = Arc::default();
    let [(issuer, link), (other, _)] =
        ["a", "b"].map(|id| node(&server, id, "limits: [{name: l, rate: 100/day}]"));
    let ticket = issuer.check(&Request::new().settle()).unwrap().take_ticket().unwrap();
    server.lock().is_slow = true;
    let mut issuing = pin!(issuer.tickets().issue(ticket));
    assert!(poll(issuing.as_mut()).is_pending() && link.deliver(Fate::Unanswered));
    let Poll::Ready(text) = poll(issuing) else { panic!("the ticket was not issued") };

    server.lock().is_slow = false;
    let finish =
        |engine: &Engine| block_on(engine.tickets().finish(&text, Ending::success().with_cost(10)));
    assert_eq!([finish(&issuer), finish(&other)], [Ok(()), Err(TicketError::Unknown)]);
    assert_eq!(used(&issuer, "l"), 10);
}

#[test]
fn a_call_that_was_allowed_without_the_store_is_charged_once_everywhere() {
    let server = Arc::default();
    let (engine, link) = node(
        &server,
        "a",
        "limits: [{name: shared, rate: 9/day}, {name: local, rate: 1/day, sync: local}]",
    );
    server.lock().is_slow = true;
    let descriptors = [Descriptor::new([("a", "b")])];
    let answer = block_on(engine.decide_call_by(Call::new("d", &descriptors), async {})).unwrap();
    assert!(answer.decision().is_allowed() && link.deliver(Fate::Answered));

    server.lock().is_slow = false;
    for mut task in std::mem::take(&mut *link.tasks.lock()) {
        let _ = poll(task.as_mut());
    }
    assert_eq!([used(&engine, "shared"), used(&engine, "local")], [1, 1]);
}
