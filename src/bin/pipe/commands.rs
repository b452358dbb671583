//! What each command does.

use std::path::PathBuf;

use clap::CommandFactory;
use quantpipe::{Description, Options, Recipe, Verification};

use crate::arguments::{CacheAction, Command, Manner, Plan, Quantize, Run, Verify};
use crate::console::{Console, Failure, print, tell, warn};
use crate::slurm;

pub fn execute(command: Command) -> Result<(), Failure> {
    match command {
        Command::Quantize(Quantize { wishes, out, manner, limits }) => {
            make(&Recipe::read(wishes.starter().save(&out)?)?, limits.options(&out), &manner)
        }
        Command::Run(arguments) => run(&arguments),
        Command::Check { recipes } => check(&recipes),
        Command::Plan(arguments) => plan(&arguments),
        Command::Verify(arguments) => verify(&arguments),
        Command::Inspect { file, json } => {
            let description = Description::of(file)?;
            if json { print(description.to_json()) } else { print(description) }
        }
        Command::Init { wishes, out } => print(wishes.starter().recipe(out)?.trim_end()),
        Command::Cache { action: None } => print(quantpipe::describe_cache()?),
        Command::Cache { action: Some(CacheAction::Clear) } => {
            let bytes = quantpipe::clear_cache(&Console::start(false)?)?;
            print(format_args!("removed {}", indicatif::DecimalBytes(bytes)))
        }
        Command::Submit(arguments) => slurm::submit(&arguments),
        Command::Schema => print(quantpipe::schema()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "pipe", &mut script);
            print(String::from_utf8_lossy(&script).trim_end())
        }
    }
}

fn run(arguments: &Run) -> Result<(), Failure> {
    let options = arguments.job.options().locked(arguments.locked);
    let options = arguments.shard.into_iter().fold(options, Options::shard);
    make(&arguments.job.recipe()?, options, &arguments.manner)
}

fn make(recipe: &Recipe, options: Options, manner: &Manner) -> Result<(), Failure> {
    let options = manner.threads.into_iter().fold(options.quiet(manner.quiet), Options::threads);
    let plan = recipe.plan(&options)?;
    warn(plan.warnings());
    let summary = plan.run(&Console::start(manner.quiet)?)?;
    if manner.json {
        return print(summary.to_json());
    }
    summary.printed().try_for_each(|table| print(table.trim_end()))?;
    if manner.quiet { Ok(()) } else { print(summary) }
}

fn check(recipes: &[PathBuf]) -> Result<(), Failure> {
    let errors: Vec<_> = recipes.iter().filter_map(|path| Recipe::read(path).err()).collect();
    if errors.is_empty() { Ok(()) } else { Err(Failure::Faults(errors)) }
}

fn plan(arguments: &Plan) -> Result<(), Failure> {
    let options = arguments.threads.into_iter().fold(arguments.job.options(), Options::threads);
    let plan = arguments.job.recipe()?.plan(&options)?;
    warn(plan.warnings());
    // The plan may be for another machine, so this is no failure.
    plan.check_room().err().iter().flat_map(|it| it.diagnostics()).for_each(|it| {
        tell(format_args!("  warning: a run here would be refused: {}", it.message()));
    });
    if arguments.graph {
        return print(plan.to_mermaid());
    }
    if arguments.json {
        return print(plan.to_json());
    }
    if arguments.tensors { print(format_args!("{}\n{plan}", plan.tensors())) } else { print(plan) }
}

fn verify(arguments: &Verify) -> Result<(), Failure> {
    let verification = Verification::new(&arguments.lock).rebuild(arguments.rebuild);
    let verification = arguments.input.iter().fold(verification, Verification::input);
    let verification = arguments.threads.into_iter().fold(verification, Verification::threads);
    let verified = verification.run(&Console::start(false)?)?;
    print(verified)
}
