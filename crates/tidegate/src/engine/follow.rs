//! Keeps an engine's policy in step with its file.

use std::{io, path, sync::Arc, thread};

use crate::{Policy, document::Watch, node::Node};

pub(super) fn start(node: &Arc<Node>) -> io::Result<()> {
    let first = node.snapshot.load().policy.clone();
    // The program may change its working directory.
    let files = first.files().iter().map(path::absolute).collect::<io::Result<Vec<_>>>()?;
    let file = files[0].clone();
    file.metadata()?;
    let (node, mut watch) = (Arc::downgrade(node), Watch::new(&files));
    let follow = move || {
        loop {
            thread::sleep(Watch::EVERY);
            let Some(node) = node.upgrade() else { return };
            if watch.poll().is_none() {
                continue;
            }
            let loaded = Policy::load(&file);
            let read = loaded.as_ref().map_or_else(|error| error.files(), Policy::files);
            if !watch.confirm_read(read) {
                continue;
            }
            let reload = |policy: Policy| {
                let current = node.snapshot.load().policy.clone();
                let is_new = policy.version() != current.version();
                if is_new {
                    policy.check_tables_against(&current)?;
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
