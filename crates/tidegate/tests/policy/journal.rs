//! The journal of changes since a saved state, and merging two states.

use std::time::Duration;

use pollster::block_on;
use tidegate::{
    Ending, Engine, ManualClock, Request,
    operate::{Effect, Journal, SavedState},
};

const POLICY: &str = "limits:
  - {name: a, key: a, rate: 20/h}
  - {name: b, key: b, rate: 20/day}
  - {name: c, key: c, rate: 20/h, algorithm: sliding_window}
  - {name: d, key: d, rate: 20/h, algorithm: sliding_log}
  - {name: short, key: short, rate: 20/min}";
const LONG: [&str; 4] = ["a", "b", "c", "d"];

fn start(saved: Option<SavedState>, clock: &ManualClock) -> Engine {
    let builder = Engine::builder(POLICY.parse().unwrap()).clock(clock);
    saved.into_iter().fold(builder, |builder, saved| builder.restore(saved)).build().unwrap()
}

fn save(engine: &Engine) -> Vec<u8> {
    let mut bytes = Vec::new();
    engine.save_state(&mut bytes).unwrap();
    bytes
}

fn read(snapshot: &[u8], journal: &[u8]) -> SavedState {
    let mut saved = SavedState::new(snapshot.to_vec()).unwrap();
    saved.add_journal(journal).unwrap();
    saved
}

