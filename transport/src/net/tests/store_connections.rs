//! The store's acceptor and its blocking client.

use std::{io, thread};

use super::*;

/// Dials an acceptor at `listen` by way of `host`, and gives the client's result and what the acceptor yielded.
pub fn visit(
    listen: &str,
    host: &str,
    server: Credentials,
    client: Credentials,
) -> (io::Result<Connection>, Vec<Connection>) {
    let mut acceptor = StoreListener::bind(listen.parse().unwrap(), server).unwrap();
    let address = SocketAddr::new(host.parse().unwrap(), acceptor.local_address().port());
    let client = thread::spawn(move || dial_store(address, &client, soon()));
    let mut admitted = Vec::new();
    while !client.is_finished() {
        acceptor.advance(Instant::now(), &mut admitted);
        thread::sleep(Duration::from_millis(1));
    }
    (client.join().unwrap(), admitted)
}

/// The error from dialling a server that reads the hello, gives `reply` and closes.
fn error_from_server_saying(reply: &'static [u8], connections: usize) -> io::Error {
    let (listener, address) = silent_listener();
    let server = thread::spawn(move || {
        for mut stream in listener.incoming().take(connections).map(Result::unwrap) {
            stream.read_exact(&mut [0; crate::net::handshake::MESSAGE_BYTES]).unwrap();
            stream.write_all(reply).unwrap();
        }
    });
    let error = dial_store(address, &credentials(""), soon()).unwrap_err();
    server.join().unwrap();
    error
}

#[test]
fn one_acceptor_serves_both_address_families() {
    for host in ["127.0.0.1", "::1"] {
        if TcpListener::bind((host, 0)).is_err() {
            crate::skip::because(&format!("this host has no {host}"));
            continue;
        }
        let (client, mut admitted) = visit("0.0.0.0:0", host, credentials("a"), credentials("a"));
        assert_eq!(admitted[0].local_address().unwrap().ip().to_string(), host);
        assert_joined(&mut client.unwrap(), &mut admitted[0]);
    }
}

#[test]
fn a_client_with_the_wrong_token_is_denied() {
    let (client, admitted) = visit("127.0.0.1:0", "127.0.0.1", credentials("a"), credentials(""));
    assert_eq!((client.unwrap_err().kind(), admitted.len()), (ErrorKind::PermissionDenied, 0));
}

#[test]
fn errors_tell_other_servers_apart() {
    assert_eq!(error_from_server_saying(b"HTTP/1.1 400\r\n", 1).kind(), ErrorKind::InvalidData);
    assert_eq!(error_from_server_saying(b"allhands\x01\x00", 1).kind(), ErrorKind::Unsupported);
    assert_eq!(error_from_server_saying(b"", 4).kind(), ErrorKind::ConnectionAborted);
    let ((_closed, closed), (_silent, silent)) = (closed_port(), silent_listener());
    assert_eq!(dial_store(closed, &credentials(""), soon()).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    let deadline = Instant::now() + Duration::from_millis(50);
    assert_eq!(dial_store(silent, &credentials(""), deadline).unwrap_err().kind(), ErrorKind::TimedOut);
}

#[cfg(not(feature = "tls"))]
#[test]
fn asking_for_tls_names_the_missing_feature() {
    let files = TlsFiles { certificate: "a".into(), key: "b".into(), authority: "c".into() };
    assert!(Credentials::new(b"", Some(&files)).unwrap_err().to_string().contains("`tls` feature"));
}
