//! One single-threaded runtime for each core. A connection stays on one worker, so a request never
//! wakes another thread.

use std::{io, num::NonZeroUsize, thread};

use tokio::runtime::{Builder, Handle, Runtime};

pub(crate) fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

pub(super) fn start_thread(name: String) -> io::Result<Handle> {
    let runtime = runtime()?;
    let handle = runtime.handle().clone();
    thread::Builder::new()
        .name(name)
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}

pub(super) struct Workers(pub(super) Vec<Handle>);

impl Workers {
    pub(super) fn start(threads: NonZeroUsize) -> io::Result<Self> {
        let start = |number| start_thread(format!("worker-{number}"));
        (0..threads.get()).map(start).collect::<io::Result<_>>().map(Self)
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }
}
