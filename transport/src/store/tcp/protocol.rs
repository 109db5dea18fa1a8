//! What a TCP store's client and server say after the handshake, as pure functions of bytes.
//!
//! The client sends a request and reads its reply before it sends another. Numbers are little-endian.
//!
//! ```text
//! request: operation u8, patience in ms u32, key length u32, value length u32, key, value
//! reply:   status u8, value length u32, value
//! ```

use bytes::{Buf, BufMut};

use crate::store::{MAX_KEY_BYTES, MAX_VALUE_BYTES};

const REQUEST_HEADER_BYTES: usize = 13;
/// The length of a reply before its value.
pub const REPLY_HEADER_BYTES: usize = 5;

/// What a client asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request<'a> {
    /// What to do with the key.
    pub operation: Operation<'a>,
    /// At most [`MAX_KEY_BYTES`] long.
    pub key: &'a str,
}

/// The methods of [`Store`](crate::store::Store).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation<'a> {
    /// Answered with [`Status::Empty`].
    Set(&'a [u8]),
    /// Answered with the value that then stands.
    SetIfAbsent(&'a [u8]),
    /// Answered with the value as soon as there is one, or with [`Status::Empty`] when the time is up.
    Get {
        /// How long the server may hold the request.
        patience_ms: u32,
    },
}

/// The outcome of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// There is no value to return.
    Empty = 0,
    /// A value follows.
    Value = 1,
    /// The store has no room for the value.
    Full = 2,
}

/// Bytes that no client or server of this protocol sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed store message: {0}")]
pub struct Malformed(pub(super) &'static str);

impl<'a> Request<'a> {
    /// Reads the request at the start of `bytes` and says how long it is, or returns `None` if it is not all there.
    /// A bad header is refused before the rest has come.
    pub fn parse(bytes: &'a [u8]) -> Result<Option<(Self, usize)>, Malformed> {
        let Some((mut header, body)) = bytes.split_at_checked(REQUEST_HEADER_BYTES) else { return Ok(None) };
        let (code, patience_ms) = (header.get_u8(), header.get_u32_le());
        let (key_bytes, value_bytes) = (header.get_u32_le() as usize, header.get_u32_le() as usize);
        if !matches!((code, patience_ms, value_bytes), (0 | 1, 0, _) | (2, _, 0)) {
            return Err(Malformed("unknown operation"));
        }
        if key_bytes > MAX_KEY_BYTES || value_bytes > MAX_VALUE_BYTES {
            return Err(Malformed("key or value over the limit"));
        }
        let Some(body) = body.get(..key_bytes + value_bytes) else { return Ok(None) };
        let (key, value) = body.split_at(key_bytes);
        let key = str::from_utf8(key).map_err(|_| Malformed("key is not UTF-8"))?;
        let operation = match code {
            0 => Operation::Set(value),
            1 => Operation::SetIfAbsent(value),
            _ => Operation::Get { patience_ms },
        };
        Ok(Some((Self { operation, key }, REQUEST_HEADER_BYTES + body.len())))
    }

    /// The bytes of a request whose key and value are within the limits.
    pub fn encode(&self) -> Vec<u8> {
        let (code, patience_ms, value) = match self.operation {
            Operation::Set(value) => (0, 0, value),
            Operation::SetIfAbsent(value) => (1, 0, value),
            Operation::Get { patience_ms } => (2, patience_ms, &[][..]),
        };
        let mut bytes = Vec::with_capacity(REQUEST_HEADER_BYTES + self.key.len() + value.len());
        bytes.put_u8(code);
        bytes.put_u32_le(patience_ms);
        bytes.put_u32_le(self.key.len() as u32);
        bytes.put_u32_le(value.len() as u32);
        bytes.put_slice(self.key.as_bytes());
        bytes.put_slice(value);
        bytes
    }
}

/// Reads the status of a reply and the length of its value.
pub fn parse_reply_header(header: [u8; REPLY_HEADER_BYTES]) -> Result<(Status, usize), Malformed> {
    let [code, length @ ..] = header;
    match (code, u32::from_le_bytes(length) as usize) {
        (0, 0) => Ok((Status::Empty, 0)),
        (1, length @ ..=MAX_VALUE_BYTES) => Ok((Status::Value, length)),
        (2, 0) => Ok((Status::Full, 0)),
        _ => Err(Malformed("unknown reply")),
    }
}

/// The start of a reply with a value of `value_bytes`.
pub fn encode_reply_header(status: Status, value_bytes: usize) -> [u8; REPLY_HEADER_BYTES] {
    let mut header = [status as u8; REPLY_HEADER_BYTES];
    header[1..].copy_from_slice(&(value_bytes as u32).to_le_bytes());
    header
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn requests_are_read_back_once_complete(key in vec(any::<char>(), 0..9), value: Vec<u8>, patience_ms: u32) {
            let key = &String::from_iter(key);
            for operation in [Operation::Set(&value), Operation::SetIfAbsent(&value), Operation::Get { patience_ms }] {
                let bytes = Request { operation, key }.encode();
                prop_assert_eq!(Request::parse(&bytes), Ok(Some((Request { operation, key }, bytes.len()))));
                prop_assert!((0..bytes.len()).all(|cut| Request::parse(&bytes[..cut]) == Ok(None)));
            }
        }

        #[test]
        fn whatever_parses_has_one_encoding(bytes in vec(prop_oneof![12 => Just(0), 3 => 0..4u8, 1 => any::<u8>()], 0..40)) {
            if let Ok(Some((request, length))) = Request::parse(&bytes) {
                prop_assert_eq!(request.encode(), &bytes[..length]);
            }
        }
    }

    #[test]
    fn lengths_over_the_limit_are_refused_from_the_header_alone() {
        for (key_bytes, value_bytes) in [(MAX_KEY_BYTES as u32 + 1, 0), (0, MAX_VALUE_BYTES as u32 + 1), (!0, !0)] {
            let header = [&[0; 5][..], &key_bytes.to_le_bytes(), &value_bytes.to_le_bytes()].concat();
            assert!(Request::parse(&header).is_err());
        }
        assert!(parse_reply_header(encode_reply_header(Status::Value, MAX_VALUE_BYTES + 1)).is_err());
    }
}
