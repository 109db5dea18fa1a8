//! Who may join, and what others can see.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixStream};
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use allhands::ErrorKind::Died;
use socket2::{Domain, Protocol, Socket, Type};

use crate::job::{GENEROUS, Job, TRANSPORTS, on_each_transport, side_by_side};
use crate::network::{Network, name_host};
use crate::rank::Rank;
use crate::resources::{change_limit, descriptors};
use crate::workload::every_call;

const TOKEN: &str = "correct-horse-battery-staple";
const PAYLOAD: &[u8; 24] = b"the weights of the model";
/// Silence, half a handshake, another protocol, and lengths that must not be believed.
const JUNK: [&[u8]; 4] = [b"", b"allhands\x02\x00\x01", b"GET / HTTP/1.1\r\n\r\n", &[0xff; 4096]];

/// The lines of `/proc/net/{table}` that are about sockets of `rank`, split into fields.
fn sockets(job: &Job, rank: usize, table: &str, inode_field: usize) -> Vec<Vec<String>> {
    let own: Vec<_> = descriptors(job.pid(rank)).map(|(_, target)| target).collect();
    let text = fs::read_to_string(format!("/proc/{}/net/{table}", job.pid(rank))).unwrap_or_default();
    let lines = text.lines().skip(1).map(|line| line.split_whitespace().map(String::from).collect::<Vec<_>>());
    lines.filter(|fields| own.contains(&format!("socket:[{}]", fields[inode_field]).into())).collect()
}

/// The address, as the kernel writes it, and the port of each TCP listener of `rank`.
fn listeners(job: &Job, rank: usize) -> Vec<(String, u16)> {
    let all = ["tcp", "tcp6"].into_iter().flat_map(|table| sockets(job, rank, table, 9));
    let parse = |(address, port): (&str, &str)| (address.into(), u16::from_str_radix(port, 16).unwrap());
    all.filter(|fields| fields[3] == "0A").map(|fields| parse(fields[1].split_once(':').unwrap())).collect()
}

fn is_loopback((address, _): &(String, u16)) -> bool {
    *address == format!("{:08X}", u32::from_ne_bytes([127, 0, 0, 1]))
}

/// Opens more connections than there are places for handshakes, and sends junk on each.
fn pester<S: Write>(connect: impl Fn() -> S) -> Vec<S> {
    // The tests that do this may run at the same time, and together hold more than the usual limit of 1,024.
    change_limit(libc::RLIMIT_NOFILE, |limit| limit.max(4096));
    let visit = |junk: &&[u8]| {
        let mut stranger = connect();
        // The listener may hang up at the first wrong byte.
        let _ = stranger.write_all(junk);
        stranger
    };
    JUNK.iter().cycle().take(280).map(visit).collect()
}

fn await_store(job: &Job) {
    let start = std::time::Instant::now();
    while !listeners(job, 0).iter().any(|&(_, port)| port == job.address.port()) {
        assert!(start.elapsed() < GENEROUS);
        sleep(Duration::from_millis(5));
    }
}

/// Runs a job on two hosts, and returns all that crossed the cable and all that was logged.
fn eavesdrop(prepare: impl Fn(&mut Command)) -> Option<(Vec<u8>, String)> {
    let network = Network::new(2)?;
    let every_protocol = Protocol::from(i32::from((libc::ETH_P_ALL as u16).to_be()));
    let tap = network.host(1).within(|| Socket::new(Domain::PACKET, Type::RAW, Some(every_protocol))).unwrap();
    // It is read only once the job has formed, and a rank that starts late is dialled many times before that.
    tap.set_recv_buffer_size(4 << 20).unwrap();
    tap.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
    let record = || {
        let (mut wire, mut packet) = (Vec::new(), vec![0; 1 << 16]);
        while let Ok(bytes) = (&tap).read(&mut packet) {
            wire.extend_from_slice(&packet[..bytes]);
        }
        wire
    };

    let job =
        network.spawn(&[0, 1], |command| prepare(command.env("ALLHANDS_TOKEN", TOKEN).env("ALLHANDS_LOG", "trace")));
    let mut job = job.connected();
    let mut wire = record();
    job.run(job.all(), |rank| {
        println!("{:?} {:?}", **rank, allhands::Builder::from_env()?);
        rank.broadcast(&mut PAYLOAD.clone(), 0)?;
        rank.send_recv(PAYLOAD, 1 - rank.rank(), &mut [0u8; 24], None, 0)?;
        rank.barrier()
    });
    job.run([0], |rank| {
        rank.abort(str::from_utf8(PAYLOAD).unwrap());
        rank.close()
    });
    wire.extend(record());
    Some((wire, job.output(0) + &job.output(1)))
}

fn occurrences(wire: &[u8], text: &[u8]) -> usize {
    wire.windows(text.len()).filter(|window| *window == text).count()
}

