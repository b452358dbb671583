//! The command line.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::{Args, Parser, Subcommand};
use quantpipe::{Error, Options, Recipe, Shard, Starter};

/// Turns a TOML recipe into quantized GGUF and MNN models.
#[derive(Parser)]
#[command(name = "pipe", version)]
pub enum Command {
    /// Write the best recipe for a model, and run it: a folder that is ready to upload
    Quantize(Quantize),
    /// Run a recipe, and write its outputs and its lock
    Run(Run),
    /// Check recipes without opening any model
    Check {
        /// The recipes
        #[arg(required = true, value_name = "RECIPE")]
        recipes: Vec<PathBuf>,
    },
    /// Show each output's size, and the time, memory and disk of a run, from the headers alone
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
    /// Print the recipe that `quantize` would run
    Init {
        #[command(flatten)]
        wishes: Wishes,
        /// The folder that the recipe is to be saved in
        #[arg(long, value_name = "DIR", default_value = ".")]
        out: PathBuf,
    },
    /// Show the cache of measurements that all runs share
    Cache {
        #[command(subcommand)]
        action: Option<CacheAction>,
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

#[derive(Subcommand)]
pub enum CacheAction {
    /// Empty the cache
    Clear,
}

/// What a recipe is to make.
#[derive(Args)]
pub struct Wishes {
    #[arg(
        help = "A model's or an adapter's folder, a file, a URL on the Hub, or hf:owner/name[@revision][/file]"
    )]
    source: String,
    /// A GGUF for each, with the best mix in that preset's bytes, or a folder for one such as W4A16 or
    /// MLX_4BIT [default: Q4_K_M]
    #[arg(value_name = "PRESET")]
    presets: Vec<String>,
    /// A file of at most this size, such as 4GB
    #[arg(long)]
    size: Vec<String>,
    /// Calibrate on this text, in place of the built-in one
    #[arg(long, value_name = "FILE")]
    text: Vec<String>,
    /// Take importance from this file, in place of calibrating
    #[arg(long, value_name = "FILE", conflicts_with = "text")]
    imatrix: Option<String>,
    /// Measure importance only, on less text, and do not evaluate
    #[arg(long)]
    fast: bool,
    /// Also tune each GGUF against the source's predictions: it loses less, and takes longer
    #[arg(long, conflicts_with_all = ["fast", "imatrix"])]
    tune: bool,
    /// The name of the model and its files [default: the source's]
    #[arg(long)]
    name: Option<String>,
    /// The repository that the release is for, which the card's commands then use
    #[arg(long, value_name = "OWNER/NAME")]
    repository: Option<String>,
}

#[derive(Args)]
pub struct Quantize {
    #[command(flatten)]
    pub wishes: Wishes,
    /// The folder of the recipe and its outputs
    #[arg(long, value_name = "DIR", default_value = "dist")]
    pub out: PathBuf,
    #[command(flatten)]
    pub manner: Manner,
    #[command(flatten)]
    pub limits: Limits,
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
    #[arg(
        help = "Run only this stage, or this repeat as in 'release[size=Q4_K_M]', and what it needs"
    )]
    #[arg(long, value_name = "STAGE")]
    pub only: Vec<String>,
    #[command(flatten)]
    pub limits: Limits,
}

/// What a run may take. None changes a byte of an output.
#[derive(Args)]
pub struct Limits {
    /// Stay within this much memory, such as 8GB [default: the machine's]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub memory: Option<u64>,
    /// Add at most this much to the cache at a time, and take more passes [default: the free disk]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub scratch: Option<u64>,
    /// Keep weights from the Hub only while they are read, a shard or two at a time
    #[arg(long)]
    pub stream: bool,
}

/// How a run goes.
#[derive(Args)]
pub struct Manner {
    /// Print the summary as JSON
    #[arg(long)]
    pub json: bool,
    /// Compute on this many threads [default: all cores]
    #[arg(long, value_name = "N", value_parser = threads)]
    pub threads: Option<NonZeroUsize>,
    /// Show no progress, warnings or summary
    #[arg(long, short)]
    pub quiet: bool,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub job: Job,
    #[command(flatten)]
    pub manner: Manner,
    /// Fail unless the inputs and outputs match the lock
    #[arg(long)]
    pub locked: bool,
    /// Do share I of N, for a plain run to assemble
    #[arg(long, value_name = "I/N", conflicts_with = "scratch")]
    pub shard: Option<Shard>,
}

#[derive(Args)]
pub struct Plan {
    #[command(flatten)]
    pub job: Job,
    /// Plan for this many threads [default: all cores]
    #[arg(long, value_name = "N", value_parser = threads)]
    pub threads: Option<NonZeroUsize>,
    /// Print the plan as JSON
    #[arg(long)]
    pub json: bool,
    /// Print the stages and the passes as a Mermaid flowchart
    #[arg(long, conflicts_with = "json")]
    pub graph: bool,
    /// Also list each tensor's type, and the reason for it
    #[arg(long, conflicts_with = "graph")]
    pub tensors: bool,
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
    #[arg(long, value_name = "N", conflicts_with = "scratch", value_parser = clap::value_parser!(u32).range(1..))]
    pub jobs: u32,
    /// Fail unless the inputs and outputs match the lock
    #[arg(long)]
    pub locked: bool,
    /// Passed to sbatch, for every job
    #[arg(last = true, value_name = "SBATCH_ARGS")]
    pub sbatch: Vec<OsString>,
}

impl Wishes {
    pub fn starter(&self) -> Starter {
        let starter = Starter::new(&self.source).fast(self.fast).tune(self.tune);
        let starter = self.presets.iter().chain(&self.size).fold(starter, Starter::size);
        let starter = self.text.iter().fold(starter, Starter::text);
        let starter = self.imatrix.iter().fold(starter, Starter::imatrix);
        let starter = self.name.iter().fold(starter, Starter::name);
        self.repository.iter().fold(starter, Starter::repository)
    }
}

impl Job {
    pub fn recipe(&self) -> Result<Recipe, Error> {
        Recipe::read_with(&self.recipe, &self.set)
    }

    pub fn options(&self) -> Options {
        self.only.iter().fold(self.limits.options(&self.out), Options::only)
    }
}

impl Limits {
    pub fn options(&self, out: &Path) -> Options {
        let options =
            self.memory.into_iter().fold(Options::new(out).stream(self.stream), Options::memory);
        self.scratch.into_iter().fold(options, Options::scratch)
    }
}

fn size(text: &str) -> Result<u64, &'static str> {
    quantpipe::parse_size(text).map_err(|_| "write a number and a unit, as in 8GB or 512MiB")
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

fn threads(text: &str) -> Result<NonZeroUsize, &'static str> {
    let count = text.parse::<NonZeroUsize>().ok().filter(|count| count.get() <= 4096);
    count.ok_or("write a number from 1 to 4096")
}
