//! The bounds on what an outage may cost, one scene at a time.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use pollster::block_on;

use super::{
    cases::{node_on, used},
    store::{Delivery, Link, Server},
};
use crate::{Ending, Engine, ManualClock, Request, store::fleet::SharedStore};

/// Two nodes, with one limit named `l`.
struct Scene {
    clock: ManualClock,
    server: Arc<Mutex<Server>>,
    nodes: [(Engine, Arc<Link>); 2],
}

impl Scene {
    fn new(settings: &str) -> Self {
        let (clock, server) = (ManualClock::default(), Arc::<Mutex<Server>>::default());
        let policy = format!("limits: [{{name: l, {settings}}}]");
        let nodes = ["a", "b"].map(|id| node_on(&clock, &server, id, &policy));
        server.lock().nodes = 2;
        nodes.iter().for_each(|(engine, _)| engine.node.follow_fleet_size());
        Self { clock, server, nodes }
    }

    fn engine(&self, node: usize) -> &Engine {
        &self.nodes[node].0
    }

    fn admits(&self, node: usize, requests: usize) -> usize {
        (0..requests)
            .filter(|_| self.engine(node).check(&Request::new()).unwrap().is_allowed())
            .count()
    }

    fn freeze(&self, is_frozen: bool) {
        self.server.lock().is_frozen = is_frozen;
    }

    fn wait(&self, seconds: u64) {
        for _ in 0..10 * seconds {
            self.nodes.iter().for_each(|(_, link)| link.run_tasks());
            self.clock.advance(Duration::from_millis(100));
        }
    }

    /// As the store has it, and not as a node that owes it would.
    fn stored(&self) -> u64 {
        let policy = self.engine(0).policy();
        let (reader, _) = node_on(&self.clock, &self.server, "reader", "limits: []");
        reader.reload((*policy).clone()).unwrap();
        self.server.lock().nodes = 2;
        used(&reader, "l")
    }
}

const LONG: [&str; 4] = [
    "rate: 1000/month",
    "rate: 1000/month, burst: 1000",
    "rate: 1000/day, algorithm: sliding_window",
    "rate: 1000/day, algorithm: sliding_log",
];

#[test]
fn a_key_that_nobody_knows_gets_a_twentieth_and_is_charged_for_it() {
    for settings in LONG {
        let scene = Scene::new(settings);
        scene.freeze(true);
        assert_eq!([scene.admits(0, 100), scene.admits(1, 100)], [25, 25], "{settings}");
        let wait = scene.engine(0).check(&Request::new()).unwrap().retry_after().unwrap();
        assert!(wait <= Duration::from_secs(5), "{settings}: {wait:?}");
        scene.freeze(false);
        scene.wait(1);
        assert_eq!(scene.stored(), 50, "{settings}");
    }
}

#[test]
fn a_known_key_is_served_from_what_it_has_left_whichever_node_spent_the_rest() {
    for settings in LONG {
        let scene = Scene::new(settings);
        assert_eq!([scene.admits(0, 1), scene.admits(1, 599)], [1, 599]);
        scene.wait(3);
        scene.freeze(true);
        let total = 600 + scene.admits(0, 999) + scene.admits(1, 999);
        assert!((950..=1_000).contains(&total), "{settings}: {total}");

        // The debts count before the store has heard of them.
        scene.freeze(false);
        assert!(scene.admits(0, 999) <= 1_000 - total + 200, "{settings}");
    }
}

#[test]
fn a_store_that_comes_and_goes_gives_nothing_more() {
    for settings in LONG {
        let (scene, mut total) = (Scene::new(settings), 0);
        for round in 0..40 {
            scene.freeze(round % 2 == 0);
            total += scene.admits(0, 400) + scene.admits(1, 400);
            scene.freeze(false);
            scene.wait(1);
        }
        assert_eq!((total, scene.stored()), (1_000, 1_000), "{settings}");
    }
}

#[test]
fn a_window_that_begins_during_an_outage_is_whole_and_owes_nothing_from_the_last() {
    let scene = Scene::new("rate: 1000/h, algorithm: fixed_window");
    scene.freeze(true);
    assert_eq!(scene.admits(0, 100), 25);
    scene.clock.advance(Duration::from_secs(3_600));
    assert_eq!(scene.admits(0, 999), 500);
    scene.freeze(false);
    scene.wait(1);
    assert_eq!(scene.stored(), 500);
}

#[test]
fn a_ban_holds_through_an_outage_and_an_allowance_earns_none() {
    let settings = "rate: 4/10min, algorithm: fixed_window, ban: {after: 2, within: 1h, for: 30m}";
    let banned = Scene::new(settings);
    assert_eq!(banned.admits(0, 10), 4);
    banned.clock.advance(Duration::from_secs(900));
    banned.freeze(true);
    assert_eq!(banned.admits(0, 10), 0);

    let rationed = Scene::new(settings);
    rationed.freeze(true);
    assert_eq!(rationed.admits(0, 10), 2);
    rationed.freeze(false);
    rationed.wait(1);
    assert_eq!(rationed.admits(0, 10), 2);
}

