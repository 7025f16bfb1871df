//! The `tidegate` binary, as its users run it: real processes, real sockets, real files.

#![allow(clippy::unwrap_used)]

mod api;
mod commands;
mod docs;
mod fleet;
mod jwks;
mod lifecycle;
mod proxy;
mod support;
mod tls;
mod work;
