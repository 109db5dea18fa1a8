//! Streams, and what a fork or a full descriptor table does to them.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd};

use rustix::process::{Pid, Resource, Rlimit, WaitOptions};

use super::*;
use crate::fork;
use crate::testing::alone;

fn fill_descriptor_table() -> Vec<File> {
    let limit = Rlimit { current: Some(64), ..rustix::process::getrlimit(Resource::Nofile) };
    rustix::process::setrlimit(Resource::Nofile, limit).unwrap();
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

/// Sends megabytes through tiny slices and large ones, and waits only as an edge-triggered caller would.
pub fn assert_carries_a_flood([mut sender, mut receiver]: [Connection; 2]) {
    let data: Vec<u8> = (0..8u32 << 20).map(|index| (index % 251) as u8).collect();
    let (head, tail) = data.split_at(6000);
    let mut slices: Vec<_> = head.chunks(3).chain(tail.chunks(700_001)).map(IoSlice::new).collect();
    let (mut unsent, mut received, mut buffer) = (&mut slices[..], Vec::new(), vec![0; 50_000]);
    let blocked = |error: std::io::Error| assert_eq!(error.kind(), ErrorKind::WouldBlock);
    let mut closed = false;
    loop {
        while !unsent.is_empty() {
            let Ok(bytes) = sender.write_vectored(unsent).map_err(blocked) else { break };
            IoSlice::advance_slices(&mut unsent, bytes);
        }
        if unsent.is_empty() && !closed && sender.flush().map_err(blocked).is_ok() {
            sender.socket().shutdown(std::net::Shutdown::Write).unwrap();
            closed = true;
        }
        receiver.wait(Interest::READABLE, soon()).unwrap();
        loop {
            let (small, large) = buffer.split_at_mut(7);
            match receiver.read_vectored(&mut [IoSliceMut::new(small), IoSliceMut::new(large)]).map_err(blocked) {
                Ok(0) => return assert!(received == data),
                Ok(bytes) => received.extend_from_slice(&buffer[..bytes]),
                Err(()) => break,
            }
        }
    }
}

#[test]
fn a_flood_arrives_whole() {
    let mut job = Job::new(2);
    job.dial(0, 1);
    assert_carries_a_flood(job.ends(0, 1));
    assert_carries_a_flood(Connection::local_pair().unwrap().into());
}

#[test]
fn unread_bytes_are_counted() {
    let (mut sender, mut receiver) = Connection::local_pair().unwrap();
    sender.write_all(b"abc").unwrap();
    assert!(sender.unacknowledged_bytes().unwrap() >= 3);
    read_some(&mut receiver);
    assert_eq!(sender.unacknowledged_bytes().unwrap(), 0);
}

#[test]
fn writing_to_a_closed_peer_raises_no_signal() {
    alone(|| {
        // SAFETY: restoring a default action installs no code.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let (mut sender, _) = Connection::local_pair().unwrap();
        assert_eq!(sender.write(b"a").unwrap_err().kind(), ErrorKind::BrokenPipe);
        assert_eq!(sender.write_vectored(&[IoSlice::new(b"a")]).unwrap_err().kind(), ErrorKind::BrokenPipe);
        assert_eq!(sender.send_byte_with_fd(0, None).unwrap_err().kind(), ErrorKind::BrokenPipe);
    });
}

#[test]
fn a_descriptor_is_passed_if_there_is_room_for_it() {
    alone(|| {
        let (sender, receiver) = Connection::local_pair().unwrap();
        let (passed, mut far_end) = Connection::local_pair().unwrap();
        for (byte, descriptor) in [(1, Some(passed.as_fd())), (2, None), (3, Some(passed.as_fd()))] {
            sender.send_byte_with_fd(byte, descriptor).unwrap();
        }
        let (1, Some(copy)) = receiver.receive_byte_with_fd().unwrap() else { panic!() };
        rustix::io::write(&copy, b"through the copy").unwrap();
        assert_eq!(read_some(&mut far_end), b"through the copy");
        assert!(matches!(receiver.receive_byte_with_fd(), Ok((2, None))));
        let _full = fill_descriptor_table();
        assert!(matches!(receiver.receive_byte_with_fd(), Ok((3, None))));
    });
}

#[test]
fn a_full_descriptor_table_delays_an_acceptor_and_fails_a_dialler() {
    alone(|| {
        let mut job = Job::new(3);
        let mut full = fill_descriptor_table();
        job.dial(0, 2);
        let error = job.failure(0);
        assert!(error.kind == DialFailure::Local && error.to_string().contains("ulimit -n"), "{error}");

        full.pop();
        job.dial(0, 1);
        job.run_for(Duration::from_millis(100));
        let now = Instant::now();
        job.ranks[1].connector.advance(now, &mut Vec::new());
        assert!(job.has_no_outcome() && job.ranks[1].connector.next_deadline().unwrap() > now);
        full.pop();
        job.ends(0, 1);
    });
}

#[test]
fn a_forked_child_holds_no_socket_and_can_make_its_own() {
    alone(|| {
        let mut job = Job::new(2);
        job.dial(0, 1);
        let [near, mut far] = job.ends(0, 1);
        let (mut wait_for_parent, release_child) = std::io::pipe().unwrap();
        let generation = fork::generation();
        // SAFETY: the only other thread is the test runner's, which waits and holds no lock.
        let child = unsafe { libc::fork() };
        if child == 0 {
            drop(release_child);
            let checks = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                assert_eq!(fork::generation(), generation + 1);
                let target = std::fs::read_link(format!("/proc/self/fd/{}", near.as_raw_fd())).unwrap();
                assert_eq!(target.to_str(), Some("/dev/null"));
                let mut own = Job::new(2);
                own.dial(0, 1);
                own.ends(0, 1);
                wait_for_parent.read_to_end(&mut Vec::new()).unwrap();
                drop(job);
            }));
            // SAFETY: ends the child without running the test runner's code.
            unsafe { libc::_exit(checks.is_err().into()) };
        }
        drop(near);
        assert_eq!(read_some(&mut far), b"", "the living child keeps the connection open");
        drop(release_child);
        let (_, status) = rustix::process::waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!((status.exit_status(), fork::generation()), (Some(0), generation));

        job.ranks.iter_mut().for_each(|rank| rank.connector.forget_group(to(0).group));
        job.dial(1, 0);
        job.ends(0, 1);
    });
}
