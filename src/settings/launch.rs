//! Reads this process's place in a job from the variables that its launcher set.

use super::Environment;
use super::parse::{DEFAULT_PORT, parse_count, parse_host_and_port, parse_port, parse_switch};

/// What a launcher says about this process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Launch {
    pub rank: usize,
    pub size: usize,
    /// Where rank 0 serves the store. It is missing only if none is needed: for a single rank, or when
    /// `ALLHANDS_STORE` names a store.
    pub address: Option<(String, u16)>,
    /// Whether that port already holds torch's own store.
    pub torch_store: bool,
    /// The same on every rank, and different from other runs' as far as the launcher tells them apart. May be empty.
    pub run: String,
    /// Whether it is to join a running job. Its rank and size then mean nothing, and it needs no launcher.
    pub is_newcomer: bool,
}

impl Launch {
    /// `None` if no launcher started this process.
    pub fn from_env() -> Result<Option<Self>, String> {
        Self::read(&Environment::of_process())
    }

    pub(super) fn read(environment: &Environment) -> Result<Option<Self>, String> {
        let is_newcomer = environment.parse("ALLHANDS_JOIN", parse_switch)?.unwrap_or(false);
        let (launcher, (rank, size)) = match Launcher::detect(environment)? {
            Some(launcher) => (launcher, launcher.rank_and_size(environment)?),
            None if is_newcomer => (Launcher::Torch, (0, 1)),
            None => return Ok(None),
        };
        let is_local = launcher.is_local(environment, size);
        let run = launcher.run(environment, is_local)?;

        let given = match environment.parse("ALLHANDS_ADDR", parse_host_and_port)? {
            Some(address) => Some(address),
            None => environment.parse("MASTER_ADDR", parse_host_and_port)?,
        };
        let (host, port) = match given {
            Some(address) => address,
            None if size == 1 || environment.has("ALLHANDS_STORE") => {
                return Ok(Some(Self { rank, size, address: None, torch_store: false, run, is_newcomer }));
            }
            None if is_local => ("127.0.0.1".to_owned(), None),
            None => (launcher.first_host(environment)?, None),
        };
        let master_port = environment.parse("MASTER_PORT", parse_port);
        let port = match port {
            Some(port) => port,
            None => master_port.clone()?.unwrap_or_else(|| launcher.port(&run)),
        };
        // torch compares with this exact spelling too.
        let torch_store =
            environment.text("TORCHELASTIC_USE_AGENT_STORE")? == Some("True") && master_port == Ok(Some(port));
        Ok(Some(Self { rank, size, address: Some((host, port)), torch_store, run, is_newcomer }))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Launcher {
    /// torchrun, and whatever else sets its variables.
    Torch,
    OpenMpi,
    Mpich,
    Slurm,
    Kubernetes,
}

impl Launcher {
    /// Innermost first: a launcher that runs under another inherits the outer one's variables.
    const ALL: [Self; 5] = [Self::Torch, Self::OpenMpi, Self::Mpich, Self::Slurm, Self::Kubernetes];

    /// The first launcher that gives a rank and a size. Failing that, one that gives half, so that the error can name
    /// the other half.
    fn detect(environment: &Environment) -> Result<Option<Self>, String> {
        // Batch scripts and the shell of `salloc` have a rank too, but run once. Their steps have reserved numbers.
        const FIRST_RESERVED_STEP: u32 = 0xffff_fff0;
        let step = environment.text("SLURM_STEP_ID")?.and_then(|step| step.parse::<u32>().ok());
        let is_step = step.is_some_and(|step| step < FIRST_RESERVED_STEP);

        let candidates = Self::ALL.into_iter().filter(|launcher| match launcher {
            // `srun --mpi=pmi2` sets MPICH's rank and size as well, and Slurm knows more. Only Hydra counts local ranks.
            Self::Mpich => !is_step || environment.has("MPI_LOCALNRANKS"),
            Self::Slurm => is_step,
            _ => true,
        });
        let given = |launcher: &Self| {
            let (rank, size) = launcher.rank_and_size_names();
            [environment.has(rank), environment.has(size)]
        };
        let whole = candidates.clone().find(|launcher| given(launcher) == [true; 2]);
        Ok(whole.or_else(|| candidates.clone().find(|launcher| given(launcher) != [false; 2])))
    }

    fn rank_and_size(self, environment: &Environment) -> Result<(usize, usize), String> {
        let (rank_name, size_name) = self.rank_and_size_names();
        let rank = require(environment, rank_name, size_name, 0)?;
        let size = require(environment, size_name, rank_name, 1)?;
        if rank >= size {
            return Err(format!(
                "{rank_name} is {rank} and {size_name} is {size}; expected a rank from 0 to {}",
                size - 1
            ));
        }
        Ok((rank, size))
    }

    fn rank_and_size_names(self) -> (&'static str, &'static str) {
        match self {
            Self::Torch => ("RANK", "WORLD_SIZE"),
            Self::OpenMpi => ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
            Self::Mpich => ("PMI_RANK", "PMI_SIZE"),
            Self::Slurm => ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
            // A pod is not told how many completions its job has.
            Self::Kubernetes => ("JOB_COMPLETION_INDEX", "WORLD_SIZE"),
        }
    }

    /// Whether the launcher says that all ranks are on this host.
    fn is_local(self, environment: &Environment, size: usize) -> bool {
        let is = |name, count| environment.parse(name, |text| parse_count(text, 0)) == Ok(Some(count));
        match self {
            Self::Torch => is("LOCAL_WORLD_SIZE", size),
            Self::OpenMpi => is("OMPI_COMM_WORLD_LOCAL_SIZE", size),
            Self::Mpich => is("MPI_LOCALNRANKS", size),
            Self::Slurm => is("SLURM_STEP_NUM_NODES", 1),
            Self::Kubernetes => false,
        }
    }

    fn run(self, environment: &Environment, is_local: bool) -> Result<String, String> {
        let names: &[&str] = match self {
            Self::Torch if is_local => &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
            // Each host's agent counts only the restarts that its own workers caused, so hosts can disagree.
            Self::Torch => &["TORCHELASTIC_RUN_ID"],
            Self::OpenMpi => &["PMIX_NAMESPACE"],
            Self::Slurm => &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
            Self::Mpich | Self::Kubernetes => &[],
        };
        let parts: Result<Vec<_>, _> = names.iter().filter_map(|name| environment.text(name).transpose()).collect();
        Ok(parts?.join("."))
    }

    /// The host of rank 0, or what to set because the launcher does not say.
    fn first_host(self, environment: &Environment) -> Result<String, String> {
        let advice = match self {
            Self::Torch => "set MASTER_ADDR and MASTER_PORT, or ALLHANDS_ADDR, to the host and port of rank 0",
            Self::OpenMpi => "pass `-x ALLHANDS_ADDR=HOST:PORT` to mpirun, with the host of rank 0",
            Self::Mpich => "pass `-genv ALLHANDS_ADDR HOST:PORT` to mpirun, with the host of rank 0",
            Self::Slurm => match environment.parse("SLURM_STEP_NODELIST", first_node)? {
                Some(host) => return Ok(host),
                None => "SLURM_STEP_NODELIST is not set, so set ALLHANDS_ADDR to the host and port of rank 0",
            },
            Self::Kubernetes => {
                "set ALLHANDS_ADDR to JOB-0.SERVICE, the first pod's name in the job's headless service"
            }
        };
        Err(format!("the ranks have no address to meet at: {advice}"))
    }

    /// A port that all ranks of a run agree on, and that jobs which share a host are unlikely to share. It lies below
    /// the default port, and so below Linux's ephemeral ports and Kubernetes' node ports.
    fn port(self, run: &str) -> u16 {
        const FIRST: u16 = 20000;
        if run.is_empty() || self == Self::Torch {
            return DEFAULT_PORT;
        }
        // FNV-1a, because the standard library's hash may differ between two ranks' builds.
        let hash = run.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
        FIRST + (hash % u32::from(DEFAULT_PORT - FIRST)) as u16
    }
}

fn require(environment: &Environment, name: &str, because_of: &str, least: usize) -> Result<usize, String> {
    let count = environment.parse(name, |text| parse_count(text, least))?;
    count.ok_or_else(|| format!("{because_of} is set but {name} is not; a rank needs both"))
}

/// The first name in a Slurm node list: `rack[2-3]-gpu[07,09-12],login` starts with `rack2-gpu07`.
fn first_node(list: &str) -> Result<String, String> {
    let invalid = || format!("{list:?} is not a node list such as gpu[07,09-12]; set ALLHANDS_ADDR instead");
    let mut name = String::new();
    let mut rest = list;
    loop {
        let (literal, after) = rest.split_at(rest.find([',', '[']).unwrap_or(rest.len()));
        name += literal;
        let Some(after) = after.strip_prefix('[') else { break };
        let (ranges, after) = after.split_once(']').ok_or_else(invalid)?;
        name += ranges.split([',', '-']).next().filter(|first| !first.is_empty()).ok_or_else(invalid)?;
        rest = after;
    }
    parse_host_and_port(&name).map(|(host, _)| host).map_err(|_| invalid())
}
