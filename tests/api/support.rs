//! What the tests share.

use std::fmt::Debug;
use std::time::{Duration, Instant};

use allhands::testing::Harness;
use allhands::{Error, ErrorKind, Group, Transport};

use crate::reference::{noise, tiled};

/// Long enough for anything that should happen at once, on a busy machine.
pub const GENEROUS: Duration = Duration::from_secs(60);
/// Long enough for spinning threads to fall asleep.
pub const PAUSE: Duration = Duration::from_millis(20);

/// Runs `body` on `ranks` ranks, over shared memory and then over TCP.
pub fn on_each_transport(ranks: usize, body: impl Fn(Group) + Copy + Send + Sync + 'static) {
    for transport in [Transport::Auto, Transport::Tcp] {
        Harness::new(ranks).configure(move |builder| builder.transport(transport)).run(body);
    }
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < GENEROUS, "the condition never came true");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Asserts that `result` is an error of this `kind` whose message has all of `parts`, and returns it.
#[track_caller]
pub fn assert_fails<T>(result: Result<T, impl Into<Error> + Debug>, kind: ErrorKind, parts: &[&str]) -> Error {
    let Err(error) = result.map_err(Into::into) else { panic!("the call succeeded, but should say {parts:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error:?} should say {parts:?}");
    error
}

/// Asserts that the group can still reduce.
#[track_caller]
pub fn assert_usable(group: &Group) {
    let mut value = [group.rank() as u64 + 1];
    group.all_reduce(&mut value, allhands::Op::Sum).unwrap();
    assert_eq!(value[0] as usize, group.size() * (group.size() + 1) / 2);
}

/// Bytes that differ by `seed` and position.
pub fn pattern(seed: usize, bytes: usize) -> Vec<u8> {
    tiled(0..bytes, |at| noise(seed, at) as u8)
}
