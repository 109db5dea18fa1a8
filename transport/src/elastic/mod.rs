//! Lets a job's members change while it runs.
//!
//! A job is a series of **epochs**. To the rest of this crate each is a job of its own, with a new identity, roster and
//! listeners. So a process that is left out of an epoch has no link into it and cannot make one, and nothing piles up
//! from one to the next. What lasts is each process's **agent**: a thread and a port through which the members agree on
//! the next epoch, and at which newcomers wait.
//!
//! | file | subject |
//! |---|---|
//! | `incarnation` | one process's way from epoch to epoch, as blocking calls |
//! | `directory`, `publisher` | where newcomers find the members, and who writes there |
//! | `agent`, `links` | the thread and its sockets |
//! | `agreement`, `proposal` | the protocol, with no socket and no clock, and its leader's part |
//! | `epoch`, `message`, `error` | what is agreed on, what is sent, and what goes wrong |

mod agent;
mod agreement;
mod directory;
mod epoch;
mod error;
mod incarnation;
mod links;
mod message;
mod proposal;
mod publisher;
#[cfg(test)]
mod simulation;

pub use self::directory::{latecomer_key, listing_key};
pub use self::epoch::Stage;
pub use self::error::ChangeError;
pub use self::incarnation::{ElasticOptions, Incarnation, Next, Standing};
