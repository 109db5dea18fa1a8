//! Finds out who is gone and why a call is stuck, and tells everyone the first cause.
//!
//! Each rank keeps links to ranks r ± 2^k, and to any other that it has had to wait for. [`Watch`] is the protocol
//! alone: events and the time come in as arguments, and [`Action`]s go out. The endpoint has the sockets.
//!
//! - TCP keep-alive and a user timeout find a silent host, while a busy or stopped process stays alive. Links never
//!   write more than the peer's kernel will take, because that timeout also ends a connection whose live peer is not
//!   reading. A link that has failed is reset rather than closed, so a live rank never looks like one that ended.
//! - The list of departed ranks only grows, and ranks that talk merge their lists. Two rules keep a healed split from
//!   merging those of its sides: a side that is not the larger lists all other ranks at once, and a rank that finds
//!   itself listed gives up on all that are not.
//!
//! `state` holds its data, `times` its timetable, and `dispatch` its entry points. Each of the other files has one
//! subject:
//!
//! | file | subject |
//! |---|---|
//! | `links` | this rank's links, and whom it dials |
//! | `outages` | the peers whose links it has lost, from the first redial to the silence limit |
//! | `suspicions` | the outages of all ranks, as a table that they share |
//! | `departures` | the ranks that are gone for good, and how ranks come to agree on them |
//! | `broken_links` | links that broke or cannot be made, with no other cause in sight |
//! | `black_holes` | data links that carry nothing while the watch's links work |
//! | `warnings` | what the user is told meanwhile |
//! | `groups`, `inquiries` | groups, and their calls |
//! | `leaving` | this rank's goodbye |

mod black_holes;
mod broken_links;
mod departures;
mod dispatch;
mod events;
mod groups;
mod inquiries;
mod leaving;
mod links;
mod message;
mod origins;
mod outages;
mod state;
mod suspicions;
#[cfg(test)]
mod tests;
mod times;
mod warnings;

pub use self::events::{Action, Loss, Report, StuckLink, Warning};
pub use self::message::{Answer, Departure, MAX_MESSAGE_BYTES, Malformed, Message, Suspicion};
pub use self::origins::Origin;
pub use self::state::Watch;
pub use self::times::DIAL_TIMEOUT;
