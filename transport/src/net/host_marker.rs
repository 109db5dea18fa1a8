//! Finds out which ranks really are on this host.
//!
//! What a system says of itself does not settle that: virtual machines restored from one snapshot have the same boot
//! id, and often the same name and addresses too. Abstract Unix sockets do, since a name that one process binds can be
//! seen exactly by those in the same kernel and network namespace. The first rank of a host to bind a name that all
//! ranks know becomes the host's **representative**, and binds a second name that has its rank in it. The others find
//! that one by trying each rank's.

use std::io::{self, ErrorKind};
use std::thread;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use crate::fork::Guarded;
use crate::os;

/// How long a representative may take between binding its two names.
const PATIENCE: Duration = Duration::from_secs(5);

/// One rank's finding. It must be kept until every rank has made its own.
pub struct HostMarker {
    /// The same on the ranks of one host, and different between hosts. `None` if the system cannot tell.
    pub representative: Option<usize>,
    _names: Vec<Guarded<Socket>>,
}

impl HostMarker {
    /// Finds the representative of `rank`, which is one of `size`. All of them give the same random `nonce`.
    pub fn find(nonce: u64, rank: usize, size: usize) -> Self {
        Self::try_find(nonce, rank, size).unwrap_or_else(|error| {
            tracing::debug!(%error, "cannot mark this host; its boot id alone will tell it from others");
            Self { representative: None, _names: Vec::new() }
        })
    }

    fn try_find(nonce: u64, rank: usize, size: usize) -> io::Result<Self> {
        let new_socket = || Socket::new(Domain::UNIX, Type::DGRAM, None).map(Guarded::new);
        let common_name = os::abstract_address(&format!("allhands-host-{nonce:016x}"))?;
        let name_of = |rank: usize| os::abstract_address(&format!("allhands-host-{nonce:016x}-{rank}"));
        let (socket, start) = (new_socket()?, Instant::now());
        while start.elapsed() < PATIENCE {
            match socket.bind(&common_name) {
                Ok(()) => {
                    let own = new_socket()?;
                    own.bind(&name_of(rank)?)?;
                    return Ok(Self { representative: Some(rank), _names: vec![socket, own] });
                }
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                Err(error) => return Err(error),
            }
            // Launchers give a host neighbouring ranks, so look outwards from this one.
            let nearest_first = (0..size).flat_map(|distance| [rank.checked_sub(distance), Some(rank + distance + 1)]);
            for other in nearest_first.flatten().filter(|&other| other < size) {
                // Connecting a datagram socket sends nothing, and fails unless the name is bound.
                match socket.connect(&name_of(other)?) {
                    Ok(()) => return Ok(Self { representative: Some(other), _names: Vec::new() }),
                    Err(error) if error.kind() == ErrorKind::ConnectionRefused => {}
                    Err(error) => return Err(error),
                }
            }
            thread::sleep(Duration::from_micros(200).max(start.elapsed() / 4));
        }
        Err(ErrorKind::TimedOut.into())
    }
}
