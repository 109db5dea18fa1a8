//! The `allhands` program.

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    let mut args = env::args_os();
    let name = args.next().unwrap_or_default();
    let program = env::current_exe().map_or(name, Into::into);
    allhands_cli::main(args.collect(), vec![program]).into()
}
