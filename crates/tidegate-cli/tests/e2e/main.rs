//! The `tidegate` binary, as its users run it: real processes, real sockets, real files.

#![allow(clippy::unwrap_used)]

mod api;
mod api_client;
mod balancers;
mod bounds;
mod commands;
mod delivery;
mod docs;
mod envoy;
mod examples;
mod fleet;
mod gateways;
mod jwks;
mod kubernetes;
mod layers;
mod lifecycle;
mod load_scripts;
mod memory;
mod nginx;
mod operate;
mod proxy;
mod reloading;
mod replay;
mod same_decisions;
mod spelling;
mod support;
mod tls;
mod unix_sockets;
mod work;
