//! Runs behaviour tests, which use memory by themselves, on Redis and on a Cluster too.

use std::{cell::RefCell, time::Duration};

use tidegate::{EngineBuilder, RedisSettings};

thread_local! {
    /// The Redis that this thread's tests use, and how many engines have been given it.
    static REDIS: RefCell<Option<(String, u32)>> = const { RefCell::new(None) };
}

pub(crate) fn run_on(url: String, tests: &[(&str, fn())]) {
    REDIS.set(Some((url, 0)));
    for (name, test) in tests {
        println!("running {name}");
        test();
    }
    REDIS.set(None);
}

/// Gives an engine the store that is being tested, under a prefix of its own.
pub(crate) fn on_this_store(builder: EngineBuilder) -> EngineBuilder {
    REDIS.with_borrow_mut(|redis| {
        let Some((url, engines)) = redis else { return builder };
        *engines += 1;
        let settings = url.parse::<RedisSettings>().unwrap().timeout(Duration::from_secs(30));
        builder.redis(settings.prefix(format!("engine-{engines}")))
    })
}

macro_rules! on_every_store {
    ($($test:ident),+ $(,)?) => {
        #[test]
        fn the_same_on_redis() {
            let redis = tidegate_testkit::Redis::start();
            crate::stores::run_on(redis.url(), &[$((stringify!($test), $test)),+]);
        }

        #[test]
        fn the_same_on_redis_cluster() {
            let cluster = tidegate_testkit::Cluster::start(tidegate_testkit::Flavour::Redis7);
            crate::stores::run_on(cluster.url(), &[$((stringify!($test), $test)),+]);
        }
    };
}
pub(crate) use on_every_store;
