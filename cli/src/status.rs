//! The program's exit statuses.

pub const SUCCESS: u8 = 0;
pub const FAILURE: u8 = 1;
pub const USAGE: u8 = 2;
/// What a shell reports for a program that was ended by writing to a closed pipe.
pub const BROKEN_PIPE: u8 = 128 + libc::SIGPIPE as u8;
