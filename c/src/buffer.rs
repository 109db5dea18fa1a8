//! Buffers and their types.

use std::ffi::{c_int, c_void};
use std::ptr;

use allhands::{DType, Place, RawBuffer};

use crate::error::{Error, Result};

/// The type of a buffer's elements. Data that is no numbers goes as `ALLHANDS_U8`.
pub type allhands_dtype = c_int;

/// IEEE half precision.
pub const ALLHANDS_F16: allhands_dtype = 1;
/// bfloat16.
pub const ALLHANDS_BF16: allhands_dtype = 2;
/// `float`.
pub const ALLHANDS_F32: allhands_dtype = 3;
/// `double`.
pub const ALLHANDS_F64: allhands_dtype = 4;
/// `int8_t`.
pub const ALLHANDS_I8: allhands_dtype = 5;
/// `int16_t`.
pub const ALLHANDS_I16: allhands_dtype = 6;
/// `int32_t`.
pub const ALLHANDS_I32: allhands_dtype = 7;
/// `int64_t`.
pub const ALLHANDS_I64: allhands_dtype = 8;
/// `uint8_t`.
pub const ALLHANDS_U8: allhands_dtype = 9;
/// `uint16_t`.
pub const ALLHANDS_U16: allhands_dtype = 10;
/// `uint32_t`.
pub const ALLHANDS_U32: allhands_dtype = 11;
/// `uint64_t`.
pub const ALLHANDS_U64: allhands_dtype = 12;

/// Some memory of the caller's, as `allhands_host` or `allhands_cuda` describes it. An output's must be writable.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct allhands_buffer {
    /// The first element, which need not be aligned.
    pub data: *const c_void,
    /// The number of elements.
    pub count: usize,
    /// Their type.
    pub dtype: allhands_dtype,
    /// Whether they are on a CUDA device. If not, the fields below are ignored.
    pub is_cuda: bool,
    /// The device's ordinal.
    pub device: c_int,
    /// The `cudaStream_t` whose earlier work the call must see.
    pub stream: *mut c_void,
}

/// Describes memory of the host.
/// cbindgen:prefix=ALLHANDS_UNREAD_
#[unsafe(no_mangle)]
pub extern "C" fn allhands_host(data: *const c_void, count: usize, dtype: allhands_dtype) -> allhands_buffer {
    allhands_buffer { data, count, dtype, is_cuda: false, device: 0, stream: ptr::null_mut() }
}

/// Describes memory in a CUDA device's primary context, which is the one that the CUDA runtime uses.
#[unsafe(no_mangle)]
pub extern "C" fn allhands_cuda(
    data: *const c_void,
    count: usize,
    dtype: allhands_dtype,
    device: c_int,
    stream: *mut c_void,
) -> allhands_buffer {
    allhands_buffer { data, count, dtype, is_cuda: true, device, stream }
}

impl allhands_buffer {
    /// The memory must stay as [`RawBuffer::new`] requires, for as long as the result lives.
    pub(crate) unsafe fn to_raw(self, name: &str) -> Result<RawBuffer> {
        let refuse = |reason: String| Error::invalid(format!("`{name}`: {reason}"));
        let place = match (self.is_cuda, usize::try_from(self.device)) {
            (false, _) => Place::Host,
            (true, Ok(device)) => Place::cuda(device, self.stream.expose_provenance()),
            (true, Err(_)) => return Err(refuse(format!("{} is no device", self.device))),
        };
        let dtype = self.dtype().ok_or_else(|| refuse(format!("{} is no dtype", self.dtype)))?;
        // SAFETY: the caller's promise.
        unsafe { RawBuffer::new(&[(self.data.cast_mut().cast(), self.count)], dtype, place, ()) }
            .map_err(|error| refuse(error.to_string()))
    }

    /// A buffer of this one's type with no elements.
    pub(crate) fn emptied(self) -> Self {
        allhands_host(ptr::null(), 0, self.dtype)
    }

    pub(crate) fn dtype(self) -> Option<DType> {
        Some(match self.dtype {
            ALLHANDS_F16 => DType::F16,
            ALLHANDS_BF16 => DType::Bf16,
            ALLHANDS_F32 => DType::F32,
            ALLHANDS_F64 => DType::F64,
            ALLHANDS_I8 => DType::I8,
            ALLHANDS_I16 => DType::I16,
            ALLHANDS_I32 => DType::I32,
            ALLHANDS_I64 => DType::I64,
            ALLHANDS_U8 => DType::U8,
            ALLHANDS_U16 => DType::U16,
            ALLHANDS_U32 => DType::U32,
            ALLHANDS_U64 => DType::U64,
            _ => return None,
        })
    }
}
