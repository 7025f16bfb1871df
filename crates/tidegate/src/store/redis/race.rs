//! Tries several ways to reach Redis, so that a silent one does not hide the others.

use std::time::Duration;

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::sleep;

use super::dial::ConnectionError;

/// The head start that each attempt has on the next, as RFC 8305 recommends.
const STAGGER: Duration = Duration::from_millis(250);

/// Starts the attempts in order, each when one has failed or the last has had its head start. The
/// first to succeed ends the rest. If all fail, an error that someone can put right is preferred.
pub(super) async fn first_success<T>(
    attempts: Vec<impl Future<Output = Result<T, ConnectionError>>>,
) -> Result<T, ConnectionError> {
    let mut waiting = attempts.into_iter();
    let mut running = FuturesUnordered::new();
    let mut reported = ConnectionError::passing("it has no address");
    loop {
        running.extend(waiting.next());
        tokio::select! {
            biased;
            finished = running.next() => match finished {
                Some(Ok(success)) => return Ok(success),
                Some(Err(error)) => {
                    if error.is_misconfiguration || !reported.is_misconfiguration {
                        reported = error;
                    }
                }
                None => return Err(reported),
            },
            () = sleep(STAGGER), if waiting.len() > 0 => {}
        }
    }
}
