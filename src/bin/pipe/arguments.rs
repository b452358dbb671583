//! The command line.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, Parser};
use quantpipe::{Error, Options, Recipe, Shard};

/// Turns a TOML recipe into quantized GGUF and MNN models.
#[derive(Parser)]
#[command(name = "pipe", version)]
pub enum Command {
    /// Run a recipe, and write its outputs and its lock
    Run(Run),
    /// Check recipes without opening any model
    Check {
        /// The recipes
        #[arg(required = true, value_name = "RECIPE")]
        recipes: Vec<PathBuf>,
    },
    /// Show each tensor's type and each output's size, from the headers alone
    Plan(Plan),
    /// Check the files beside a lock against it
    Verify(Verify),
    /// Describe a model, an importance matrix or a lock
    Inspect {
        /// The file, or a checkpoint's folder
        file: PathBuf,
        /// Print the description as JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a commented recipe that suits a model
    Init {
        #[arg(help = "A model's file or folder, or hf:owner/name[@revision][/file]")]
        source: String,
    },
    /// Run a recipe on Slurm, as a job array and a job that assembles its work
    Submit(Submit),
    /// Print the JSON schema of recipes
    Schema,
    /// Print a shell's completions
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// The arguments that say which outputs to make.
#[derive(Args)]
pub struct Job {
    /// The recipe
    pub recipe: PathBuf,
    /// Give one of the recipe's [vars] another value
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    pub set: Vec<(String, String)>,
    /// The folder of the outputs
    #[arg(long, value_name = "DIR", default_value = "dist")]
    pub out: PathBuf,
    /// Run only this stage and what it needs
    #[arg(long, value_name = "STAGE")]
    pub only: Vec<String>,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub job: Job,
    /// Print the summary as JSON
    #[arg(long)]
    pub json: bool,
    /// Compute on this many threads [default: all cores]
    #[arg(long, value_name = "N", value_parser = threads)]
    pub threads: Option<NonZeroUsize>,
    /// Show no progress, warnings or summary
    #[arg(long, short)]
    pub quiet: bool,
    /// Fail unless the inputs and outputs match the lock
    #[arg(long)]
    pub locked: bool,
    /// Do share I of N, for a plain run to assemble
    #[arg(long, value_name = "I/N")]
    pub shard: Option<Shard>,
}

#[derive(Args)]
pub struct Plan {
    #[command(flatten)]
    pub job: Job,
    /// Print the plan as JSON
    #[arg(long)]
    pub json: bool,
    /// Print the stages and the passes as a Mermaid flowchart
    #[arg(long, conflicts_with = "json")]
    pub graph: bool,
}

#[derive(Args)]
pub struct Verify {
    /// The lock
    pub lock: PathBuf,
    /// Also run the lock's recipe again, and compare
    #[arg(long)]
    pub rebuild: bool,
    /// An input that has moved, known by its hash
    #[arg(long, value_name = "FILE", requires = "rebuild")]
    pub input: Vec<PathBuf>,
    /// Compute on this many threads [default: all cores]
    #[arg(long, value_name = "N", value_parser = threads)]
    pub threads: Option<NonZeroUsize>,
}

#[derive(Args)]
pub struct Submit {
    #[command(flatten)]
    pub job: Job,
    /// The number of tasks in the array
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub jobs: u32,
    /// Fail unless the inputs and outputs match the lock
    #[arg(long)]
    pub locked: bool,
    /// Passed to sbatch, for both jobs
    #[arg(last = true, value_name = "SBATCH_ARGS")]
    pub sbatch: Vec<OsString>,
}

impl Job {
    pub fn recipe(&self) -> Result<Recipe, Error> {
        Recipe::read_with(&self.recipe, &self.set)
    }

    pub fn options(&self) -> Options {
        self.only.iter().fold(Options::new(&self.out), Options::only)
    }
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

fn threads(text: &str) -> Result<NonZeroUsize, &'static str> {
    let count = text.parse::<NonZeroUsize>().ok().filter(|count| count.get() <= 4096);
    count.ok_or("write a number from 1 to 4096")
}
