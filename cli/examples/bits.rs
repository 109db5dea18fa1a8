//! Allreduces awkward numbers of every type with every op, and prints a digest of each result. `.ci/arm` compares the
//! lines of jobs whose ranks have different processors.

use allhands::{DType, Group, Op, Place, RawBuffer, Result};

/// For the shortcut, for one segment and for several. None fills its last vector.
const COUNTS: [usize; 3] = [37, 5_003, 70_001];

fn main() -> Result<()> {
    let world = Group::from_env()?;
    println!("instruction set: {}", allhands::capabilities().instruction_set);
    for &dtype in DType::ALL {
        let inputs = COUNTS.map(|count| input(world.rank(), dtype, count));
        for &op in Op::ALL.iter().filter(|op| !(dtype.is_float() && matches!(op, Op::BitAnd | Op::BitOr | Op::BitXor)))
        {
            for (count, mut bytes) in COUNTS.into_iter().zip(inputs.clone()) {
                // SAFETY: `bytes` holds that many elements, and is left alone until the buffer has been dropped.
                let mut buffer = unsafe { RawBuffer::new(&[(bytes.as_mut_ptr(), count)], dtype, Place::Host, ()) }?;
                world.all_reduce(&mut buffer, op)?;
                drop(buffer);
                let digest = bytes.iter().fold(0, |digest, &byte| mix(digest ^ u64::from(byte)));
                println!("{op} of {count} x {dtype}: {digest:016x}");
            }
        }
    }
    world.close()
}

/// Random bits, so NaNs and subnormal numbers too. The ranks share the upper bits of each exponent, so that sums round.
fn input(rank: usize, dtype: DType, count: usize) -> Vec<u8> {
    let shared_bits = 0x7f << (8 * dtype.bytes() - 8);
    let element = |index: u64| mix(index) & shared_bits | mix(index ^ (rank as u64 + 1) << 32) & !shared_bits;
    (0..count as u64).flat_map(|index| element(index).to_le_bytes().into_iter().take(dtype.bytes())).collect()
}

fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 31).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (value ^ value >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}
