//! The client and the server together, on loopback.

use std::io::Write;
use std::net::TcpStream;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use super::*;
use crate::rendezvous::tests::ReservedPort;
use crate::store::{MAX_VALUE_BYTES, conformance};
use crate::testing::alone;

fn credentials() -> Credentials {
    Credentials::new(b"sesame", None).unwrap()
}

fn serve() -> TcpStoreServer {
    TcpStoreServer::bind("localhost", 0, &credentials()).unwrap()
}

fn connect(server: &TcpStoreServer) -> TcpStore {
    TcpStore::connect("localhost", server.local_address().port(), &credentials(), REPLY_TIME).unwrap()
}

#[test]
fn conforms() {
    let server = serve();
    conformance::check(|| Arc::new(connect(&server)));
}

#[test]
#[cfg(feature = "tls")]
fn conforms_over_tls() {
    let (directory, own) = (tempfile::tempdir().unwrap(), rcgen::generate_simple_self_signed([]).unwrap());
    let [certificate, key] = ["certificate", "key"].map(|name| directory.path().join(name));
    std::fs::write(&certificate, own.cert.pem()).unwrap();
    std::fs::write(&key, own.signing_key.serialize_pem()).unwrap();
    let files = crate::net::TlsFiles { authority: certificate.clone(), certificate, key };
    let credentials = Credentials::new(b"", Some(&files)).unwrap();
    let server = TcpStoreServer::bind("localhost", 0, &credentials).unwrap();
    let port = server.local_address().port();
    conformance::check(|| Arc::new(TcpStore::connect("localhost", port, &credentials, REPLY_TIME).unwrap()));
}

#[test]
fn only_a_loopback_address_confines_the_server() {
    assert!(serve().local_address().ip().is_loopback());
    let server = TcpStoreServer::bind("a-name-that-is-never-looked-up", 0, &credentials()).unwrap();
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    assert!(server.local_address().ip().is_unspecified());
    for host in ["127.0.0.1"].into_iter().chain(has_ipv6.then_some("[::1]")) {
        TcpStore::connect(host, server.local_address().port(), &credentials(), REPLY_TIME).unwrap();
    }
}

#[test]
fn a_wrong_token_is_refused() {
    let (server, wrong) = (serve(), Credentials::new(b"barley", None).unwrap());
    let error = TcpStore::connect("localhost", server.local_address().port(), &wrong, REPLY_TIME).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PermissionDenied);
}

#[test]
fn clients_that_break_the_protocol_are_dropped_and_the_rest_are_served() {
    let server = serve();
    let (store, deadline) = (connect(&server), deadline_after(REPLY_TIME));
    let mut unproven = TcpStream::connect(server.local_address()).unwrap();
    unproven.write_all(&Request { operation: Operation::Set(&[0; 200]), key: "planted" }.encode()).unwrap();

    let wait = Request { operation: Operation::Get { patience_ms: u32::MAX }, key: "key" }.encode();
    for bytes in [vec![0xff; 13], wait.repeat(2)] {
        let mut connection = dial_store(server.local_address(), &credentials(), deadline).unwrap();
        let mut exchange = Exchange { connection: &mut connection, deadline };
        exchange.send(&bytes).unwrap();
        assert_ne!(exchange.receive::<1>().unwrap_err().kind(), ErrorKind::TimedOut);
    }
    assert_eq!(store.get("planted", Duration::from_millis(50)).unwrap(), None);
}

#[test]
fn a_client_that_does_not_read_holds_up_nobody() {
    let server = serve();
    let (store, deadline) = (connect(&server), deadline_after(REPLY_TIME));
    store.set("large", &vec![1; MAX_VALUE_BYTES]).unwrap();
    let mut connection = dial_store(server.local_address(), &credentials(), deadline).unwrap();
    let mut slow_reader = Exchange { connection: &mut connection, deadline };
    slow_reader.send(&Request { operation: Operation::Get { patience_ms: 0 }, key: "large" }.encode()).unwrap();
    slow_reader.receive::<1>().unwrap();
    assert_eq!(store.set_if_absent("small", b"value").unwrap(), b"value");
}

#[test]
fn dropping_the_server_ends_waits_and_frees_the_port() {
    alone(|| {
        let reserved = ReservedPort::new();
        for _ in 0..2 {
            let server = TcpStoreServer::bind("127.0.0.1", reserved.port(), &credentials()).unwrap();
            let store = connect(&server);
            let waiter = thread::spawn(move || store.get("never", Duration::MAX));
            thread::sleep(Duration::from_millis(20));
            drop(server);
            assert!(waiter.join().unwrap().is_err());
        }
    });
}

#[test]
fn a_lingering_server_serves_until_its_last_client_leaves() {
    let server = serve();
    let (store, start) = (connect(&server), Instant::now());
    let lingering = thread::spawn(|| server.linger(REPLY_TIME));
    assert_eq!(store.get("key", Duration::from_millis(100)).unwrap(), None);
    drop(store);
    lingering.join().unwrap();
    assert!(start.elapsed() < REPLY_TIME);
}
