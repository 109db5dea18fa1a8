//! Built-in and custom reductions, which C knows by number.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::num::NonZeroUsize;
use std::ptr::{self, NonNull};

use allhands::{DType, ErrorKind, Op, RawBuffer, Reduction};
use parking_lot::RwLock;

use crate::arguments::required;
use crate::buffer::allhands_buffer;
use crate::error::{Error, Result, allhands_error, guard};

/// How a reduction combines the ranks' elements: a built-in op, or one from `allhands_op_create`.
pub type allhands_op = c_int;

/// The sum. Integers wrap.
pub const ALLHANDS_SUM: allhands_op = 1;
/// The product.
pub const ALLHANDS_PRODUCT: allhands_op = 2;
/// The least. NaN wins.
pub const ALLHANDS_MIN: allhands_op = 3;
/// The greatest. NaN wins.
pub const ALLHANDS_MAX: allhands_op = 4;
/// The mean, which for integers is truncated.
pub const ALLHANDS_AVG: allhands_op = 5;
/// Bitwise and, of integers only.
pub const ALLHANDS_BIT_AND: allhands_op = 6;
/// Bitwise or, of integers only.
pub const ALLHANDS_BIT_OR: allhands_op = 7;
/// Bitwise exclusive or, of integers only.
pub const ALLHANDS_BIT_XOR: allhands_op = 8;

/// Combines each of `count` items of `right` into the item of `left` at the same place. Both are aligned and on the
/// host. It may run on any thread, and must not block, throw or make calls on a group.
pub type allhands_combine =
    Option<unsafe extern "C" fn(left: *mut c_void, right: *const c_void, count: usize, context: *mut c_void)>;

/// Makes an op of an associative function on items of `item_bytes`. Buffers and blocks that it reduces may have any
/// dtype, and must hold whole items. If it is not commutative, `left` always has the lower ranks, which is slower.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_op_create(
    combine: allhands_combine,
    context: *mut c_void,
    item_bytes: usize,
    is_commutative: bool,
    op: *mut allhands_op,
) -> *mut allhands_error {
    guard(|| {
        let (combine, place) = (required("combine", combine)?, required("op", NonNull::new(op))?);
        let item_bytes = NonZeroUsize::new(item_bytes).ok_or_else(|| Error::invalid("`item_bytes` is 0"))?;
        let context = context.expose_provenance();
        // SAFETY: the library passes two lists of `count` items, and the caller vouches for the function's context.
        let reduction = Reduction::untyped(item_bytes, !is_commutative, move |left, right, count| unsafe {
            combine(left.cast(), right.cast(), count, ptr::with_exposed_provenance_mut(context));
        });
        let number = CUSTOM.write().add(Reducer { reduction, item_bytes: Some(item_bytes) })?;
        // SAFETY: the caller's promise.
        unsafe { place.write(number) };
        Ok(())
    })
}

/// Frees an op from `allhands_op_create`. Calls that were started with it go on, and still need its context.
#[unsafe(no_mangle)]
pub extern "C" fn allhands_op_free(op: allhands_op) -> *mut allhands_error {
    guard(|| CUSTOM.write().ops.remove(&op).map(drop).ok_or_else(|| Error::invalid(format!("{op} is no custom op"))))
}

/// Lower numbers are kept for built-in ops.
const FIRST_CUSTOM: allhands_op = 1024;

static CUSTOM: RwLock<Registry> = RwLock::new(Registry { ops: BTreeMap::new(), last: FIRST_CUSTOM });

struct Registry {
    ops: BTreeMap<allhands_op, Reducer>,
    last: allhands_op,
}

impl Registry {
    /// Numbers are used again as late as possible, so that one that was freed is an error and not another op.
    fn add(&mut self, reducer: Reducer) -> Result<allhands_op> {
        let mut numbers = (self.last..allhands_op::MAX).skip(1).chain(FIRST_CUSTOM..=self.last);
        let free = numbers.find(|number| !self.ops.contains_key(number));
        self.last = free.ok_or_else(|| Error::new(ErrorKind::System, "there are too many custom ops"))?;
        self.ops.insert(self.last, reducer);
        Ok(self.last)
    }
}

/// An op, and how it divides buffers: a custom one counts its own items, where C counts elements of a dtype.
#[derive(Clone)]
pub(crate) struct Reducer {
    pub reduction: Reduction,
    item_bytes: Option<NonZeroUsize>,
}

impl Reducer {
    pub fn find(op: allhands_op) -> Result<Self> {
        let op = match op {
            ALLHANDS_SUM => Op::Sum,
            ALLHANDS_PRODUCT => Op::Product,
            ALLHANDS_MIN => Op::Min,
            ALLHANDS_MAX => Op::Max,
            ALLHANDS_AVG => Op::Avg,
            ALLHANDS_BIT_AND => Op::BitAnd,
            ALLHANDS_BIT_OR => Op::BitOr,
            ALLHANDS_BIT_XOR => Op::BitXor,
            _ => return CUSTOM.read().ops.get(&op).cloned().ok_or_else(|| Error::invalid(format!("{op} is no op"))),
        };
        Ok(Self { reduction: op.into(), item_bytes: None })
    }

    /// Has the contract of [`allhands_buffer::to_raw`].
    pub unsafe fn buffer(&self, name: &str, buffer: allhands_buffer) -> Result<RawBuffer> {
        // SAFETY: the caller's promise.
        let raw = unsafe { buffer.to_raw(name) }?;
        let Some(item_bytes) = self.item_bytes else { return Ok(raw) };
        raw.untyped(item_bytes).ok_or_else(|| not_whole(name, item_bytes))
    }

    /// The `counts` of elements of `buffer`, as the library counts them.
    pub fn counts(&self, counts: &[usize], buffer: allhands_buffer) -> Result<Vec<usize>> {
        let Some(item_bytes) = self.item_bytes else { return Ok(counts.into()) };
        let items = |count: &usize| {
            let bytes = count.checked_mul(buffer.dtype().map_or(1, DType::bytes));
            bytes.filter(|&bytes| bytes % item_bytes == 0).map(|bytes| bytes / item_bytes)
        };
        counts.iter().map(items).collect::<Option<_>>().ok_or_else(|| not_whole("counts", item_bytes))
    }
}

fn not_whole(name: &str, item_bytes: NonZeroUsize) -> Error {
    Error::invalid(format!("`{name}` does not divide into the op's items of {item_bytes} bytes"))
}
