//! The `tidegate` binary, as its users run it: real processes, real sockets, real files.

#![allow(clippy::unwrap_used)]

mod api;
mod commands;
mod docs;
mod envoy;
mod fleet;
mod gateways;
mod jwks;
mod lifecycle;
mod nginx;
mod proxy;
mod support;
mod tls;
mod work;
