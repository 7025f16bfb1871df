//! Seats with queues before them, as Kubernetes's API Priority and Fairness describes them. A tenant hashes to a hand of
//! queues and joins the shortest, and the queues take turns. With one queue it is first come first served.

use std::{collections::VecDeque, sync::Mutex};

use tokio::sync::oneshot;

pub(super) struct Queues {
    hand: usize,
    /// Of each queue.
    length: usize,
    state: Mutex<State>,
}

struct State {
    free_seats: usize,
    queues: Vec<VecDeque<oneshot::Sender<()>>>,
    /// The queue that was served last. All requests cost the same here, so taking turns is fair queueing.
    last: usize,
}

pub(super) struct Seat<'a>(&'a Queues);

impl Queues {
    pub(super) fn new(seats: usize, queues: usize, hand: usize, length: usize) -> Self {
        let queues = (0..queues).map(|_| VecDeque::new()).collect();
        Self { hand, length, state: Mutex::new(State { free_seats: seats, queues, last: 0 }) }
    }

    /// `None` if the tenant's queues are full.
    pub(super) async fn wait(&self, tenant: usize) -> Option<Seat<'_>> {
        let (sender, turn) = oneshot::channel();
        {
            let mut state = self.state.lock().expect("no panic");
            if state.free_seats > 0 {
                state.free_seats -= 1;
                return Some(Seat(self));
            }
            let hand = fastrand::Rng::with_seed(tenant as u64)
                .choose_multiple(0..state.queues.len(), self.hand);
            let shortest = hand.into_iter().min_by_key(|&at| state.queues[at].len())?;
            if state.queues[shortest].len() >= self.length {
                return None;
            }
            state.queues[shortest].push_back(sender);
        }
        turn.await.ok().map(|()| Seat(self))
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        let state = &mut *self.0.state.lock().expect("no panic");
        for _ in 0..state.queues.len() {
            state.last = (state.last + 1) % state.queues.len();
            if state.queues[state.last].pop_front().is_some_and(|next| next.send(()).is_ok()) {
                return;
            }
        }
        state.free_seats += 1;
    }
}
