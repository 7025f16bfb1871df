//! Fifty million keys that are each seen once or twice, against a server with room for a small part of them.

use super::{
    callers::{Frontend, Target},
    load::closed_loop,
    setup::{Server, policy},
};
use crate::{measure::Keys, process::peak_memory};

const KEYS: u64 = 50_000_000;
const CAP_MIB: u64 = 256;
const ARRAY: u64 = 100;

pub(super) fn run() {
    println!("A flood of {KEYS} keys through /v1/check, with --max-memory {CAP_MIB}MiB");
    let (backend, keys) = (Server::backend(), Keys::new(KEYS + 20_001, 0));
    for (algorithm, keys, hits) in
        [("token_bucket", keys.clone().in_turn(), 1), ("sliding_log", keys.each_twice(), 2)]
    {
        let policy = policy(&format!("rate: 5/365day, algorithm: {algorithm}"));
        let server = Server::tidegate(
            &[("policy.yaml", &policy)],
            &backend,
            &format!("--max-memory {CAP_MIB}MiB"),
        );
        let send = |frontend, keys: &Keys, calls, allows| {
            closed_loop(
                &server.program,
                &Target { allows: Some(allows), ..server.target(frontend) },
                keys.clone(),
                calls,
            )
        };
        let (abusers, newcomers) = (
            Keys::new(1_000, 0).padded_to(20).in_turn(),
            Keys::new(1_000, 0).padded_to(21).in_turn(),
        );
        send(Frontend::Check, &abusers, 5_000, true);
        let cost = send(Frontend::Array(ARRAY), &keys, hits * KEYS / ARRAY, true);
        send(Frontend::Check, &abusers, 1_000, false);
        send(Frontend::Check, &newcomers, 1_000, true);
        let memory = peak_memory(server.program.id()).expect("Linux's /proc") >> 20;
        println!(
            "{algorithm:<14} the process held at most {memory} MiB, at {:.2} µs a decision. 1,000 exhausted keys stayed so, and 1,000 new ones got in",
            cost.micros
        );
        assert!(memory <= CAP_MIB + CAP_MIB / 2, "over the bound in the manual");
    }
}
