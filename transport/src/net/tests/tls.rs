//! Mutual TLS, with certificates made on the spot.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tempfile::TempDir;

use super::store_connections::visit;
use super::*;

struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        Self { issuer, folder: TempDir::new().unwrap() }
    }

    /// Files for a rank that this authority vouches for, and that trusts `trusted`.
    fn files(&self, trusted: &Self, edit: impl FnOnce(&mut CertificateParams)) -> TlsFiles {
        let key = KeyPair::generate().unwrap();
        let mut params = CertificateParams::new(["any.name.invalid".to_owned()]).unwrap();
        edit(&mut params);
        let write = |name: &str, text: String| {
            let path = self.folder.path().join(name);
            fs::write(&path, text).unwrap();
            path
        };
        TlsFiles {
            certificate: write("rank.pem", params.signed_by(&key, &self.issuer).unwrap().pem()),
            key: write("rank.key", key.serialize_pem()),
            authority: write("authority.pem", trusted.issuer.pem()),
        }
    }

    fn member(&self) -> Credentials {
        load(&self.files(self, |_| {}))
    }

    fn job(&self) -> Job {
        Job::with(vec![self.member(), self.member()], |_| {})
    }
}

fn load(files: &TlsFiles) -> Credentials {
    Credentials::new(b"secret", Some(files)).unwrap()
}

#[test]
fn what_crosses_the_socket_is_not_the_plain_text() {
    let mut job = Authority::new().job();
    job.dial(0, 1);
    job.dial(1, 0);
    let [mut sender, receiver] = job.ends(0, 1);
    sender.write_all(b"gradients").unwrap();
    receiver.wait(Interest::READABLE, soon()).unwrap();
    let mut raw = [0; 100];
    let bytes = receiver.socket().read(&mut raw).unwrap();
    assert!(bytes > 9 && !raw.windows(9).any(|window| window == b"gradients"));
}

#[test]
fn a_flood_arrives_whole() {
    let mut job = Authority::new().job();
    job.dial(0, 1);
    connection::assert_carries_a_flood(job.ends(0, 1));
}

#[test]
fn bytes_sent_straight_after_the_handshake_reach_the_new_owner() {
    connector::assert_early_bytes_wake_the_owner(Authority::new().job());
}

#[test]
#[cfg_attr(allhands_portable, ignore = "needs abstract sockets")]
fn unix_sockets_stay_plain_and_carry_descriptors() {
    let mut job = Authority::new().job();
    job.ranks[0].connector.dial(to(1), true, GENEROUS);
    let [sender, receiver] = job.ends(0, 1);
    sender.send_byte_with_fd(9, Some(std::os::fd::AsFd::as_fd(&sender))).unwrap();
    assert!(matches!(receiver.receive_byte_with_fd(), Ok((9, Some(_)))));
}

#[test]
fn an_outsider_can_neither_dial_nor_be_dialled() {
    let (ours, theirs) = (Authority::new(), Authority::new());
    let outsiders = [
        (load(&theirs.files(&ours, |_| {})), "ALLHANDS_TLS_AUTHORITY"),
        (load(&ours.files(&ours, |params| params.not_after = rcgen::date_time_ymd(2001, 1, 1))), "xpired"),
        (credentials("secret"), "only one end uses TLS"),
        (ours.member().with_secret(b"other"), "ALLHANDS_TOKEN"),
    ];
    for (outsider, expected) in outsiders {
        for from in [0, 1] {
            let mut job = Job::with(vec![ours.member(), outsider.clone()], |_| {});
            job.dial(from, 1 - from);
            let error = job.failure(from);
            assert!(error.kind == DialFailure::Rejected && error.to_string().contains(expected), "{error}");
            job.run_until(Job::is_idle);
            assert!(job.has_no_outcome());
        }
    }
}

#[test]
fn the_store_is_covered_too() {
    let (ours, theirs) = (Authority::new(), Authority::new());
    let (client, mut admitted) = visit("127.0.0.1:0", "127.0.0.1", ours.member(), ours.member());
    assert_joined(&mut client.unwrap(), &mut admitted[0]);
    for outsider in [load(&theirs.files(&ours, |_| {})), credentials("secret")] {
        let (client, admitted) = visit("127.0.0.1:0", "127.0.0.1", ours.member(), outsider);
        assert_eq!((client.unwrap_err().kind(), admitted.len()), (ErrorKind::PermissionDenied, 0));
    }
}

#[test]
fn an_unusable_file_is_named() {
    let (ours, theirs) = (Authority::new(), Authority::new());
    let (good, other) = (ours.files(&ours, |_| {}), theirs.files(&theirs, |_| {}));
    let cases = [
        (
            TlsFiles { certificate: ours.folder.path().join("absent.pem"), ..good.clone() },
            "absent.pem as the TLS certificate",
        ),
        (TlsFiles { authority: good.key.clone(), ..good.clone() }, "rank.key as the TLS authority"),
        (TlsFiles { key: good.certificate.clone(), ..good.clone() }, "rank.pem as the TLS key"),
        (TlsFiles { key: other.key, ..good }, "rank.key as the TLS key"),
    ];
    for (files, expected) in cases {
        let message = Credentials::new(b"", Some(&files)).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_version_1_certificate_is_blamed_and_not_its_key() {
    let authority = Authority::new();
    let files = authority.files(&authority, |_| {});
    let mut encoded = pem::parse(fs::read(&files.certificate).unwrap()).unwrap().into_contents();
    // The version is the first field: a tag, a length, and an integer of one byte that counts from 0.
    let version = encoded.windows(5).position(|field| field == [0xa0, 3, 2, 1, 2]).unwrap() + 4;
    encoded[version] = 0;
    fs::write(&files.certificate, pem::encode(&pem::Pem::new("CERTIFICATE", encoded))).unwrap();
    let message = Credentials::new(b"", Some(&files)).unwrap_err().to_string();
    assert!(message.contains("rank.pem as the TLS certificate") && message.contains("version 1"), "{message}");
}

#[test]
fn an_authoritys_own_certificate_is_refused_with_the_remedy() {
    let authority = Authority::new();
    let files = authority.files(&authority, |_| {});
    fs::write(&files.key, authority.issuer.key().serialize_pem()).unwrap();
    let self_signed = TlsFiles { certificate: files.authority.clone(), ..files };
    let message = Credentials::new(b"", Some(&self_signed)).unwrap_err().to_string();
    assert!(message.contains("authority.pem as the TLS certificate") && message.contains("CA:FALSE"), "{message}");
}
