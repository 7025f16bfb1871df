//! Work in flight: requests that may queue for a permit, and whose ends the limits want to hear of.

mod admission;
mod ban;
mod desk;

mod live;
mod signals;
mod ticket;

pub(super) use admission::Admission;
pub(super) use desk::Desk;
pub use desk::TicketError;

pub(super) use live::Live;
pub(crate) use live::Moved;
pub(super) use signals::Reports;
pub use signals::Signals;
pub use ticket::{Ending, Ticket};
