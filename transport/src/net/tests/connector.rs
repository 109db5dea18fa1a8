//! Dialling among the ranks of one job.

use std::collections::HashMap;
use std::net::TcpStream;

use super::*;
use crate::net::acceptor::HANDSHAKE_TIMEOUT;
use crate::testing::alone;

const BRIEF: Duration = Duration::from_millis(100);

#[test]
fn either_rank_can_dial_over_either_kind_of_socket() {
    for (from, local) in [(0, false), (1, false), (0, true), (1, true)] {
        let mut job = Job::new(2);
        job.ranks[from].connector.dial(to(1 - from), local, Duration::MAX);
        for end in job.ends(0, 1) {
            assert_eq!(end.is_local(), local && HAS_UNIX);
            assert!(local || (end.socket().tcp_nodelay().unwrap() && !end.socket().keepalive().unwrap()));
            assert!(rustix::io::fcntl_getfd(&end).unwrap().contains(rustix::io::FdFlags::CLOEXEC));
        }
        job.dial(0, 1);
        job.dial(1, 0);
        assert!(job.is_idle() && job.has_no_outcome());
    }
}

#[test]
fn crossing_dials_give_one_connection_in_every_interleaving() {
    for order in 0..1 << 9 {
        let mut job = Job::new(2);
        job.dial(0, 1);
        job.dial(1, 0);
        for step in 0..9 {
            let rank = &mut job.ranks[order >> step & 1];
            rank.connector.advance(Instant::now(), &mut rank.outcomes);
        }
        let _ends = job.ends(0, 1);
        job.run_until(Job::is_idle);
        assert!(job.has_no_outcome(), "order {order:b}");
    }
}

#[test]
fn the_lower_rank_wins_a_dead_heat() {
    let mut job = Job::new(2);
    job.dial(0, 1);
    job.dial(1, 0);
    for turn in [1, 0, 1, 0] {
        let rank = &mut job.ranks[turn];
        rank.connector.advance(Instant::now(), &mut rank.outcomes);
    }
    let [_, higher] = job.ends(0, 1);
    assert_eq!(higher.local_address().unwrap(), job.address(1));
}

#[test]
fn every_rank_dials_every_other_on_every_lane() {
    const SIZE: usize = 5;
    let mut job = Job::new(SIZE);
    for (rank, peer) in (0..SIZE * SIZE).map(|pair| (pair / SIZE, pair % SIZE)).filter(|(rank, peer)| rank != peer) {
        for lane in [Lane::Collective, Lane::Message, Lane::Watch] {
            job.ranks[rank].connector.dial(Route { lane, ..to(peer) }, lane == Lane::Message, GENEROUS);
        }
    }
    job.run_until(Job::is_idle);
    let mut unpaired = HashMap::new();
    for (rank, Rank { outcomes, .. }) in job.ranks.into_iter().enumerate() {
        assert_eq!(outcomes.len(), 3 * (SIZE - 1));
        for outcome in outcomes {
            let Outcome::Connected(route, mut end) = outcome else { panic!("{outcome:?}") };
            match unpaired.remove(&(route.peer, rank, route.lane)) {
                Some(mut other_end) => assert_joined(&mut end, &mut other_end),
                None => drop(unpaired.insert((rank, route.peer, route.lane), end)),
            }
        }
    }
    assert!(unpaired.is_empty());
}

#[test]
fn bytes_sent_straight_after_the_handshake_reach_the_new_owner() {
    assert_early_bytes_wake_the_owner(Job::new(2));
}

pub fn assert_early_bytes_wake_the_owner(mut job: Job) {
    job.dial(0, 1);
    let Outcome::Connected(_, mut acceptor) = job.outcome(1) else { panic!() };
    assert!(job.has_no_outcome(), "the dialler has yet to read the verdict");
    acceptor.write_all(b"early").unwrap();
    let Outcome::Connected(_, mut dialler) = job.outcome(0) else { panic!() };
    assert_eq!(read_some(&mut dialler), b"early");
}

#[test]
fn a_route_comes_up_again_once_both_ends_have_hung_up() {
    let mut job = Job::new(2);
    job.dial(0, 1);
    drop(job.ends(0, 1));
    job.ranks[0].connector.hang_up(to(1));
    job.dial(0, 1);
    job.run_for(BRIEF);
    assert!(job.has_no_outcome());
    job.ranks[1].connector.forget_group(to(0).group);
    job.ends(0, 1);

    job.ranks[0].connector.hang_up(to(1));
    job.ranks[0].connector.dial(to(1), false, BRIEF);
    let error = job.failure(0);
    assert!(error.kind == DialFailure::Rejected && error.to_string().contains("earlier connection"), "{error}");
}

