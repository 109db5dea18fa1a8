//! Mutual TLS 1.3 on rustls.
//!
//! A certificate shows that its holder belongs to the cluster, so it is checked against the authority and not against
//! a host name: ranks are dialled by address, and the handshake inside the session says which rank answered.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::Ipv4Addr;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection,
};

use super::certificates::{AnyName, check_own_chain, read_certificates, unusable};
use super::options::TlsFiles;

/// The most ciphertext that a session holds for a full socket.
const SEND_BUFFER_BYTES: usize = 128 << 10;

/// A rank's certificate and authorities, ready for both roles.
#[derive(Clone)]
pub struct Config {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl Config {
    pub fn load(files: &TlsFiles) -> io::Result<Self> {
        let chain = read_certificates("certificate", &files.certificate)?;
        check_own_chain(&chain).map_err(|why| unusable("certificate", &files.certificate, why))?;
        let key = PrivateKeyDer::from_pem_file(&files.key).map_err(|error| unusable("key", &files.key, error))?;
        let mut roots = RootCertStore::empty();
        for authority in read_certificates("authority", &files.authority)? {
            roots.add(authority).map_err(|error| unusable("authority", &files.authority, error))?;
        }
        let roots = Arc::new(roots);
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds far faster than aws-lc")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mismatch = |error| {
            unusable("key", &files.key, format_args!("{error}, with the certificate {}", files.certificate.display()))
        };

        let verifier = AnyName { roots: roots.clone(), algorithms: provider.signature_verification_algorithms };
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_client_auth_cert(chain.clone(), key.clone_key())
            .map_err(mismatch)?;
        client.resumption = Resumption::disabled();

        let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider.clone())
            .build()
            .map_err(|error| unusable("authority", &files.authority, error))?;
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)
            .map_err(mismatch)?;
        server.send_tls13_tickets = 0;
        Ok(Self { client: Arc::new(client), server: Arc::new(server) })
    }

    pub fn session(&self, dialler: bool) -> io::Result<Session> {
        let mut tls: rustls::Connection = if dialler {
            let unused_name = ServerName::from(Ipv4Addr::UNSPECIFIED);
            ClientConnection::new(self.client.clone(), unused_name).map_err(failed)?.into()
        } else {
            ServerConnection::new(self.server.clone()).map_err(failed)?.into()
        };
        tls.set_buffer_limit(Some(SEND_BUFFER_BYTES));
        Ok(Session { tls: Box::new(tls), record: Some(Record::default()), read_error: None })
    }
}

/// The TLS state of one connection. The socket is lent to each call.
///
/// It sends no `close_notify` and expects none: the frames above have their own goodbye.
#[derive(Debug)]
pub struct Session {
    tls: Box<rustls::Connection>,
    /// Present while reads must stop at the end of each record.
    record: Option<Record>,
    /// An error met after part of a read had succeeded, kept for the next one.
    read_error: Option<io::Error>,
}

impl Session {
    /// Works on the TLS handshake. Once it is done, gives keying material that only the two ends know.
    pub fn establish(&mut self, socket: &mut (impl Read + Write)) -> io::Result<[u8; 32]> {
        self.flush(socket)?;
        while self.tls.is_handshaking() {
            let received = self.receive(socket);
            // After an error this sends the alert that tells the peer why.
            let flushed = self.flush(socket);
            if received? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            flushed?;
        }
        self.tls.export_keying_material([0; 32], b"EXPORTER-allhands-handshake", None).map_err(failed)
    }

    /// Lets reads run past the current record. Until then, what follows the handshake stays in the socket, where it
    /// will wake the connection's next owner.
    pub fn allow_read_ahead(&mut self) {
        self.record = None;
    }

    /// Reads until the buffers are full or the socket is empty.
    pub fn read(&mut self, socket: &mut impl Read, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        if let Some(error) = self.read_error.take() {
            return Err(error);
        }
        let mut total = 0;
        for buffer in buffers {
            let mut filled = 0;
            while filled < buffer.len() {
                match self.read_some(socket, &mut buffer[filled..]) {
                    Ok(0) => return Ok(total),
                    Ok(bytes) => (filled, total) = (filled + bytes, total + bytes),
                    Err(error) if total == 0 => return Err(error),
                    Err(error) => {
                        self.read_error = (error.kind() != ErrorKind::WouldBlock).then_some(error);
                        return Ok(total);
                    }
                }
            }
        }
        Ok(total)
    }

    /// Writes until everything is taken or the socket is full.
    pub fn write(&mut self, socket: &mut impl Write, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut total = 0;
        'slices: for slice in slices {
            let mut rest = &slice[..];
            loop {
                let bytes = self.tls.writer().write(rest)?;
                (rest, total) = (&rest[bytes..], total + bytes);
                if rest.is_empty() {
                    continue 'slices;
                }
                match self.flush(socket) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock && total > 0 => return Ok(total),
                    flushed => flushed?,
                }
            }
        }
        match self.flush(socket) {
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
            _ => Ok(total),
        }
    }

    pub fn flush(&mut self, socket: &mut impl Write) -> io::Result<()> {
        while self.tls.wants_write() {
            self.tls.write_tls(socket)?;
        }
        Ok(())
    }

    fn read_some(&mut self, socket: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.tls.reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.receive(socket)?,
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(0),
                read => return read,
            };
        }
    }

    fn receive(&mut self, socket: &mut impl Read) -> io::Result<usize> {
        let bytes = match &mut self.record {
            Some(record) => self.tls.read_tls(&mut WithinRecord { socket, record })?,
            None => self.tls.read_tls(socket)?,
        };
        self.tls.process_new_packets().map_err(failed)?;
        Ok(bytes)
    }
}

/// How far the current TLS record has been read. Its header ends with the length of its body.
#[derive(Debug, Default)]
struct Record {
    header: [u8; 5],
    header_bytes: usize,
    body_bytes_left: usize,
}

struct WithinRecord<'a, R> {
    socket: &'a mut R,
    record: &'a mut Record,
}

impl<R: Read> Read for WithinRecord<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Record { header, header_bytes, body_bytes_left } = self.record;
        if *body_bytes_left > 0 {
            let bytes = self.socket.take(*body_bytes_left as u64).read(buffer)?;
            *body_bytes_left -= bytes;
            return Ok(bytes);
        }
        let bytes = self.socket.take((header.len() - *header_bytes) as u64).read(buffer)?;
        header[*header_bytes..][..bytes].copy_from_slice(&buffer[..bytes]);
        *header_bytes += bytes;
        if *header_bytes == header.len() {
            (*header_bytes, *body_bytes_left) = (0, u16::from_be_bytes([header[3], header[4]]).into());
        }
        Ok(bytes)
    }
}

fn failed(error: rustls::Error) -> io::Error {
    use AlertDescription::{DecryptError, UnknownCA};
    use CertificateError::{BadSignature, UnknownIssuer};
    let advice = match error {
        rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature) => {
            "; its certificate is not signed by an authority in this rank's ALLHANDS_TLS_AUTHORITY"
        }
        rustls::Error::AlertReceived(UnknownCA | DecryptError) => {
            "; this rank's certificate is not signed by an authority in the other end's ALLHANDS_TLS_AUTHORITY"
        }
        _ => "",
    };
    io::Error::new(ErrorKind::PermissionDenied, format!("TLS failed: {error}{advice}"))
}
