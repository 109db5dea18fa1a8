//! Bad arguments are named, and leave the group as it was.

use allhands::{Algorithm, Collective, DType, ErrorKind, Group, Op, Reduction, Transport, UnknownName, testing};

use crate::support::*;

/// Makes calls on rank 0 alone, which would put it out of step if any were numbered.
fn on_one_rank_of_three(body: fn(&Group)) {
    testing::run(3, move |group| {
        if group.rank() == 0 {
            body(&group);
        }
        assert_usable(&group);
    });
}

#[track_caller]
fn refused<T>(result: allhands::Result<T>, parts: &[&str]) {
    assert_eq!(assert_fails(result, ErrorKind::InvalidArgument, parts).ranks(), [0usize; 0]);
}

fn floats(count: usize) -> Vec<f32> {
    vec![0.0; count]
}

#[test]
fn lengths_that_do_not_fit() {
    on_one_rank_of_three(|group| {
        let (input, output, parts) = (floats(6), &mut floats(5), ["6 x f32", "5 x f32"]);
        refused(group.all_reduce_into(&input, output, Op::Sum), &parts);
        refused(group.reduce_into(&input, output, Op::Sum, 0), &parts);
        refused(group.all_gather(&input, output), &["all_gather", "18 elements", "5 x f32"]);
        refused(group.reduce_scatter(&input, output, Op::Sum), &["reduce_scatter", "15 elements", "6 x f32"]);
        refused(group.gather(&input, output, 0), &parts);
        refused(group.scatter(&input, output, 0), &parts);
        refused(group.all_to_all(&input, output), &parts);
        refused(group.all_to_all(&floats(5), output), &["5 x f32", "3 ranks"]);
    });
}

#[test]
fn counts_that_do_not_fit() {
    on_one_rank_of_three(|group| {
        let (input, output) = (floats(6), &mut floats(6));
        refused(group.all_gather_uneven(&input, output, &[6, 0]), &["all_gather_uneven", "2 counts", "3 ranks"]);
        refused(group.all_gather_uneven(&input, output, &[1, 2, 3]), &["input must have 1 element", "6 x f32"]);
        refused(group.reduce_scatter_uneven(&input, output, &[6, 1, 0], Op::Sum), &["input must have 7 elements"]);
        refused(group.gather_uneven(&input, output, &[6, 0, 2], 0), &["output must have 8 elements"]);
        refused(group.scatter_uneven(&input, output, &[], 0), &["0 counts"]);
        refused(group.all_to_all_uneven(&input, output, &[1, 2, 3], &[3, 2, 1]), &["itself 1", "receives 3"]);
        refused(group.all_to_all_uneven(&input, output, &[1, 2, 3], &[1, 2, 4]), &["output must have 7 elements"]);
        refused(group.all_to_all_uneven(&input, output, &[], &[2, 2, 2]), &["0 counts"]);
    });
}

#[test]
fn sizes_that_overflow() {
    on_one_rank_of_three(|group| {
        let (input, output) = (floats(1), &mut floats(1));
        // Wrapping arithmetic would take each of these for a total of one element.
        for counts in [[1, usize::MAX, 1], [1, 1 << 62, 0], [1, 1 << 61, 1 << 61]] {
            refused(group.all_gather_uneven(&input, output, &counts), &["overflow"]);
            refused(group.reduce_scatter_uneven(&input, output, &counts, Op::Sum), &["overflow"]);
            refused(group.gather_uneven(&input, output, &counts, 0), &["overflow"]);
            refused(group.scatter_uneven(&input, output, &counts, 0), &["overflow"]);
            refused(group.all_to_all_uneven(&input, output, &counts, &counts), &["overflow"]);
        }
    });
}

#[test]
fn ops_and_types_that_do_not_go_together() {
    on_one_rank_of_three(|group| {
        refused(group.all_reduce(&mut floats(1), Op::BitXor), &["bit-xor", "f32"]);
        refused(group.all_reduce(&mut [[0u8; 3]], Op::Sum), &["sum", "3-byte"]);
        refused(group.all_reduce(&mut floats(1), Reduction::custom::<i32>(|_, _| {})), &["i32", "f32"]);
        refused(group.all_reduce_into(&floats(1), &mut [0i32], Op::Sum), &["f32", "i32"]);
        refused(group.scan(&mut floats(1), Op::Avg), &["scan", "avg"]);
        refused(group.all_reduce_coalesced(&mut [floats(1)], Op::BitOr), &["all_reduce_coalesced", "bit-or"]);
        refused(group.all_reduce_coalesced(&mut [floats(1)][..0], Op::Sum), &["empty"]);
    });
}

#[test]
fn ranks_outside_the_group() {
    on_one_rank_of_three(|group| {
        let buffer = &mut floats(3);
        for rank in [3, 65_536, usize::MAX] {
            let parts = [&*format!("{rank} is outside a group of 3 ranks")];
            refused(group.broadcast(buffer, rank), &parts);
            refused(group.reduce(buffer, Op::Sum, rank), &parts);
            refused(group.gather(&floats(1), buffer, rank), &parts);
            refused(group.scatter_uneven(&floats(3), buffer, &[1; 3], rank), &parts);
            refused(group.send(buffer, rank, 0), &parts);
            refused(group.receive(buffer, rank, 0), &parts);
            refused(group.send_recv(&floats(1), rank, buffer, 1, 0), &parts);
            refused(group.subgroup(&[0, rank]), &parts);
            assert_eq!((group.link(rank), group.host_name(rank), group.world_rank(rank)), (None, None, None));
        }
        refused(group.send(buffer, 0, 0), &["rank 0 is the caller itself"]);
        refused(group.receive(buffer, 0, 0), &["rank 0 is the caller itself"]);
        refused(group.subgroup(&[0, 1, 0]), &["rank 0 is listed twice"]);
        refused(group.subgroup(&[1, 2]), &["rank 0 is not among ranks 1, 2"]);
        refused(group.subgroup(&[]), &["rank 0 is not among"]);
        refused(group.subgroup(&[0]).unwrap().receive(buffer, None, 0), &["no other rank"]);
    });
}

#[test]
fn a_refused_start_gives_the_buffers_back() {
    on_one_rank_of_three(|group| {
        let failed = group.start_all_gather(vec![1u8], vec![2u8]).unwrap_err();
        assert_eq!((failed.error.kind(), failed.buffers), (ErrorKind::InvalidArgument, (vec![1], vec![2])));
        assert_eq!(group.start_send([7u8], 0, 0).unwrap_err().buffers, [7]);
    });
}

#[test]
fn every_name_parses_with_one_type_of_error() {
    let errors: [UnknownName; 5] = [
        "x".parse::<Op>().unwrap_err(),
        "x".parse::<DType>().unwrap_err(),
        "x".parse::<Transport>().unwrap_err(),
        "x".parse::<Algorithm>().unwrap_err(),
        "x".parse::<Collective>().unwrap_err(),
    ];
    assert!(errors.iter().all(|error| error.to_string().contains("\"x\"; expected one of: ")));
}
