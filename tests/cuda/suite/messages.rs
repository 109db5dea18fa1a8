//! Sends and receives.

use allhands::testing;

use crate::rig::{self, Hold, MOMENT, cramped, download, stream, upload, values};

#[test]
fn messages_pass_between_devices_and_hosts() {
    let _turn = rig::begin();
    for job in rig::transports(3, cramped).into_iter().chain(rig::transports(3, |builder| builder)) {
        job.run(|group| {
            let (rank, stream) = (group.rank(), stream(group.rank()));
            let (next, previous) = ((rank + 1) % 3, (rank + 2) % 3);
            for count in [0, 1, 8192, 8193, 1_400_001] {
                let (own, mut room) = (values(rank, count), vec![-1; count + 1]);
                let received = if rank == 2 {
                    group.send_recv(&own, next, &mut room, previous, 5)
                } else {
                    let mut output = upload(&stream, &room);
                    let received = group.send_recv(&upload(&stream, &own), next, &mut output, None, 5);
                    room = download(&output);
                    received
                };
                assert_eq!(received.map(|received| (received.from, received.count)), Ok((previous, count)));
                assert!(room == [values(previous, count), vec![-1]].concat(), "{count} elements");
            }
        });
    }
}

#[test]
fn more_messages_than_windows_are_under_way_at_once() {
    let _turn = rig::begin();
    const COUNT: usize = 100_000;
    for job in rig::transports(6, cramped) {
        job.run(|group| {
            let (rank, stream) = (group.rank(), stream(group.rank()));
            let peers = || (0..6).filter(move |&peer| peer != rank);
            let send = |peer| group.start_send(upload(&stream, &values(rank * 6 + peer, COUNT)), peer, 0).unwrap();
            let receive = |peer| group.start_receive(upload(&stream, &vec![0; COUNT]), peer, 0).unwrap();
            let (sends, receives): (Vec<_>, Vec<_>) = peers().map(|peer| (send(peer), receive(peer))).unzip();
            for (peer, work) in peers().zip(receives) {
                assert!(download(&work.wait().unwrap().0) == values(peer * 6 + rank, COUNT));
            }
            sends.into_iter().for_each(|work| _ = work.wait().unwrap());
        });
    }
}

#[test]
fn a_busy_stream_holds_up_only_its_own_tag() {
    let _turn = rig::begin();
    testing::run(2, |group| {
        if group.rank() == 0 {
            let stream = stream(0);
            let mut first = upload(&stream, &[7]);
            let hold = Hold::new(&stream);
            stream.memset_zeros(&mut first).unwrap();
            let (first, second) = (group.start_send(first, 1, 0).unwrap(), group.start_send([2], 1, 0).unwrap());
            group.send(&[3], 1, 1).unwrap();
            assert!(!second.wait_for(MOMENT));
            drop(hold);
            first.wait().unwrap();
        } else {
            let found = [1, 0, 0].map(|tag| group.start_receive([-1], 0, tag).unwrap().wait().unwrap().0);
            assert_eq!(found, [[3], [0], [2]]);
        }
    });
}

#[test]
fn a_receive_lands_after_the_streams_earlier_work() {
    let _turn = rig::begin();
    testing::run(2, |group| {
        if group.rank() == 0 {
            return group.send(&[5], 1, 0).unwrap();
        }
        let stream = stream(1);
        let mut buffer = upload(&stream, &[7]);
        Hold::new(&stream).release_soon();
        stream.memset_zeros(&mut buffer).unwrap();
        group.receive(&mut buffer, 0, 0).unwrap();
        assert_eq!(download(&buffer), [5]);
    });
}

#[test]
fn closing_finishes_a_fenced_receive_whose_message_has_come() {
    let _turn = rig::begin();
    for count in [1, 100_000] {
        testing::run(2, move |group| {
            if group.rank() == 0 {
                let work = group.start_send(values(0, count), 1, 0).unwrap();
                group.send(&[0], 1, 1).unwrap();
                work.wait().unwrap();
                return;
            }
            let stream = stream(1);
            let buffers = [0, 1].map(|_| upload(&stream, &vec![-1; count]));
            let hold = Hold::new(&stream);
            let [matched, unmatched] = buffers.map(|buffer| group.start_receive(buffer, 0, 0).unwrap());
            group.receive(&mut [0], 0, 1).unwrap();
            hold.release_soon();
            group.close().unwrap();
            assert!(download(&matched.wait().unwrap().0) == values(0, count));
            assert!(unmatched.wait().is_err());
        });
    }
}
