//! Any bytes to the TCP store's two parsers. What they accept is within the limits and has one encoding, and how the
//! bytes were cut on the way changes nothing.
#![no_main]

use allhands_transport::store::protocol::{Operation, Request, encode_reply_header, parse_reply_header};
use allhands_transport::store::{MAX_KEY_BYTES, MAX_VALUE_BYTES};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(&header) = bytes.first_chunk()
        && let Ok((status, value_bytes)) = parse_reply_header(header)
    {
        assert!(value_bytes <= MAX_VALUE_BYTES);
        assert_eq!(encode_reply_header(status, value_bytes), header);
    }

    let mut rest = bytes;
    loop {
        let outcome = Request::parse(rest);
        let mut earlier = (0..rest.len()).map(|cut| (cut, Request::parse(&rest[..cut])));
        let (decided_bytes, first) = earlier.find(|(_, early)| *early != Ok(None)).unwrap_or((rest.len(), outcome));
        assert_eq!(first, outcome);
        let Ok(Some((request, length))) = outcome else { return };
        assert_eq!(length, decided_bytes);
        assert!(request.key.len() <= MAX_KEY_BYTES);
        if let Operation::Set(value) | Operation::SetIfAbsent(value) = request.operation {
            assert!(value.len() <= MAX_VALUE_BYTES);
        }
        assert_eq!(request.encode(), rest[..length]);
        rest = &rest[length..];
    }
});