#[test]
fn what_the_store_loses_is_put_back_once_beside_what_came_after() {
    for settings in LONG {
        let scene = Scene::new(settings);
        assert_eq!([scene.admits(0, 300), scene.admits(1, 7)], [300, 7]);
        scene.freeze(true);
        assert_eq!([scene.admits(0, 5), scene.admits(1, 3)], [5, 3]);
        scene.nodes[0].1.purge().unwrap();
        scene.freeze(false);
        assert_eq!([scene.admits(0, 2), scene.admits(1, 1)], [2, 1]);
        scene.wait(1);
        assert_eq!(scene.stored(), 318, "{settings}");
    }
}

#[test]
fn a_reset_holds_though_the_store_is_lost_before_another_node_has_heard_of_it() {
    for seconds in [0, 1] {
        let scene = Scene::new("rate: 10/month");
        assert_eq!([scene.admits(0, 5), scene.admits(1, 9)], [5, 5]);
        scene.clock.advance(Duration::from_secs(2));
        let admin = scene.engine(0).admin();
        block_on(admin.reset(&admin.keys_of(&Request::new().only("l")).unwrap()[0])).unwrap();
        scene.wait(seconds);
        scene.nodes[0].1.purge().unwrap();
        scene.wait(1);
        assert_eq!(scene.stored(), 0);
    }
}

#[test]
fn a_request_is_settled_whether_it_ends_before_or_after_its_debt_is_paid() {
    let scene = Scene::new("rate: 1000/month");
    let start = || scene.engine(0).check(&Request::new().cost(5).settle()).unwrap();
    let healthy = start();
    scene.freeze(true);
    let [early, late] = [start(), start()];
    healthy.ticket().unwrap().finish(Ending::success().with_cost(1));
    early.ticket().unwrap().finish(Ending::success().with_cost(20));
    scene.freeze(false);
    scene.wait(1);
    late.ticket().unwrap().finish(Ending::success().with_cost(2));
    scene.wait(1);
    assert_eq!(scene.stored(), 23);
}

#[test]
fn an_old_reset_cancels_no_debt_of_a_node_that_hears_of_it_late() {
    let scene = Scene::new("rate: 1000/month");
    let admin = scene.engine(0).admin();
    block_on(admin.reset(&admin.keys_of(&Request::new().only("l")).unwrap()[0])).unwrap();
    assert_eq!(scene.admits(1, 1), 1);
    for _ in 0..3 {
        scene.nodes[0].1.run_tasks();
        scene.clock.advance(Duration::from_secs(1));
    }
    scene.freeze(true);
    assert_eq!(scene.admits(1, 20), 20);
    scene.freeze(false);
    scene.wait(1);
    assert_eq!(scene.stored(), 21);
}

#[test]
fn what_a_node_has_heard_does_not_last_through_a_long_outage() {
    let scene = Scene::new("rate: 1000/month");
    assert_eq!(scene.admits(0, 1), 1);
    scene.wait(1);
    scene.freeze(true);
    scene.wait(61);
    assert_eq!(scene.admits(0, 999), 25);
}

#[test]
fn a_debt_to_a_sliding_limit_stops_counting_when_it_would_have() {
    let scene = Scene::new("rate: 1000/h, algorithm: sliding_log");
    scene.wait(1);
    scene.freeze(true);
    assert_eq!(scene.admits(0, 20), 20);
    scene.clock.advance(Duration::from_secs(3_000));
    scene.freeze(false);
    scene.wait(1);
    assert_eq!(scene.stored(), 20);
    scene.clock.advance(Duration::from_secs(600));
    assert_eq!(scene.stored(), 0);
}

#[test]
fn a_refund_stands_though_it_is_the_first_call_to_another_server() {
    let scene = Scene::new("rate: 1000/month");
    let running = scene.engine(0).check(&Request::new().cost(500).settle()).unwrap();
    scene.server.lock().data.server.0 += 1;
    running.ticket().unwrap().finish(Ending::success().with_cost(10));
    scene.wait(1);
    assert_eq!(scene.stored(), 10);
}

#[test]
fn a_bucket_that_expires_at_a_faster_rate_is_not_taken_for_lost() {
    let scene = Scene::new("rate: 100/day, burst: 100");
    assert_eq!(scene.admits(0, 50), 50);
    scene
        .engine(1)
        .reload("limits: [{name: l, rate: 100/h, burst: 100}]".parse().unwrap())
        .unwrap();
    scene.wait(1);
    scene.clock.advance(Duration::from_secs(3_600));
    scene.server.lock().data.counters = Default::default();
    assert_eq!(scene.admits(1, 1), 1);
    scene.wait(1);
    assert_eq!(used(scene.engine(1), "l"), 1);
}