#[test]
fn junk_at_the_listeners_does_not_keep_ranks_from_linking() {
    on_each_transport(2, |job| {
        let [(_, port)] = listeners(job, 1)[..] else { panic!("a rank has one TCP listener") };
        let unix = sockets(job, 1, "unix", 6);
        // A rank that uses only TCP has no Unix listener.
        let name = unix.iter().find_map(|fields| fields.get(7)?.strip_prefix('@'));
        let name = name.map(|name| net::SocketAddr::from_abstract_name(name).unwrap());
        let mut strangers = pester(|| TcpStream::connect(SocketAddr::from(([127, 0, 0, 1], port))).unwrap());
        let mut locals = name.map(|name| pester(|| UnixStream::connect_addr(&name).unwrap()));
        job.run(job.all(), |rank| every_call(&rank.subgroup(&[1, 0])?));

        strangers[2].set_read_timeout(Some(GENEROUS)).unwrap();
        locals.iter().for_each(|locals| locals[2].set_read_timeout(Some(GENEROUS)).unwrap());
        // Shared memory would have to come with a byte.
        for answer in locals.iter_mut().map(|locals| locals[2].read(&mut [0])).chain([strangers[2].read(&mut [0])]) {
            let answer = answer.map_err(|error| error.kind());
            assert!(matches!(answer, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{answer:?}");
        }
    });
}

#[test]
fn neither_junk_nor_a_rank_without_the_token_keeps_a_job_from_forming() {
    let mut job = Job::with_variables(2, "auto", &[("ALLHANDS_TOKEN", TOKEN)]);
    job.tell([0], Rank::connect);
    await_store(&job);
    let _strangers = pester(|| TcpStream::connect(job.address).unwrap());
    for token in ["", "a guess"] {
        let port = job.address.port().to_string();
        let mut other = Job::with_variables(2, "auto", &[("ALLHANDS_TOKEN", token), ("MASTER_PORT", &port)]);
        other.tell([1], Rank::connect);
        other.fail_with_any([1], allhands::ErrorKind::Connect, &[&[], &[0]], &["ALLHANDS_TOKEN"]);
    }
    job.tell([1], Rank::connect);
    job.succeed([0, 1]);
    job.run(job.all(), |rank| every_call(rank));
}

#[test]
fn a_job_on_one_host_listens_on_loopback_only() {
    side_by_side(TRANSPORTS, |transport| {
        let mut job = Job::spawn(2, transport, |_, _| {});
        job.tell([0], Rank::connect);
        await_store(&job);
        assert!(listeners(&job, 0).iter().all(is_loopback), "{:?}", listeners(&job, 0));
        job.tell([1], Rank::connect);
        job.succeed([0, 1]);
        assert!((0..2).all(|rank| matches!(&listeners(&job, rank)[..], [only] if is_loopback(only))));
    });
    // The same where the ranks met at an address that other hosts can reach.
    let Some(network) = Network::new(1) else { return };
    let job = network.job(&[0, 0]);
    assert!((0..2).all(|rank| matches!(&listeners(&job, rank)[..], [only] if is_loopback(only))));
}

#[test]
fn the_token_is_neither_sent_nor_logged() {
    let Some((wire, log)) = eavesdrop(|_| {}) else { return };
    assert!(occurrences(&wire, PAYLOAD) >= 4 && occurrences(&wire, b"node1") > 0, "the tap sees every lane");
    assert_eq!(occurrences(&wire, TOKEN.as_bytes()), 0);
    assert!(
        log.contains("Builder") && log.contains("joined") == cfg!(feature = "log") && !log.contains(TOKEN),
        "{log}"
    );
}

#[test]
fn a_host_name_stays_plain_text() {
    let Some(_) = Network::new(0) else { return };
    let mut job = Job::spawn(2, "auto", |_, command| name_host(command, "a\x1b[2J\nb$(id)%n".into())).connected();
    job.tell([0], |rank| rank.barrier());
    job.kill(1);
    job.fail([0], Died, &[1], &[r"rank 1 (a\u{1b}[2J\nb$(id)%n, pid"]);
    assert!(!job.output(0).contains("\x1b[2J"));
}

#[cfg(feature = "tls")]
mod tls {
    use std::path::PathBuf;

    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
    use tempfile::TempDir;

    use super::*;

    /// Makes an authority and a certificate in `folder`, and returns the variables that name them.
    fn certify(folder: &TempDir) -> [(&'static str, PathBuf); 3] {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new(["rank.invalid".into()]).unwrap().signed_by(&key, &authority).unwrap();
        let files = [
            ("ALLHANDS_TLS_CERTIFICATE", certificate.pem()),
            ("ALLHANDS_TLS_KEY", key.serialize_pem()),
            ("ALLHANDS_TLS_AUTHORITY", authority.pem()),
        ];
        files.map(|(variable, text)| {
            fs::write(folder.path().join(variable), text).unwrap();
            (variable, folder.path().join(variable))
        })
    }

    #[test]
    fn tls_hides_every_lane_and_the_store() {
        let folder = TempDir::new().unwrap();
        let variables = certify(&folder);
        let Some((wire, _)) = eavesdrop(|command| _ = command.envs(variables.clone())) else { return };
        assert!(occurrences(&wire, b"allhands") >= 8, "the tap sees the first message each way on four connections");
        assert_eq!([&PAYLOAD[..], b"node1", TOKEN.as_bytes()].map(|text| occurrences(&wire, text)), [0; 3]);
    }

    #[test]
    fn tls_keeps_out_other_authorities_and_still_names_a_victim() {
        let folders = [TempDir::new().unwrap(), TempDir::new().unwrap()];
        let mut job = Job::with_variables(3, "tcp", &certify(&folders[0]));
        job.tell([0], Rank::connect);
        await_store(&job);

        let (variables, port) = (certify(&folders[1]), job.address.port().to_string());
        let mut other =
            Job::spawn(3, "tcp", |_, command| _ = command.envs(variables.clone()).env("MASTER_PORT", &port));
        other.tell([1], Rank::connect);
        other.fail_with_any([1], allhands::ErrorKind::Connect, &[&[], &[0]], &["certificate"]);

        job.tell([1, 2], Rank::connect);
        job.succeed(job.all());
        job.run(job.all(), |rank| every_call(rank));
        crate::kills::in_mid_transfer(&mut job, 1);
    }
}
