//! What every store must do.

use std::io::ErrorKind;
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use super::interface::{MAX_KEY_BYTES, MAX_VALUE_BYTES, Store};

const NOW: Duration = Duration::ZERO;

/// Checks an empty store. Each call of `open` gives another client of it.
pub(super) fn check(open: impl Fn() -> Arc<dyn Store>) {
    check_with_value_limit(open, MAX_VALUE_BYTES);
}

pub(super) fn check_with_value_limit(open: impl Fn() -> Arc<dyn Store>, limit_bytes: usize) {
    let (one, other) = (open(), open());
    values_are_shared_and_replaced(&*one, &*other);
    keys_are_opaque(&*one, &*other);
    limits_hold(&*one, &*other, limit_bytes);
    a_wait_runs_out(&*one, &*other);
    a_wait_ends_when_the_key_is_set(&*one, &*other);
    a_wait_does_not_hold_up_other_threads(&*one);
    one_of_many_contenders_wins(&[open(), open(), open(), one, other]);
}

fn values_are_shared_and_replaced(one: &dyn Store, other: &dyn Store) {
    assert_eq!(other.get("plain", NOW).unwrap(), None);
    for value in [&b"first"[..], b"", b"\0\xff\r\n"] {
        one.set("plain", value).unwrap();
        assert_eq!(other.get("plain", NOW).unwrap().unwrap(), value);
        assert_eq!(other.set_if_absent("plain", b"late").unwrap(), value);
    }
    assert_eq!(one.set_if_absent("empty", b"").unwrap(), b"");
    assert_eq!(other.set_if_absent("empty", b"late").unwrap(), b"");
}

fn keys_are_opaque(one: &dyn Store, other: &dyn Store) {
    let keys = ["", ".", "..", "../out", "/a", "a", "A", "a/", "a/b", "a b\r\n", "a\0b", "*", "ключ"];
    for key in keys {
        one.set(key, key.as_bytes()).unwrap();
    }
    for key in keys {
        assert_eq!(other.get(key, NOW).unwrap().unwrap(), key.as_bytes());
    }
}

fn limits_hold(one: &dyn Store, other: &dyn Store, limit_bytes: usize) {
    let room_for_a_prefix = 16;
    let key = "k".repeat(MAX_KEY_BYTES - room_for_a_prefix);
    let mut value = b"0123456789abcdef".repeat(limit_bytes / 16);
    one.set(&key, &value).unwrap();
    assert!(other.get(&key, NOW).unwrap().unwrap() == value);

    value.push(0);
    let long_key = "k".repeat(MAX_KEY_BYTES + 1);
    let refusals = [
        one.set("over", &value).unwrap_err(),
        one.set_if_absent("over", &value).unwrap_err(),
        one.set(&long_key, b"").unwrap_err(),
        one.get(&long_key, NOW).unwrap_err(),
    ];
    assert!(refusals.iter().all(|error| error.kind() == ErrorKind::InvalidInput), "{refusals:?}");
    assert_eq!(one.get("over", NOW).unwrap(), None);
}

fn a_wait_runs_out(one: &dyn Store, other: &dyn Store) {
    let (start, patience) = (Instant::now(), Duration::from_millis(30));
    assert_eq!(one.get("tardy", patience).unwrap(), None);
    assert!(start.elapsed() >= patience);

    other.set("tardy", b"too late").unwrap();
    assert_eq!(one.get("never", NOW).unwrap(), None, "the old wait must not answer a new request");
}

fn a_wait_ends_when_the_key_is_set(one: &dyn Store, other: &dyn Store) {
    thread::scope(|scope| {
        let waiter = scope.spawn(|| one.get("awaited", Duration::MAX).unwrap());
        thread::sleep(Duration::from_millis(20));
        other.set_if_absent("awaited", b"here").unwrap();
        assert_eq!(waiter.join().unwrap().unwrap(), b"here");
    });
}

fn a_wait_does_not_hold_up_other_threads(store: &dyn Store) {
    thread::scope(|scope| {
        let waiters = [(); 2].map(|()| scope.spawn(|| store.get("shared", Duration::from_secs(30)).unwrap()));
        thread::sleep(Duration::from_millis(20));
        store.set("shared", b"here").unwrap();
        for waiter in waiters {
            assert_eq!(waiter.join().unwrap().unwrap(), b"here");
        }
    });
}

fn one_of_many_contenders_wins(stores: &[Arc<dyn Store>]) {
    let start = Barrier::new(stores.len());
    let contend = |index: usize| -> Vec<Vec<u8>> {
        start.wait();
        (0..20).map(|race| stores[index].set_if_absent(&format!("race {race}"), &[index as u8; 999]).unwrap()).collect()
    };
    let winners: Vec<_> = thread::scope(|scope| {
        let contenders: Vec<_> = (0..stores.len()).map(|index| scope.spawn(move || contend(index))).collect();
        contenders.into_iter().map(|contender| contender.join().unwrap()).collect()
    });
    assert!(winners.iter().all(|seen| *seen == winners[0]));
    assert!(winners[0].iter().all(|value| value.len() == 999));
}