#[test]
fn a_dial_cancelled_after_its_proof_is_not_admitted() {
    alone(|| {
        let mut job = Job::new(2);
        job.dial(0, 1);
        for turn in [0, 1, 0] {
            let rank = &mut job.ranks[turn];
            rank.connector.advance(Instant::now(), &mut rank.outcomes);
        }
        job.ranks[0].connector.hang_up(to(1));
        // The close must reach the acceptor before it looks.
        std::thread::sleep(BRIEF);
        job.run_until(Job::is_idle);
        assert!(job.has_no_outcome());
    });
}

#[test]
fn a_stopped_acceptor_is_waited_for_beyond_the_patience() {
    for local in [false, true] {
        let mut job = Job::new(2);
        job.ranks[1].stopped = true;
        job.ranks[0].connector.dial(to(1), local, BRIEF);
        job.run_for(3 * BRIEF);
        assert!(job.is_idle() && job.has_no_outcome());
        job.ranks[1].stopped = false;
        assert_eq!(job.ends(0, 1)[0].is_local(), local && HAS_UNIX);
    }
}

#[test]
fn a_dialler_dropped_while_stopped_dials_again() {
    let mut job = Job::new(2);
    job.ranks[0].connector.dial(to(1), false, BRIEF);
    job.run_until(|job| job.ranks[1].connector.next_deadline().is_some());
    job.ranks[0].stopped = true;
    job.run_for(2 * BRIEF);
    job.ranks[1].connector.advance(Instant::now() + HANDSHAKE_TIMEOUT, &mut Vec::new());
    assert!(job.ranks[1].connector.next_deadline().is_none());
    job.ranks[0].stopped = false;
    job.ends(0, 1);
}

#[test]
fn a_dead_peer_is_a_refusal_however_long_the_patience() {
    for (local, dies_while_dialled) in [(false, false), (true, false), (false, true), (true, true)] {
        let mut job = Job::new(2);
        job.ranks[1].stopped = true;
        job.ranks[0].connector.dial(to(1), local, Duration::MAX);
        if dies_while_dialled {
            job.run_until(Job::is_idle);
        }
        job.ranks.pop();
        let error = job.failure(0);
        assert_eq!(error.kind, DialFailure::Refused, "{error}");
    }
}

#[test]
fn an_error_gives_every_address_and_the_setting_to_change() {
    let ((_closed, closed), (_hole, hole)) = (closed_port(), black_hole());
    let mut job = Job::apart(3, |roster| {
        // An address that the dialler has too would say nothing of the peer.
        roster.members[0].addresses.clear();
        roster.members[1].addresses = vec![hole];
        roster.members[2].addresses = vec![hole, closed];
    });
    job.ranks[0].connector.dial(to(1), false, BRIEF);
    assert_eq!(job.failure(0).kind, DialFailure::Silent);
    job.ranks[0].connector.dial(to(2), false, BRIEF);
    let error = job.failure(0);
    let expected =
        format!("rank 0 cannot reach rank 2 at {hole} (no answer in 100ms) or at {closed} (connection refused); ");
    assert!(error.to_string().starts_with(&expected) && error.to_string().contains("ALLHANDS_INTERFACE"), "{error}");
    // The peer may be in an outage at the first address, behind a firewall that refuses at the second.
    assert_eq!(error.kind, DialFailure::Silent);
}

#[test]
fn useless_addresses_are_skipped_and_the_good_one_is_remembered() {
    let ((_closed, closed), (_hole, hole), (stranger, silent)) = (closed_port(), black_hole(), silent_listener());
    let mut job = Job::apart(3, |roster| {
        let [ourselves, wanted, another] = [0, 1, 2].map(|rank| roster.members[rank].addresses[0]);
        roster.members[1].addresses = vec![silent, ourselves, hole, another, closed, wanted];
    });
    stranger.set_nonblocking(true).unwrap();
    for tries_the_stranger in [true, false] {
        job.dial(0, 1);
        job.ends(0, 1);
        assert_eq!(stranger.accept().is_ok(), tries_the_stranger);
        job.run_until(Job::is_idle);
        assert!(job.has_no_outcome());
        job.ranks.iter_mut().for_each(|rank| rank.connector.forget_group(to(0).group));
    }
}