#[test]
fn a_debt_whose_payment_goes_unanswered_is_paid_once() {
    let scene = Scene::new("rate: 1000/month");
    scene.freeze(true);
    assert_eq!(scene.admits(0, 20), 20);
    scene.freeze(false);
    scene.server.lock().is_slow = true;
    for _ in 0..5 {
        scene.wait(1);
        while scene.nodes[0].1.deliver(Delivery::Unanswered) {}
    }
    scene.server.lock().is_slow = false;
    scene.wait(1);
    assert_eq!((scene.stored(), scene.engine(0).stats().redis.unwrap().unsettled), (20, 0));
}

#[test]
fn a_first_request_costs_no_more_than_a_nodes_part_of_what_is_left() {
    for settings in LONG {
        let scene = Scene::new(settings);
        let admits =
            |node, cost| scene.engine(node).check(&Request::new().cost(cost)).unwrap().is_allowed();
        assert!(admits(0, 300) && admits(1, 300));
        scene.wait(1);
        scene.freeze(true);
        assert!(!admits(0, 390) && !admits(1, 390), "{settings}");
        assert!(admits(0, 200) && admits(1, 200), "{settings}");
    }
}

#[test]
fn every_node_that_knows_a_key_hears_that_it_is_used_up() {
    let scene = Scene::new("rate: 1000/month");
    assert_eq!([scene.admits(1, 1), scene.admits(0, 1000)], [1, 999]);
    scene.wait(1);
    scene.freeze(true);
    assert_eq!(scene.admits(1, 10), 0);
}

#[test]
fn a_reset_cancels_the_debt_of_a_node_that_knows_nothing_else() {
    let scene = Scene::new("rate: 1000/month");
    scene.freeze(true);
    assert_eq!(scene.admits(1, 20), 20);
    scene.freeze(false);
    scene.clock.advance(Duration::from_secs(1));
    let admin = scene.engine(0).admin();
    block_on(admin.reset(&admin.keys_of(&Request::new().only("l")).unwrap()[0])).unwrap();
    scene.wait(1);
    assert_eq!(scene.stored(), 0);
}

#[test]
fn a_flood_on_a_short_bucket_gains_nothing_from_an_outage() {
    let scene = Scene::new("rate: 100/s");
    let mut admitted = 0;
    for tenth in 0..90 {
        scene.freeze((30..60).contains(&tenth));
        scene.nodes.iter().for_each(|(_, link)| link.run_tasks());
        admitted += (0..100).map(|nth| scene.admits(nth % 2, 1)).sum::<usize>();
        scene.clock.advance(Duration::from_millis(100));
    }
    assert!((970..=1_000).contains(&admitted), "{admitted}, where a healthy store admits 990");
}

#[test]
fn a_counter_that_moves_twice_with_nothing_lost_gains_nothing() {
    let scene = Scene::new("rate: 100k/month");
    let move_counter = || scene.server.lock().data.server.0 += 1;
    scene.admits(0, 10);
    move_counter();
    scene.admits(0, 1);
    scene.admits(1, 100);
    scene.wait(1);
    move_counter();
    scene.wait(1);
    assert_eq!(scene.stored(), 111);
}

#[test]
fn a_small_loss_is_put_back_though_new_usage_has_made_up_for_it() {
    let scene = Scene::new("rate: 100k/month");
    scene.admits(0, 100);
    let replica = scene.server.lock().data.counters.clone();
    scene.admits(1, 5);
    scene.server.lock().data.counters = replica;
    scene.server.lock().data.server.0 += 1;
    scene.admits(0, 10);
    scene.wait(1);
    assert_eq!(scene.stored(), 115);
}

#[test]
fn the_first_answers_of_an_empty_store_may_be_read_in_any_order() {
    for settings in LONG {
        let scene = Scene::new(settings);
        scene.admits(0, 10);
        scene.nodes[0].1.purge().unwrap();
        scene.server.lock().is_slow = true;
        let requests = [(); 3].map(|()| scene.engine(0).submit(&Request::new()).unwrap());
        while scene.nodes[0].1.deliver(Delivery::Answered) {}
        scene.server.lock().is_slow = false;
        assert!(requests.into_iter().rev().all(|request| request.wait().is_allowed()));
        scene.wait(1);
        assert_eq!(scene.stored(), 13, "{settings}");
    }
}

#[test]
fn a_charge_that_an_empty_store_took_is_refused_though_its_answer_is_read_after_the_repair() {
    let scene = Scene::new("rate: 5/month");
    assert_eq!(scene.admits(0, 5), 5);
    scene.wait(2);
    scene.nodes[0].1.purge().unwrap();
    scene.server.lock().is_slow = true;
    let [first, second] = [(); 2].map(|()| scene.engine(0).submit(&Request::new()).unwrap());
    while scene.nodes[0].1.deliver(Delivery::Answered) {}
    scene.server.lock().is_slow = false;
    assert!(!first.wait().is_allowed());
    scene.wait(1);
    assert!(!second.wait().is_allowed());
    scene.wait(1);
    assert_eq!(scene.stored(), 5);
}
