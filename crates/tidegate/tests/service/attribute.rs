//! `#[rate_limit]` on each kind of function.

use std::{error::Error, rc::Rc};

use tidegate::{Engine, ManualClock, Refused, rate_limit};

use crate::{ready, seconds};

struct Shop {
    sold: Vec<u32>,
}

impl Shop {
    #[rate_limit("2/h", key = (customer, item), cost = count)]
    fn sell(
        &mut self,
        customer: &str,
        item: u32,
        count: usize,
    ) -> Result<&mut Vec<u32>, Box<dyn Error>> {
        self.sold.push(item);
        Ok(&mut self.sold)
    }

    #[rate_limit("1/h", key = name, fallback = Self::cached)]
    async fn describe(&self, name: String, mut times: usize) -> String {
        times += 1;
        name.repeat(times)
    }

    async fn cached(&self, name: String, times: usize) -> String {
        format!("cached {name} {times}")
    }

    #[rate_limit(limit = "stock", key = *item)]
    fn restock<T: Into<u32>>(
        &mut self,
        item: &u32,
        count: T,
    ) -> Result<impl Iterator<Item = &u32>, Box<dyn Error>> {
        self.sold.push(count.into().checked_sub(1).ok_or("none")? + item);
        Ok(self.sold.iter())
    }
}

#[test]
fn a_method_is_refused_by_its_key_and_cost() {
    let mut shop = Shop { sold: Vec::new() };
    shop.sell("ann", 1, 2).unwrap().push(0);
    let refused = shop.sell("ann", 1, 1).unwrap_err().downcast::<Refused>().unwrap();
    assert!(refused.retry_after().unwrap() > seconds(1_700));
    assert!(shop.sell("ann", 2, 1).is_ok() && shop.sell("bob", 1, 1).is_ok());
    assert_eq!(
        shop.sell("eve", 1, 3).unwrap_err().to_string(),
        "refused by a rate limit; waiting will not help"
    );
    assert_eq!(shop.sold, [1, 0, 2, 1]);
}

#[tokio::test]
async fn a_fallback_gets_the_same_arguments() {
    let both = tokio::spawn(async {
        let shop = Shop { sold: Vec::new() };
        [shop.describe("a".into(), 1).await, shop.describe("a".into(), 1).await]
    });
    assert_eq!(both.await.unwrap(), ["aa", "cached a 1"]);
}

#[tonic::async_trait]
trait Orders {
    async fn own(&self, id: u32) -> Result<usize, tonic::Status>;
    async fn named(&self, id: u32) -> Result<usize, tonic::Status>;
}

#[tonic::async_trait]
impl Orders for Shop {
    #[rate_limit("1/h", key = id as u64)]
    async fn own(&self, id: u32) -> Result<usize, tonic::Status> {
        Ok(self.sold.len() + id as usize)
    }

    #[rate_limit("1/h", limit = "orders", key = id % 2)]
    async fn named(&self, id: u32) -> Result<usize, tonic::Status> {
        Ok(self.sold.len() + id as usize)
    }
}

#[tokio::test]
async fn a_tonic_handler_refuses_in_grpcs_terms() {
    let shop = Shop { sold: Vec::new() };
    assert_eq!((shop.own(1).await.unwrap(), shop.named(1).await.unwrap()), (1, 1));
    for refused in [shop.own(1).await.unwrap_err(), shop.named(3).await.unwrap_err()] {
        assert_eq!(refused.code(), tonic::Code::ResourceExhausted);
        assert!(refused.metadata().contains_key("grpc-retry-pushback-ms"));
    }
}

#[test]
fn a_sync_function_blocks_for_its_turn() {
    #[rate_limit("100/s", burst = 1, wait, cost = 2)]
    fn send(_not_send: Rc<()>) {}

    #[rate_limit("1/h", wait = "1s")]
    fn hurry() -> Result<(), Refused> {
        Ok(())
    }

    let start = std::time::Instant::now();
    (0..3).for_each(|_| send(Rc::new(())));
    assert!(start.elapsed().as_millis() >= 49);
    assert!(hurry().is_ok() && hurry().is_err());
}

#[rate_limit(limit = "search", key = user)]
async fn search(user: &str, fails: bool) -> Result<usize, Box<dyn Error + Send + Sync>> {
    if fails {
        return Err("failed".into());
    }
    Ok("7".parse::<usize>()? + user.len())
}

#[rate_limit("1/h", limit = "absent", key = user)]
fn by_default(user: u8) -> Result<(), Refused> {
    Ok(())
}

#[rate_limit("1/h", limit = "paced", wait)]
async fn paced() {}

/// The engine belongs to the process, so all that uses it is in one test.
#[test]
fn a_named_limit_follows_the_policy() {
    let search = |user, fails| {
        ready(&mut Box::pin(search(user, fails))).unwrap().map_err(|error| error.to_string())
    };
    assert!(search("ann", false).unwrap_err().contains("call `tidegate::set_engine` first"));

    let clock = ManualClock::default();
    let policy = |limits: &str| format!("limits: [{limits}]").parse().unwrap();
    let engine = std::sync::Arc::new(Engine::builder(policy("")).clock(&clock).build().unwrap());
    tidegate::set_engine(engine.clone());
    assert!(search("ann", false).unwrap_err().contains("no limit named `search`"));
    assert!(by_default(1).is_ok() && by_default(1).is_err() && by_default(2).is_ok());

    let others =
        "{name: all, rate: 0/s}, {name: paced, rate: 1/min}, {name: stock, concurrency: 1}";
    let reload = |search: &str| {
        engine.reload(policy(&format!("{{name: search, {search}}}, {others}"))).unwrap()
    };
    reload(
        "key: user, match: {path: /never}, rate: 1/h, overrides: [{match: {user: vip}, unlimited: true}]",
    );
    assert_eq!(
        [search("ann", false), search("vip", false), search("vip", false)],
        [Ok(10), Ok(10), Ok(10)]
    );
    assert!(search("", false).is_ok() && search("", false).is_err());
    assert_eq!(
        search("ann", false),
        Err("refused by the limit `search`; retry after 3600s".into())
    );
    reload("key: user, rate: 2/h");
    assert!(search("ann", false).is_ok() && search("ann", false).is_err());
    reload("key: [user, team], rate: 2/h");
    assert!(search("ann", false).unwrap_err().contains("has 2 parts, and the function gives 1"));

    reload("breaker: {min_calls: 2, errors: 50%}");
    assert_eq!([search("ann", false), search("ann", true)], [Ok(10), Err("failed".into())]);
    assert!(search("ann", false).unwrap_err().starts_with("refused by"));

    let mut shop = Shop { sold: Vec::new() };
    assert!(shop.restock(&1, 0u8).is_err());
    assert_eq!(shop.restock(&1, 2u8).unwrap().count(), 1, "the permit came back");

    let (mut first, mut second) = (Box::pin(paced()), Box::pin(paced()));
    assert_eq!((ready(&mut first), ready(&mut second)), (Some(()), None));
    clock.advance(seconds(60));
    assert_eq!(ready(&mut second), Some(()));
}

#[rate_limit("1/min", limit = "absent")]
async fn coerced(fails: bool) -> Result<Box<dyn std::fmt::Debug>, Box<dyn std::error::Error>> {
    if fails {
        return Err(Box::new(std::fmt::Error));
    }
    Ok(Box::new(1u8))
}

#[test]
fn a_named_limit_leaves_an_async_functions_coercions_alone() {
    assert_eq!(format!("{:?}", pollster::block_on(coerced(false)).unwrap()), "1");
}
