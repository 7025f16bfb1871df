//! `AutoLimit` in front of simulated backends, on virtual time.

mod overload;
mod random;
mod unlimited;
mod world;

use tidegate_core::Micros;

const MS: Micros = 1_000;
const SEEDS: std::ops::Range<u64> = 1..21;
