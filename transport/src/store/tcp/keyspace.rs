//! The server's keys and waiting clients, with no socket and no clock.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::{Duration, Instant};

use bytes::Bytes;
use mio::Token;

use super::protocol::{Operation, Request, Status};

/// What an entry costs beyond its key and value, so that tiny ones fill the store too.
const ENTRY_OVERHEAD_BYTES: usize = 128;

#[derive(Debug, PartialEq)]
pub(super) struct Reply {
    pub client: Token,
    pub status: Status,
    pub value: Bytes,
}

#[derive(Default)]
pub(super) struct Keyspace {
    values: HashMap<String, Bytes>,
    free_bytes: usize,
    // Three indexes of the same waits.
    waits: HashMap<Token, (String, Instant)>,
    waits_by_key: HashMap<String, HashSet<Token>>,
    waits_by_deadline: BTreeSet<(Instant, Token)>,
    replies: Vec<Reply>,
}

impl Keyspace {
    pub fn new(capacity_bytes: usize) -> Self {
        Self { free_bytes: capacity_bytes, ..Self::default() }
    }

    /// Takes a request from a client that has no other outstanding. It gets one reply, now or later.
    pub fn handle(&mut self, client: Token, Request { operation, key }: Request, now: Instant) {
        let (status, value) = match (operation, self.values.get(key).cloned()) {
            (Operation::SetIfAbsent(_) | Operation::Get { .. }, Some(value)) => (Status::Value, value),
            (Operation::Get { patience_ms: 0 }, None) => (Status::Empty, Bytes::new()),
            (Operation::Get { patience_ms }, None) => {
                return self.start_wait(client, key, now + Duration::from_millis(patience_ms.into()));
            }
            (Operation::Set(value), _) => {
                (self.insert(key, value).map_or(Status::Full, |_| Status::Empty), Bytes::new())
            }
            (Operation::SetIfAbsent(value), None) => {
                self.insert(key, value).map_or((Status::Full, Bytes::new()), |value| (Status::Value, value))
            }
        };
        self.replies.push(Reply { client, status, value });
    }

    /// Ends the waits whose time is up.
    pub fn expire(&mut self, now: Instant) {
        while let Some(&(deadline, client)) = self.waits_by_deadline.first()
            && deadline <= now
        {
            self.end_wait(client);
            self.replies.push(Reply { client, status: Status::Empty, value: Bytes::new() });
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.waits_by_deadline.first().map(|&(deadline, _)| deadline)
    }

    pub fn next_reply(&mut self) -> Option<Reply> {
        self.replies.pop()
    }

    /// Forgets what `client` waits for, if anything.
    pub fn end_wait(&mut self, client: Token) {
        let Some((key, deadline)) = self.waits.remove(&client) else { return };
        self.waits_by_deadline.remove(&(deadline, client));
        if let Some(clients) = self.waits_by_key.get_mut(&key) {
            clients.remove(&client);
            if clients.is_empty() {
                self.waits_by_key.remove(&key);
            }
        }
    }

    fn start_wait(&mut self, client: Token, key: &str, deadline: Instant) {
        self.waits.insert(client, (key.to_owned(), deadline));
        self.waits_by_key.entry(key.to_owned()).or_default().insert(client);
        self.waits_by_deadline.insert((deadline, client));
    }

    /// Returns the stored value, or `None` if there is no room for it.
    fn insert(&mut self, key: &str, value: &[u8]) -> Option<Bytes> {
        let cost = |value: &[u8]| key.len() + value.len() + ENTRY_OVERHEAD_BYTES;
        let freed = self.values.get(key).map_or(0, |old| cost(old));
        self.free_bytes = (self.free_bytes + freed).checked_sub(cost(value))?;
        let value = Bytes::copy_from_slice(value);
        self.values.insert(key.to_owned(), value.clone());
        for client in self.waits_by_key.remove(key).unwrap_or_default() {
            self.end_wait(client);
            self.replies.push(Reply { client, status: Status::Value, value: value.clone() });
        }
        Some(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replies(keyspace: &mut Keyspace) -> Vec<(usize, Status)> {
        let mut replies: Vec<_> = std::iter::from_fn(|| keyspace.next_reply()).collect();
        replies.sort_by_key(|reply| reply.client);
        replies.into_iter().map(|reply| (reply.client.0, reply.status)).collect()
    }

    #[test]
    fn a_wait_ends_once_by_time_by_value_or_by_leaving() {
        let (mut keyspace, now) = (Keyspace::new(1000), Instant::now());
        for (client, patience_ms) in [(1, 10), (2, 20), (3, 30)] {
            keyspace.handle(Token(client), Request { operation: Operation::Get { patience_ms }, key: "k" }, now);
        }
        assert_eq!(keyspace.next_deadline(), Some(now + Duration::from_millis(10)));
        keyspace.expire(now + Duration::from_millis(15));
        assert_eq!(replies(&mut keyspace), [(1, Status::Empty)]);

        keyspace.end_wait(Token(2));
        keyspace.handle(Token(4), Request { operation: Operation::Set(b"v"), key: "k" }, now);
        assert_eq!(replies(&mut keyspace), [(3, Status::Value), (4, Status::Empty)]);
        assert!(keyspace.waits.is_empty() && keyspace.waits_by_key.is_empty() && keyspace.next_deadline().is_none());
    }

    #[test]
    fn a_full_store_refuses_growth_but_takes_replacements() {
        let mut keyspace = Keyspace::new(1000);
        let mut set = |key, length| {
            keyspace.handle(Token(1), Request { operation: Operation::Set(&vec![0; length]), key }, Instant::now());
            keyspace.next_reply().unwrap().status
        };
        let statuses = [set("a", 800), set("b", 0), set("a", 900), set("a", 100), set("b", 600)];
        assert_eq!(statuses, [Status::Empty, Status::Full, Status::Full, Status::Empty, Status::Empty]);
    }
}
