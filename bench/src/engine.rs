//! The policy engine with three limits, beside three governor limiters and beside itself with a
//! thousand.

use governor::RateLimiter;
use tidegate::{Algorithm, Engine, Request};

use crate::{
    limiter::{BURST, REFILL, fill, governor_quota, timed, timed_over},
    measure::{Keys, allocations, median, medians, numbers_for, print_row},
};

/// A limit for each user, one for each user and route, one for everyone, and others that never match.
fn engine(limits: usize) -> Engine {
    let numbers = format!("rate: {REFILL}, burst: {BURST}");
    let mut policy =
        format!("limits:\n- {{name: user, key: user, {numbers}}}\n- {{name: total, {numbers}}}\n");
    for route in 0..limits - 2 {
        let selects = format!("{{method: GET, path: /api/route-{route}/*}}");
        policy += &format!("- {{name: route-{route}, match: {selects}, key: user, {numbers}}}\n");
    }
    Engine::new(policy.parse().expect("a valid policy")).expect("few rates")
}

fn check(engine: &Engine, user: &str) -> bool {
    let request =
        Request::new().with("user", user).with("method", "GET").with("path", "/api/route-0/items");
    engine
        .check(&request)
        .is_ok_and(|decision| decision.is_allowed() && decision.limits().len() == 3)
}

pub(crate) fn run() {
    println!("Engine::check, three limits apply: ns per call");
    println!(
        "      keys  3 limits  3 governors  (ratio)  10 limits  1,000 limits  (ratio)  allocations"
    );
    for count in [1, 10_000, 1_000_000] {
        let engines = [3, 10, 1_000].map(engine);
        let [three, ten, thousand] =
            engines.each_ref().map(|engine| |user: &String| check(engine, user));
        let keyed = [(); 2].map(|()| RateLimiter::keyed(governor_quota()));
        let total = RateLimiter::direct(governor_quota());
        let governors = |user: &String| {
            keyed.iter().all(|one| one.check_key(user).is_ok()) && total.check().is_ok()
        };
        fill(count, governors);
        for engine in [three, ten, thousand] {
            fill(count, engine);
        }

        let before = allocations();
        assert!(check(&engines[2], "user-00000000"));
        let allocated = allocations() - before;
        let [making_keys, figures @ ..] = medians([
            &mut timed(count, 1, |_| true),
            &mut timed(count, 1, three),
            &mut timed(count, 1, governors),
            &mut timed(count, 1, ten),
            &mut timed(count, 1, thousand),
        ]);
        let [three, governors, ten, thousand] = figures.map(|ns| ns - making_keys);
        print!("{count:>10} {three:>9.0} {governors:>12.0} ({:>5.2}x)", governors / three);
        println!(" {ten:>10.0} {thousand:>13.0} ({:>5.2}x) {allocated:>12}", thousand / ten);
    }
}

/// One limit, by algorithm, keys and answer.
pub(crate) fn grid() {
    let usual = Keys::new(10_000, 0);
    let columns = [
        ("1 key", Keys::new(1, 0), 1, true),
        ("10k", usual.clone(), 1, true),
        ("1M", Keys::new(1_000_000, 0), 1, true),
        ("10M", Keys::new(10_000_000, 0), 1, true),
        ("skewed", Keys::new(10_000_000, 0).skewed(), 1, true),
        ("200 B", usual.clone().padded_to(200), 1, true),
        ("refused", usual.clone(), 1, false),
        ("2x 10k", usual, 2, true),
        ("2x 1", Keys::new(1, 0), 2, true),
    ];
    println!(
        "Engine::check, one limit: ns per call. 2x is two threads, and skewed is over 10M keys"
    );
    println!("{:<32}{}", "", columns.each_ref().map(|(name, ..)| format!("{name:>8}")).concat());
    let rows = Algorithm::ALL.map(|algorithm| {
        columns.clone().map(|(_, keys, threads, allows)| {
            let policy =
                format!("limits: [{{name: l, key: user, {}}}]", numbers_for(algorithm, allows));
            let engine = Engine::new(policy.parse().expect("a valid policy")).expect("few rates");
            let check = |user: &String| {
                engine
                    .check(&Request::new().with("user", user))
                    .is_ok_and(|decision| decision.is_allowed())
            };
            let mut each = keys.clone();
            assert!((0..keys.count()).all(|number| check(each.nth(number))));
            let mut run = timed_over(keys.clone(), threads, |user| check(user) == allows);
            median([(); 3].map(|()| run())) - timed_over(keys, threads, |_| true)()
        })
    });
    for (algorithm, cells) in Algorithm::ALL.iter().zip(&rows) {
        print_row(algorithm.name(), cells, rows.iter().map(|row| &row[..]));
    }
}
