//! The `pipe` command.

mod arguments;
mod commands;
mod console;
mod progress;
mod slurm;

use std::process::ExitCode;

use clap::Parser;

/// glibc's keeps what one step has freed beside the large matrices of the next, which no plan predicts.
#[cfg(feature = "mimalloc")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let command = arguments::Command::parse();
    match commands::execute(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => console::fail(&failure),
    }
}
