use super::*;

#[test]
fn sums_in_place() {
    let (mut left, right) = (vec![1.5f32; 77], vec![2.0f32; 77]);
    let destination = left.as_mut_ptr().cast::<u8>();
    let terms = [Term { data: destination, weight: 1 }, Term { data: right.as_ptr().cast(), weight: 1 }];
    // SAFETY: both vectors hold 77 elements.
    unsafe { Reduction::from(Op::Sum).kernel(Some(DType::F32), 4, 2).unwrap().fold(destination, &terms, 77) };
    assert_eq!(left, [3.5; 77]);
}
