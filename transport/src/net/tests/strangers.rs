//! A rank keeps serving whatever else connects to it.

use std::net::TcpStream;

use super::*;
use crate::net::acceptor::{HANDSHAKE_TIMEOUT, MAX_PENDING};
use crate::net::handshake::{Handshake, Key, Request};

fn hello(job: u128) -> Vec<u8> {
    let request = Request { job, group: 7, lane: Some(Lane::Collective), from: 0, to: 1 };
    Handshake::dial(&Key::new(b""), request, false, [0; 32]).unsent().to_vec()
}

fn stranger(job: &Job, says: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(job.address(1)).unwrap();
    stream.write_all(says).unwrap();
    stream.set_nonblocking(true).unwrap();
    stream
}

fn is_closed(mut stream: &TcpStream) -> bool {
    !matches!(stream.read_to_end(&mut Vec::new()), Err(error) if error.kind() == ErrorKind::WouldBlock)
}

fn assert_closes(stream: TcpStream) {
    stream.set_nonblocking(false).unwrap();
    stream.set_read_timeout(Some(GENEROUS)).unwrap();
    assert!(is_closed(&stream));
}

#[test]
fn junk_and_other_jobs_are_dropped_at_once() {
    let mut job = Job::new(2);
    let says = [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 4096], b"allhands\x01\x00", &hello(43)];
    let strangers = says.map(|says| stranger(&job, says));
    job.dial(0, 1);
    job.ends(0, 1);
    assert!(job.is_idle() && job.has_no_outcome());
    strangers.into_iter().for_each(assert_closes);
}

#[test]
fn silence_and_half_handshakes_are_dropped_in_time() {
    let mut job = Job::new(2);
    let strangers = [&[][..], &hello(42)[..40], &hello(42)].map(|says| stranger(&job, says));
    job.dial(0, 1);
    job.ends(0, 1);
    assert!(!strangers.iter().any(is_closed));
    job.ranks[1].connector.advance(Instant::now() + HANDSHAKE_TIMEOUT, &mut Vec::new());
    assert!(job.is_idle());
    strangers.into_iter().for_each(assert_closes);
}

#[test]
fn a_crowd_of_idle_strangers_is_capped_and_keeps_no_rank_out() {
    let mut job = Job::new(2);
    let strangers: Vec<_> = (0..MAX_PENDING + 100).map(|_| stranger(&job, &[])).collect();
    let started = Instant::now();
    job.dial(0, 1);
    job.ends(0, 1);
    assert!(started.elapsed() < HANDSHAKE_TIMEOUT, "the rank had to wait for the strangers to expire");
    strangers.into_iter().take(100).for_each(assert_closes);
}

#[test]
fn a_burst_of_real_dials_beyond_the_cap_is_served() {
    const DIALS: usize = MAX_PENDING + 30;
    let mut job = Job::new(2);
    for group in 0..DIALS as u128 {
        job.ranks[0].connector.dial(Route { group, ..to(1) }, false, GENEROUS);
    }
    job.run_until(Job::is_idle);
    for rank in &job.ranks {
        assert_eq!(rank.outcomes.iter().filter(|outcome| matches!(outcome, Outcome::Connected(..))).count(), DIALS);
    }
}
