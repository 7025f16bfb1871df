//! Interim responses, such as `103 Early Hints`, on their way to the client.

use std::{collections::VecDeque, sync::Arc, task::Waker};

use http::Response;
use parking_lot::Mutex;

/// A backend could send them without end to a client that reads none.
const MAX_WAITING: usize = 8;

/// Carries interim responses from any task to the one that answers the request.
#[derive(Clone, Default)]
pub(crate) struct Interim(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    responses: VecDeque<Response<()>>,
    /// It is set while a client that understands interim responses waits for its final one.
    is_open: bool,
    waker: Option<Waker>,
}

impl Interim {
    pub(crate) fn send(&self, response: Response<()>) {
        let mut queue = self.0.lock();
        if queue.is_open && queue.responses.len() < MAX_WAITING {
            queue.responses.push_back(response);
            if let Some(waker) = &queue.waker {
                waker.wake_by_ref();
            }
        }
    }

    /// Takes interim responses from now on, and wakes `waker` for each.
    pub(super) fn open(&self, waker: &Waker) {
        let mut queue = self.0.lock();
        queue.is_open = true;
        if !queue.waker.as_ref().is_some_and(|known| known.will_wake(waker)) {
            queue.waker = Some(waker.clone());
        }
    }

    /// Takes no more, and says whether all those before have been taken out.
    pub(super) fn close(&self) -> bool {
        let mut queue = self.0.lock();
        queue.is_open = false;
        queue.responses.is_empty()
    }

    pub(super) fn take(&self) -> Option<Response<()>> {
        self.0.lock().responses.pop_front()
    }
}
