//! Groups made from other groups.

use std::thread;

use allhands::testing::{self, Harness};
use allhands::{ErrorKind, Group, LinkKind, Op};

use crate::support::*;

/// The world ranks of the members, as they themselves report them.
fn roll_call(group: &Group, world: &Group) -> Vec<usize> {
    let mut ranks = vec![0; group.size()];
    group.all_gather(&[world.rank()], &mut ranks).unwrap();
    ranks
}

#[test]
fn split_orders_by_key_and_then_by_rank() {
    on_each_transport(6, |world| {
        let (colour, key) = [(7, 5), (usize::MAX, 0), (7, i64::MIN), (usize::MAX, 0), (7, 5), (0, 0)][world.rank()];
        let group = world.split(colour, key).unwrap();
        let expected: &[usize] =
            [&[2, 0, 4][..], &[1, 3], &[5]].into_iter().find(|ranks| ranks.contains(&world.rank())).unwrap();
        assert_eq!(roll_call(&group, &world), expected);
        assert_eq!(expected[group.rank()], world.rank());
    });
}

#[test]
fn only_members_form_a_subgroup_and_ranks_translate_both_ways() {
    Harness::on_hosts(&[0, 0, 1, 1, 1]).run(|world| {
        if world.rank() == 2 {
            return;
        }
        let outer = world.named_subgroup(&[4, 1, 3, 0], "outer").unwrap();
        assert_eq!((roll_call(&outer, &world), outer.name()), (vec![4, 1, 3, 0], Some("outer")));
        assert_eq!(
            [0, 1, 2, 3, 4].map(|rank| outer.translate(rank, &world)),
            [Some(4), Some(1), Some(3), Some(0), None]
        );
        assert_eq!(
            [0, 1, 2, 3, 4].map(|rank| world.translate(rank, &outer)),
            [Some(3), Some(1), None, Some(2), Some(0)]
        );
        if outer.rank() < 3 {
            let inner = outer.subgroup(&[2, 0, 1]).unwrap();
            assert_eq!(roll_call(&inner, &world), [3, 4, 1]);
            assert_eq!((inner.world_rank(1), inner.host_name(2)), (Some(4), Some("host0")));
            if inner.rank() == 0 {
                let local = if allhands::capabilities().shared_memory { LinkKind::SharedMemory } else { LinkKind::Tcp };
                assert_eq!([0, 1, 2].map(|peer| inner.link(peer)), [None, Some(local), Some(LinkKind::Tcp)]);
            }
        }
    });
}

#[test]
fn ranks_of_unrelated_groups_do_not_translate() {
    let alone = || Group::builder(0, 1).connect().unwrap();
    assert_eq!(alone().translate(0, &alone()), None);
}

#[test]
fn overlapping_groups_run_at_once_from_different_threads() {
    on_each_transport(4, |world| {
        let lists: [&[usize]; 4] = [&[0, 1, 2], &[3, 2, 1], &[0, 1, 2], &[3, 0]];
        let own = (0..).zip(lists).filter(|(_, ranks)| ranks.contains(&world.rank()));
        let groups: Vec<_> = own.map(|(index, ranks)| (index, world.subgroup(ranks).unwrap())).collect();
        thread::scope(|scope| {
            for (index, group) in groups {
                scope.spawn(move || {
                    let size = group.size();
                    for round in 0..20 {
                        let (value, count) = (index * 100 + round, [1, 20_000][round as usize % 2]);
                        let sum = group.start_all_reduce(vec![value; count], Op::Sum).unwrap();
                        let mut passed = [0u32];
                        group.send_recv(&[value], (group.rank() + 1) % size, &mut passed, None, 0).unwrap();
                        assert!(passed == [value] && sum.wait().unwrap() == vec![value * size as u32; count]);
                    }
                });
            }
        });
    });
}

#[test]
fn a_stalled_or_failed_group_does_no_harm_to_another() {
    on_each_transport(2, |world| {
        let (stalled, other) = (world.subgroup(&[0, 1]).unwrap(), world.subgroup(&[0, 1]).unwrap());
        let stuck = (world.rank() == 0).then(|| stalled.start_all_reduce(vec![0u8; 8 << 20], Op::Sum).unwrap());
        let work = other.start_all_reduce([1u8], Op::Sum).unwrap();
        eventually(|| work.is_done());
        assert_eq!(work.wait().unwrap(), [2]);
        testing::barrier();
        match stuck {
            Some(stuck) => drop(assert_fails(stuck.wait(), ErrorKind::Aborted, &["rank 1", "enough"])),
            None => stalled.abort("enough"),
        }
        [&other, &world, &stalled.subgroup(&[1, 0]).unwrap()].into_iter().for_each(assert_usable);
    });
}

#[test]
fn a_subgroup_outlives_its_parent() {
    on_each_transport(3, |world| {
        let group = world.split(world.rank() / 2, 0).unwrap();
        let stale = world.clone();
        world.close().unwrap();
        assert_fails(stale.subgroup(&[stale.rank()]), ErrorKind::Closed, &[]);
        assert_usable(&group);
        assert_usable(&group.split(0, 0).unwrap());
    });
}

#[test]
fn groups_of_the_same_members_come_and_go() {
    on_each_transport(3, |world| {
        for round in 0..40 {
            let group = world.subgroup(&[2, 1, 0]).unwrap();
            let mut value = [round * group.rank()];
            match (round % 3, group.rank()) {
                (0, _) => group.broadcast(&mut value, 1).unwrap(),
                (1, 1) => [0, 2].into_iter().for_each(|peer| group.send(&value, peer, 0).unwrap()),
                (1, _) => drop(group.receive(&mut value, 1, 0).unwrap()),
                _ => value = [round],
            }
            assert_eq!(value, [round]);
            group.close().unwrap();
        }
    });
}

#[test]
fn members_that_name_different_lists_are_shown_both() {
    testing::run(2, |world| {
        let result = world.subgroup(if world.rank() == 0 { &[0, 1] } else { &[1, 0] });
        assert_fails(result, ErrorKind::Mismatch, &["ranks 0, 1", "ranks 1, 0"]);
        assert_usable(&world);
    });
}

#[test]
fn a_member_that_does_not_come_is_named_as_the_caller_knows_it() {
    testing::run(3, |world| {
        if world.rank() == 0 {
            let error = assert_fails(world.with_timeout(PAUSE).subgroup(&[2, 0]), ErrorKind::Timeout, &[]);
            assert_eq!(error.ranks(), [2]);
        }
        testing::barrier();
        if world.rank() != 1 {
            // A member that comes before the news of the failed attempt shares that failure, and meets the others next.
            assert_usable(&world.subgroup(&[2, 0]).or_else(|_| world.subgroup(&[2, 0])).unwrap());
        }
    });
}
