//! Keeps an engine's policy in step with its file.

use std::{io, path, sync::Arc, thread};

use super::stores::Stores;
use crate::{Policy, document::Watch};

pub(super) fn start(stores: &Arc<Stores>) -> io::Result<()> {
    let first = stores.loaded.load().policy.clone();
    // The program may change its working directory.
    let file = path::absolute(&first.files()[0])?;
    file.metadata()?;
    let (stores, mut watch) = (Arc::downgrade(stores), Watch::new(std::slice::from_ref(&file)));
    let follow = move || {
        loop {
            thread::sleep(Watch::EVERY);
            let Some(stores) = stores.upgrade() else { return };
            if watch.poll().is_none() {
                continue;
            }
            let loaded = Policy::load(&file);
            watch.follow(loaded.as_ref().map_or_else(|error| error.files(), Policy::files));
            match loaded.map_err(Into::into).and_then(|policy| {
                let is_news = policy.version() != stores.loaded.load().policy.version();
                is_news.then(|| stores.reload(policy)).transpose()
            }) {
                Ok(Some(())) => tracing::info!("rate limit policy reloaded"),
                Ok(None) => {}
                Err(error) => {
                    watch.retry();
                    tracing::error!("reload failed, and the old policy stays in force: {error}")
                }
            }
        }
    };
    thread::Builder::new().name("tidegate-reload".into()).spawn(follow).map(drop)
}
