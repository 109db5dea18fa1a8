//! The `allhands` program.

fn main() {}
