//! Stands in for `tls.rs` in builds without the `tls` feature. Its types have no values, so the branches that would
//! use them compile to nothing.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};

use super::options::TlsFiles;

#[derive(Clone)]
pub enum Config {}

impl Config {
    pub fn load(_: &TlsFiles) -> io::Result<Self> {
        let message = "TLS files were given, but this build of allhands has no TLS; build it with the `tls` feature";
        Err(io::Error::new(io::ErrorKind::Unsupported, message))
    }

    pub fn session(&self, _dialler: bool) -> io::Result<Session> {
        match *self {}
    }
}

#[derive(Debug)]
pub enum Session {}

impl Session {
    pub fn establish(&mut self, _: &mut (impl Read + Write)) -> io::Result<[u8; 32]> {
        match *self {}
    }

    pub fn allow_read_ahead(&mut self) {
        match *self {}
    }

    pub fn read(&mut self, _: &mut impl Read, _: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        match *self {}
    }

    pub fn write(&mut self, _: &mut impl Write, _: &[IoSlice<'_>]) -> io::Result<usize> {
        match *self {}
    }

    pub fn flush(&mut self, _: &mut impl Write) -> io::Result<()> {
        match *self {}
    }
}
