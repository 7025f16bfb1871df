//! What an operator has: metrics, the dashboard, the admin API, the refusal log and the state file.

mod admin;
mod dashboard;
mod deploys;
mod edits;
mod metrics;
mod refusal_log;
mod state;

use serde_json::json;

use crate::support::Server;

/// How many of `times` requests with that one attribute are allowed.
async fn admitted(server: &Server, name: &str, value: &str, times: usize) -> usize {
    let (_, answers) = server.check(json!(vec![json!({"attributes": {name: value}}); times])).await;
    answers.as_array().unwrap().iter().filter(|answer| answer["allowed"] == true).count()
}
