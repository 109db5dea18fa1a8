//! The process of one rank, which runs the steps that a test sends it.

use std::io::{BufRead, BufReader, Write};
use std::ops::Deref;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::SystemTime;

use allhands::{Elastic, Group, Result, Started};
use serde::{Deserialize, Serialize};

/// Set in the environment of a rank.
pub const MARK: &str = "ALLHANDS_TEST_IS_RANK";

/// Code that a test has a rank run. It can capture nothing, and fails the test by panicking.
pub type Step = fn(&mut Rank) -> Result<()>;

/// What a rank keeps from step to step. It stands for its group.
#[derive(Default)]
pub struct Rank {
    pub group: Option<Group>,
    pub elastic: Option<Elastic>,
    pub subgroups: Vec<Group>,
    /// Comes with each step, and goes back with its reply.
    pub number: usize,
    started: Vec<Box<dyn FnOnce() -> Result<()>>>,
}

#[derive(Serialize, Deserialize)]
pub struct Order {
    /// The distance from [`serve`] to the step, which is the same in every process of this binary.
    offset: usize,
    number: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reply {
    pub failure: Option<Failure>,
    pub number: usize,
    pub at: SystemTime,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    pub kind: String,
    pub ranks: Vec<usize>,
    pub text: String,
}

impl Rank {
    pub fn connect(&mut self) -> Result<()> {
        self.group = Some(Group::from_env()?);
        Ok(())
    }

    pub fn close(&mut self) -> Result<()> {
        self.group.take().unwrap().close()
    }

    /// Keeps a call for [`wait_for_all`](Self::wait_for_all).
    pub fn keep<B: Send + 'static, T: 'static>(&mut self, start: impl FnOnce(&Group) -> Started<B, T>) -> Result<()> {
        let work = start(self)?;
        self.started.push(Box::new(|| Ok(work.wait().map(drop)?)));
        Ok(())
    }

    /// Waits for the kept calls, which must all succeed or all blame the same ranks.
    pub fn wait_for_all(&mut self) -> Result<()> {
        let mut results: Vec<_> = self.started.drain(..).map(|wait| wait()).collect();
        let blame = |result: &Result<()>| result.as_ref().err().map(|error| (error.kind(), error.ranks().to_vec()));
        assert!(results.iter().all(|result| blame(result) == blame(&results[0])), "{results:#?}");
        results.swap_remove(0)
    }
}

impl Deref for Rank {
    type Target = Group;

    fn deref(&self) -> &Group {
        self.group.as_ref().expect("the rank has no group")
    }
}

impl Order {
    pub fn new(step: Step, number: usize) -> Self {
        Self { offset: (step as usize).wrapping_sub(serve as fn() as usize), number }
    }

    fn step(&self) -> Step {
        let address = (serve as fn() as *const ()).wrapping_byte_add(self.offset);
        // SAFETY: the offset was taken from a `Step` in the same binary.
        unsafe { std::mem::transmute::<*const (), Step>(address) }
    }
}

#[test]
#[ignore = "where the ranks of the other tests start"]
fn serve() {
    if std::env::var_os(MARK).is_none() {
        return;
    }
    #[cfg(feature = "log")]
    allhands::log_from_env().unwrap();
    let test = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    let mut rank = Rank::default();
    for line in BufReader::new(&test).lines() {
        let order: Order = serde_json::from_str(&line.unwrap()).unwrap();
        rank.number = order.number;
        let failure = order.step()(&mut rank).err().map(|error| Failure {
            kind: format!("{:?}", error.kind()),
            ranks: error.ranks().into(),
            text: error.to_string(),
        });
        let reply = serde_json::to_string(&Reply { failure, number: rank.number, at: SystemTime::now() }).unwrap();
        (&test).write_all(format!("{reply}\n").as_bytes()).unwrap();
    }
}