#[test]
fn several_addresses_of_a_slow_peer_give_one_connection() {
    let mut job = Job::apart(2, |roster| roster.members[1].addresses = roster.members[1].addresses.repeat(3));
    job.ranks[1].stopped = true;
    job.dial(0, 1);
    job.run_until(Job::is_idle);
    job.ranks[1].stopped = false;
    let _ends = job.ends(0, 1);
    job.run_until(Job::is_idle);
    assert!(job.has_no_outcome());
}

#[test]
fn a_route_comes_up_when_only_the_higher_rank_can_reach_the_lower() {
    let (_hole, hole) = black_hole();
    let mut job = Job::apart(2, |roster| roster.members[1].addresses = vec![hole]);
    job.dial(0, 1);
    job.dial(1, 0);
    job.ends(0, 1);
    assert!(job.is_idle());
}

#[test]
fn an_unreachable_unix_socket_falls_back_to_tcp() {
    for name in [None, Some(format!("allhands-test-{}", std::process::id())), Some("long".repeat(100))] {
        let mut job = Job::with(vec![credentials(""); 2], |roster| roster.members[1].local_name = name);
        job.ranks[0].connector.dial(to(1), true, GENEROUS);
        assert!(!job.ends(0, 1)[0].is_local());
    }
}

#[test]
fn a_wrong_token_is_rejected_at_once() {
    let mut job = Job::with(vec![credentials("one"), credentials("two")], |_| {});
    job.ranks[0].connector.dial(to(1), true, Duration::MAX);
    let error = job.failure(0);
    assert!(error.kind == DialFailure::Rejected && error.to_string().contains("ALLHANDS_TOKEN"), "{error}");
    assert!(job.has_no_outcome());
}

#[test]
fn a_peer_outside_the_roster_is_an_error() {
    let mut job = Job::new(1);
    job.dial(0, 5);
    assert_eq!(job.failure(0).to_string(), "rank 0 cannot reach rank 5 as it offers no address");
}

#[test]
fn a_job_on_one_host_moves_to_loopback_under_a_waiting_dial() {
    alone(|| {
        // 127.0.0.2 reaches a listener on every address, but not one on 127.0.0.1.
        let options = NetOptions { advertise: Some("198.51.100.1".into()), ..NetOptions::default() };
        let [early, late] = [(); 2].map(|()| Listeners::bind(&options, None, false).unwrap());
        let roster = Arc::new(Roster { job: 1, members: vec![early.member(), late.member()] });
        let mut job = Job { roster, ranks: Vec::new(), poll: Poll::new().unwrap() };
        let port = job.address(1).port();
        TcpStream::connect(("127.0.0.2", port)).unwrap();
        job.start(early, credentials(""));
        job.dial(0, 1);
        job.run_until(Job::is_idle);
        job.start(late, credentials(""));
        job.ends(0, 1);
        assert_eq!(TcpStream::connect(("127.0.0.2", port)).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    });
}

#[test]
fn a_port_range_is_kept_to() {
    let (_taken, address) = silent_listener();
    let port = address.port();
    let bind = |ports| Listeners::bind(&NetOptions { ports: Some(ports), ..NetOptions::default() }, None, true);
    assert!(bind(port..=port).unwrap_err().to_string().contains("ALLHANDS_PORTS"));
    let chosen = bind(port..=u16::MAX).unwrap().member().addresses[0].port();
    assert!(chosen > port);
}

#[test]
fn avoided_ports_are_the_last_resort() {
    let options = NetOptions { ports: Some(11_000..=11_099), ..NetOptions::default() };
    let chosen =
        |avoided: &[u16]| Listeners::bind_avoiding(avoided, &options, None, true).unwrap().member().addresses[0];
    assert!(chosen(&Vec::from_iter(11_000..11_050)).port() >= 11_050);
    assert!(chosen(&Vec::from_iter(11_000..11_100)).port() < 11_050);
}

#[test]
fn secrets_stay_out_of_debug_output() {
    let options = NetOptions { token: Some("hunter2".into()), ..NetOptions::default() };
    assert!(!format!("{options:?} {:?}", credentials("hunter2")).contains("hunter2"));
}