fn request(limit: &'static str, key: u64) -> Request<'static> {
    Request::new().with(limit, key.to_string())
}

fn spend(engine: &Engine, limit: &'static str, key: u64, cost: u64) -> u64 {
    engine.check(&request(limit, key).cost(cost)).unwrap().remaining().unwrap()
}

fn reset(engine: &Engine, limit: &'static str, key: u64) {
    let keys = engine.admin().keys_of(&request(limit, key)).unwrap();
    block_on(engine.admin().reset(&keys[0])).unwrap();
}

#[test]
fn any_snapshot_with_the_journal_gives_the_counters_that_the_engine_has() {
    const KEYS: u64 = 1_500;
    let clock = ManualClock::default();
    let engine = start(None, &clock);
    let (mut journal, mut bytes) = (Journal::new(&engine), Journal::header());
    let mut snapshots = vec![save(&engine)];
    for step in 0..60_000u64 {
        let random = step
            .wrapping_mul(0x9E37_79B9_7F4A_7C15)
            .rotate_left(29)
            .wrapping_mul(0xBF58_476D_1CE4_E5B9)
            >> 24;
        let (limit, key) = (LONG[random as usize % 4], (random >> 8) % KEYS);
        if (random >> 28) % 50 == 0 {
            reset(&engine, limit, key);
        } else {
            spend(&engine, limit, key, 1 + (random >> 2) % 4);
        }
        clock.advance(Duration::from_millis(150));
        if step % 997 == 0 {
            bytes.extend(journal.next_block().unwrap());
        }
        if step % 25_000 == 20_000 {
            snapshots.push(save(&engine));
        }
    }
    bytes.extend(journal.next_block().unwrap());

    let copies: Vec<_> =
        snapshots.iter().map(|one| start(Some(read(one, &bytes)), &clock)).collect();
    for _ in 0..2 {
        for (limit, key) in
            LONG.into_iter().flat_map(|limit| (0..KEYS).map(move |key| (limit, key)))
        {
            let expected = spend(&engine, limit, key, 0);
            assert!(
                copies.iter().all(|copy| spend(copy, limit, key, 0) == expected),
                "{limit} {key}"
            );
        }
        clock.advance(Duration::from_secs(1_700));
    }
}

#[test]
fn a_journal_that_is_cut_or_damaged_anywhere_keeps_its_earlier_blocks() {
    let clock = ManualClock::default();
    let engine = start(None, &clock);
    let (snapshot, mut journal) = (save(&engine), Journal::new(&engine));
    let (mut bytes, mut ends) = (Journal::header(), Vec::new());
    for _ in 0..3 {
        spend(&engine, "d", 0, 1);
        clock.advance(Duration::from_secs(1));
        bytes.extend(journal.next_block().unwrap());
        ends.push(bytes.len());
    }
    let used = |snapshot: &[u8], bytes: &[u8]| {
        20 - spend(&start(Some(read(snapshot, bytes)), &clock), "d", 0, 0)
    };
    for at in Journal::header().len()..bytes.len() {
        let whole = ends.iter().filter(|end| **end <= at).count() as u64;
        let mut damaged = bytes.clone();
        damaged[at] ^= 0x40;
        assert_eq!([used(&snapshot, &bytes[..at]), used(&snapshot, &damaged)], [whole; 2], "{at}");
    }
    assert_eq!(used(&save(&start(None, &clock)), &bytes), 0, "it belongs to another state");
}

#[test]
fn short_limits_and_refusals_add_nothing_to_the_journal_but_a_reset_does() {
    let engine = start(None, &ManualClock::default());
    spend(&engine, "a", 0, 20);
    spend(&engine, "b", 0, 20);
    let mut journal = Journal::new(&engine);
    for limit in ["a", "b", "short"] {
        spend(&engine, limit, 0, 1);
    }
    assert!(journal.next_block().unwrap().is_empty());
    reset(&engine, "short", 0);
    assert!(!journal.next_block().unwrap().is_empty());
}

#[test]
fn a_merge_adds_what_each_side_used_or_without_a_base_takes_the_greater() {
    // What a key used before the copy, then here and there, and what it has left with and without the base.
    let cases =
        [(2, 3, 4, [11, 14]), (0, 0, 4, [16, 16]), (5, 1, 0, [14, 14]), (5, 15, 15, [0, 0])];
    let clock = ManualClock::default();
    let each = |engine: &Engine, cost: &dyn Fn(usize) -> u64| {
        clock.advance(Duration::from_millis(1));
        LONG.map(|limit| [0, 1, 2, 3].map(|key| spend(engine, limit, key as u64, cost(key))))
    };
    let theirs = start(None, &clock);
    each(&theirs, &|key| cases[key].0);
    let (base, mut journal) = (save(&theirs), Journal::new(&theirs));
    each(&theirs, &|key| cases[key].2);
    let changes = [Journal::header(), journal.next_block().unwrap()].concat();

    for way in ["base", "journal", "greater"] {
        let ours = start(Some(read(&base, &[])), &clock);
        each(&ours, &|key| cases[key].1);
        match way {
            "base" => ours.merge_state(read(&save(&theirs), &[]), || Some(read(&base, &[]))),
            "journal" => ours.merge_journal(read(&base, &changes)),
            _ => ours.merge_state(read(&base, &changes), || None),
        }
        let expected = cases.map(|case| case.3[usize::from(way == "greater")]);
        assert_eq!(each(&ours, &|_| 0), [expected; 4], "{way}");
    }
}

/// Two engines that go on from what `first` has now, with that state.
fn fork(first: Engine, clock: &ManualClock) -> (Engine, Engine, Vec<u8>) {
    let base = save(&first);
    (start(Some(read(&base, &[])), clock), first, base)
}

fn merge(ours: &Engine, theirs: &Engine, base: &[u8]) {
    ours.merge_state(read(&save(theirs), &[]), || Some(read(base, &[])));
}

#[test]
fn a_reset_that_was_made_on_both_sides_is_not_taken_off_twice() {
    let clock = ManualClock::default();
    for limit in LONG {
        let first = start(None, &clock);
        spend(&first, limit, 0, 20);
        let (ours, theirs, base) = fork(first, &clock);
        for (engine, cost) in [(&ours, 3), (&theirs, 8)] {
            reset(engine, limit, 0);
            spend(engine, limit, 0, cost);
        }
        merge(&ours, &theirs, &base);
        assert_eq!(spend(&ours, limit, 0, 0), 12, "{limit}");
    }
}

#[test]
fn usage_of_a_larger_bucket_leaves_a_key_with_nothing_and_not_in_debt() {
    let clock = ManualClock::default();
    let (ours, theirs, base) = fork(start(None, &clock), &clock);
    theirs.reload(POLICY.replace("a, rate: 20/h", "a, rate: 9000/h").parse().unwrap()).unwrap();
    spend(&theirs, "a", 0, 5_000);
    spend(&ours, "a", 0, 1);
    merge(&ours, &theirs, &base);
    assert_eq!(spend(&ours, "a", 0, 0), 0);
    clock.advance(Duration::from_secs(3_600));
    assert_eq!(spend(&ours, "a", 0, 0), 20);
}

#[test]
fn of_two_bans_of_one_key_the_longer_stays() {
    let clock = ManualClock::default();
    for hours in [[1, 24], [24, 1]] {
        let (ours, theirs, base) = fork(start(None, &clock), &clock);
        let ends = [(&ours, hours[0]), (&theirs, hours[1])].map(|(engine, hours)| {
            let keys = engine.admin().keys_of(&request("a", 0)).unwrap();
            let lasts = Duration::from_secs(hours * 3_600);
            block_on(engine.admin().set_control(&keys[0], Effect::Ban, lasts)).unwrap().until
        });
        merge(&ours, &theirs, &base);
        assert_eq!(ours.admin().controls()[0].until, ends[0].max(ends[1]));
    }
}

#[test]
fn a_refund_of_a_hit_from_before_the_last_block_is_journaled() {
    let clock = ManualClock::default();
    for limit in LONG {
        let engine = start(None, &clock);
        let (snapshot, mut journal) = (save(&engine), Journal::new(&engine));
        let reserved = engine.check(&request(limit, 0).cost(15).settle()).unwrap();
        clock.advance(Duration::from_secs(1));
        spend(&engine, limit, 0, 1);
        let mut bytes = [Journal::header(), journal.next_block().unwrap()].concat();
        block_on(reserved.ticket().unwrap().finished(Ending::success().with_cost(2)));
        bytes.extend(journal.next_block().unwrap());
        let restored = start(Some(read(&snapshot, &bytes)), &clock);
        assert_eq!(spend(&restored, limit, 0, 0), spend(&engine, limit, 0, 0), "{limit}");
    }
}
