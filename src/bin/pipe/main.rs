//! The `pipe` command.

mod arguments;
mod commands;
mod console;
mod progress;
mod slurm;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    let command = arguments::Command::parse();
    match commands::execute(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => console::fail(&failure),
    }
}
