//! Sends each decision to the server that holds its counters, and follows redirections.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{task::AbortHandle, time::Instant};

use super::{
    Context,
    dial::ConnectionError,
    discover::Layout,
    link::Link,
    session::Session,
    settings::Address,
    waiting::{Redirect, Reply, Route},
};
use crate::store::fleet::{Fate, Operations, Readings, Tag, Unanswered, Undecided};

/// More than a migration and a lost script together need.
const MAX_ATTEMPTS: usize = 8;

const HAS_LEFT: &str = "this node has left the fleet";

#[derive(Clone, Default)]
struct Routes {
    /// By tag.
    owners: [Option<Arc<Link>>; Tag::COUNT],
    is_cluster: bool,
    /// Why the servers could not be found, the last time that was tried.
    lost: Option<ConnectionError>,
}

/// Each with the task that runs it.
type Links = HashMap<Address, (Arc<Link>, AbortHandle)>;

pub(super) struct Router {
    context: Arc<Context>,
    routes: ArcSwap<Routes>,
    /// One address stands for several shards, so a call's keys have to share a slot though it is no Cluster.
    has_hidden_shards: AtomicBool,
    /// `None` once the node has left the fleet.
    links: Mutex<Option<Links>>,
}

impl Router {
    pub(super) fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            routes: ArcSwap::default(),
            has_hidden_shards: false.into(),
            links: Some(HashMap::default()).into(),
        }
    }

    pub(super) fn is_sharded(&self) -> bool {
        self.routes.load().is_cluster || self.has_hidden_shards.load(Relaxed)
    }

    pub(super) fn owner(&self, tag: Tag) -> Option<Arc<Link>> {
        self.routes.load().owners[tag.index()].clone()
    }

    /// Each server that holds some of our keys, once.
    pub(super) fn owners(&self) -> Vec<Arc<Link>> {
        let mut owners: Vec<_> = Tag::all().filter_map(|tag| self.owner(tag)).collect();
        owners.sort_by_key(Arc::as_ptr);
        owners.dedup_by_key(|link| Arc::as_ptr(link));
        owners
    }

    /// `None` if the tag's server cannot be reached.
    pub(super) fn session(&self, tag: Tag) -> Option<Arc<Session>> {
        self.owner(tag)?.session()
    }

    /// Why some counters cannot be reached, if any cannot.
    pub(super) fn error(&self) -> Option<ConnectionError> {
        let routes = self.routes.load();
        routes.owners.iter().find_map(|owner| match owner {
            Some(link) => link.error(),
            None => routes
                .lost
                .clone()
                .or_else(|| Some(ConnectionError::passing("no server is known for some slots"))),
        })
    }

    fn link_to(&self, address: &Address) -> Arc<Link> {
        let mut links = self.links.lock();
        let Some(links) = links.as_mut() else {
            let link = Link::new(address.clone());
            link.trip(ConnectionError::passing(HAS_LEFT));
            return link;
        };
        let (link, _) = links.entry(address.clone()).or_insert_with(|| {
            let link = Link::new(address.clone());
            (
                link.clone(),
                self.context.runtime.spawn(link.run(self.context.clone())).abort_handle(),
            )
        });
        link.clone()
    }

    pub(super) fn install(&self, layout: Result<Layout, ConnectionError>) {
        let routes = match layout {
            // Redirections have taught us more than a server that would not show its slots.
            Ok(layout) if self.routes.load().is_cluster && !layout.is_cluster => return,
            Ok(Layout { owners, is_cluster }) => {
                let owners: [Option<_>; Tag::COUNT] = std::array::from_fn(|tag| {
                    owners[tag].as_ref().map(|address| self.link_to(address))
                });
                for (tag, link) in Tag::all().zip(&owners) {
                    link.iter().for_each(|link: &Arc<Link>| *link.tag.lock() = tag);
                }
                Routes { owners, is_cluster, lost: None }
            }
            Err(error) => Routes { lost: Some(error), ..Routes::clone(&self.routes.load()) },
        };
        self.routes.store(Arc::new(routes));
    }

    /// Closes the links that no route and no decision holds any more.
    pub(super) fn close_unused(&self) {
        let mut links = self.links.lock();
        let Some(links) = links.as_mut() else { return };
        links.retain(|_, (link, task)| {
            // One reference is this one, and one is its task's.
            let is_used = Arc::strong_count(link) > 2;
            if !is_used {
                task.abort();
            }
            is_used
        });
    }

    /// From here on every decision is a store error.
    pub(super) fn close_all(&self) {
        self.routes.store(Arc::default());
        self.links
            .lock()
            .take()
            .into_iter()
            .flatten()
            .for_each(|(_, (link, _))| link.trip(ConnectionError::passing(HAS_LEFT)));
    }

    fn reroute(&self, tag: Tag, link: &Arc<Link>) {
        *link.tag.lock() = tag;
        self.routes.rcu(|routes| {
            let mut routes = Routes { is_cluster: true, ..Routes::clone(routes) };
            routes.owners[tag.index()] = Some(link.clone());
            routes
        });
    }

    /// Runs a command on one key of this tag.
    pub(super) async fn run_command(
        &self,
        tag: Tag,
        command: redis::Cmd,
    ) -> Result<redis::Value, ConnectionError> {
        let mut link = self.owner(tag).ok_or_else(|| {
            self.error().unwrap_or(ConnectionError::passing("no server is known"))
        })?;
        let mut is_asking = false;
        for _ in 1..MAX_ATTEMPTS {
            let error = match link.send_command(command.clone(), is_asking).await? {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            let Some(target) = link.redirection(&error) else {
                return Err(ConnectionError::from(error).at(&link.address));
            };
            (link, is_asking) = (self.link_to(&target), error.code() == Some("ASK"));
            if !is_asking {
                self.reroute(tag, &link);
            }
        }
        Err(ConnectionError::passing("it redirects without end").at(&link.address))
    }

    /// Decides operations that are all in one slot. A debit is sent again only when Redis has said
    /// that it did not run.
    pub(super) async fn decide(
        &self,
        mut operations: Operations,
        waited: Option<Duration>,
    ) -> Result<(Operations, Readings), Undecided> {
        let tag = operations.first().map(|first| first.counter.id.tag).unwrap_or_default();
        let mut link = self.owner(tag).ok_or(Undecided::NotRun)?;
        let mut route = Route::Shared(self.is_sharded().then_some(tag));
        let deadline = waited
            .map(|waited| Instant::now() + self.context.settings.timeout.saturating_sub(waited));
        for _ in 0..MAX_ATTEMPTS {
            if route == Route::Shared(Some(tag))
                && operations.iter().any(|one| one.counter.id.tag != tag)
            {
                return Err(Undecided::Split);
            }
            let reply;
            (operations, reply) =
                link.decide(operations, route, deadline).await.map_err(|_| Undecided::NotRun)?;
            let answer = match reply {
                Reply::InTime(answer) => answer,
                Reply::Overdue(server, late) => {
                    let fate = async move {
                        late.await
                            .map_or(Fate::Unknown, |answer| answer.map_or(Fate::NotRun, Fate::Ran))
                    };
                    return Err(Undecided::Unanswered(Box::new(Unanswered {
                        operations,
                        server,
                        fate: Box::pin(fate),
                    })));
                }
            };
            match answer {
                Ok(readings) => return Ok((operations, readings)),
                Err(Redirect::Unreadable) if operations.len() > 1 => return Err(Undecided::Split),
                Err(Redirect::Unreadable) => return Err(Undecided::Unreadable),
                Err(Redirect::Failed) => break,
                Err(Redirect::CrossSlot) => {
                    self.has_hidden_shards.store(true, Relaxed);
                    route = Route::Shared(Some(tag));
                }
                Err(Redirect::Again) => {}
                Err(Redirect::Moved(address)) => {
                    (link, route) = (self.link_to(&address), Route::Shared(Some(tag)));
                    self.reroute(tag, &link);
                }
                // Mid-migration, only a call with a single key is sure to find it on one node.
                Err(Redirect::Ask(_) | Redirect::Migrating) if operations.len() > 1 => {
                    return Err(Undecided::Split);
                }
                Err(Redirect::Ask(address)) => {
                    (link, route) = (self.link_to(&address), Route::Asking)
                }
                Err(Redirect::Migrating) => route = Route::Alone,
            }
        }
        Err(Undecided::NotRun)
    }
}
