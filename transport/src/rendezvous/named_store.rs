//! Opens the store that `ALLHANDS_STORE` names.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::error::JoinError;
use crate::store::{FileStore, Store};

/// Opens a directory, with or without `file://`, or a Redis URL. A Redis server that is not up yet is waited for, for up
/// to `patience` or until `cancelled` says to stop. No error repeats `name`, since a URL may hold a password.
#[cfg_attr(not(feature = "redis"), allow(unused_variables))]
pub fn open_store(name: &str, patience: Duration, cancelled: &dyn Fn() -> bool) -> Result<Arc<dyn Store>, JoinError> {
    let directory = match name.split_once("://").map(|(scheme, rest)| (scheme.to_ascii_lowercase(), rest)) {
        None if looks_like_an_address(name) => {
            return Err(JoinError::Setting(
                "ALLHANDS_STORE looks like a host and a port. For ranks to meet at rank 0, give those in ALLHANDS_ADDR \
                 instead; for a Redis server, put redis:// in front; for a directory of that name, put ./ in front"
                    .into(),
            ));
        }
        None => name,
        Some((scheme, directory)) if scheme == "file" => directory,
        #[cfg(feature = "redis")]
        Some((scheme, rest)) if scheme == "redis" => {
            return await_redis(&format!("redis://{rest}"), patience, cancelled);
        }
        Some((scheme, _)) => {
            return Err(JoinError::Setting(format!(
                "ALLHANDS_STORE cannot be a {scheme:?} URL; give a directory or, with the redis feature, redis://"
            )));
        }
    };
    Ok(Arc::new(FileStore::open(directory).map_err(|error| cannot_open("", &error))?))
}

fn looks_like_an_address(name: &str) -> bool {
    !name.contains('/') && name.trim().rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok())
}

#[cfg(feature = "redis")]
fn await_redis(url: &str, patience: Duration, cancelled: &dyn Fn() -> bool) -> Result<Arc<dyn Store>, JoinError> {
    use std::io::ErrorKind::{ConnectionRefused, NotConnected, ResourceBusy, TimedOut};

    let start = std::time::Instant::now();
    loop {
        // A try cannot be cancelled, so it is short at first, and longer for a server that turns out to be slow.
        let this_try = (Duration::from_secs(1) + start.elapsed() / 4).min(patience);
        // A server that is still loading its data accepts connections, and refuses commands.
        let store = crate::store::RedisStore::connect(url, this_try)
            .and_then(|store| store.get("allhands/ready", Duration::ZERO).map(|_| store));
        match store {
            Ok(store) => return Ok(Arc::new(store)),
            Err(error) if !matches!(error.kind(), ConnectionRefused | NotConnected | ResourceBusy | TimedOut) => {
                return Err(cannot_open("", &error));
            }
            Err(error) if start.elapsed() >= patience => {
                return Err(cannot_open(&format!(" after {patience:.1?}"), &error));
            }
            Err(_) if cancelled() => return Err(JoinError::Cancelled),
            Err(_) => {
                std::thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(100)))
            }
        }
    }
}

fn cannot_open(when: &str, error: &io::Error) -> JoinError {
    JoinError::io(format_args!("open the store in ALLHANDS_STORE{when}"), error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_and_port_look_like_an_address() {
        for name in ["node0:29500", "10.0.0.1:6379 ", "[::1]:80", ":secret@cache:6379"] {
            assert!(looks_like_an_address(name), "{name}");
        }
        for name in ["./node0:29500", "/shared/run-12:30", "store", "run:a", "job:1234567"] {
            assert!(!looks_like_an_address(name), "{name}");
        }
    }

    #[test]
    #[cfg(feature = "redis")]
    fn waiting_for_redis_can_be_cancelled() {
        let reserved = crate::rendezvous::tests::ReservedPort::new();
        let outcome = open_store(&format!("redis://127.0.0.1:{}", reserved.port()), Duration::MAX, &|| true);
        assert_eq!(outcome.err(), Some(JoinError::Cancelled));
    }
}
