//! Keeps an engine's policy in step with its file.

use std::{io, path, sync::Arc, thread};

use crate::{Policy, document::Watch, node::Node};

pub(super) fn start(node: &Arc<Node>) -> io::Result<()> {
    let first = node.snapshot.load().policy.clone();
    // The program may change its working directory.
    let file = path::absolute(&first.files()[0])?;
    file.metadata()?;
    let (node, mut watch) = (Arc::downgrade(node), Watch::new(std::slice::from_ref(&file)));
    let follow = move || {
        loop {
            thread::sleep(Watch::EVERY);
            let Some(node) = node.upgrade() else { return };
            if watch.poll().is_none() {
                continue;
            }
            let loaded = Policy::load(&file);
            watch.follow(loaded.as_ref().map_or_else(|error| error.files(), Policy::files));
            let reload = |policy: Policy| {
                let is_new = policy.version() != node.snapshot.load().policy.version();
                if is_new {
                    node.reload(policy)?;
                }
                Ok::<_, super::EngineError>(is_new)
            };
            match loaded.map_err(Into::into).and_then(reload) {
                Ok(true) => tracing::info!("rate limit policy reloaded"),
                Ok(false) => {}
                Err(error) => {
                    watch.retry();
                    tracing::error!("reload failed, and the old policy stays in force: {error}")
                }
            }
        }
    };
    thread::Builder::new().name("tidegate-reload".into()).spawn(follow).map(drop)
}
