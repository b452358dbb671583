//! `pipe submit`: two calls of `sbatch`. Slurm does the scheduling.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::arguments::{Job, Submit};
use crate::console::{Failure, print, warn};

pub fn submit(arguments: &Submit) -> Result<(), Failure> {
    // Faults show now instead of in the queue, and an `hf:` source is downloaded once.
    let options = arguments.job.options().locked(arguments.locked);
    warn(arguments.job.recipe()?.plan(&options)?.warnings());
    let run = run_command(&arguments.job)? + if arguments.locked { " --locked" } else { "" };
    let jobs = arguments.jobs;
    let shard = format!("{run} --shard=\"$SLURM_ARRAY_TASK_ID/{jobs}\"");
    let array = sbatch(arguments, "pipe-shard", &format!("--array=1-{jobs}"), &shard)?;
    print(format_args!("submitted the array {array}, of {jobs} shards"))?;
    // After any end, not only success: assembling makes whatever a lost task left undone.
    let dependency = format!("--dependency=afterany:{array}");
    let last = sbatch(arguments, "pipe-assemble", &dependency, &run)?;
    print(format_args!("submitted the job {last}, which assembles them"))
}

/// The shell's words for `pipe run` here, on the cores that Slurm gives the job.
fn run_command(job: &Job) -> Result<String, Failure> {
    let lost = |cause| Failure::Other(format!("cannot tell the jobs where to run: {cause}"));
    let folder = quote(text(&std::env::current_dir().map_err(lost)?)?)?;
    let program = std::env::current_exe().map_err(lost)?;
    let mut words = vec![text(&program)?.to_owned(), "run".into()];
    words.push(text(&Path::new(".").join(&job.recipe))?.to_owned());
    words.push(format!("--out={}", text(&job.out)?));
    words.extend(job.set.iter().map(|(name, value)| format!("--set={name}={value}")));
    words.extend(job.only.iter().map(|stage| format!("--only={stage}")));
    let words = words.iter().map(|word| quote(word)).collect::<Result<Vec<_>, _>>()?.join(" ");
    Ok(format!("cd {folder} && exec {words} --threads=\"$SLURM_CPUS_ON_NODE\""))
}

fn text(path: &Path) -> Result<&str, Failure> {
    path.to_str().ok_or_else(|| Failure::Other(format!("{} is not UTF-8", path.display())))
}

fn quote(word: &str) -> Result<String, Failure> {
    shlex::try_quote(word).map(Into::into).map_err(|cause| Failure::Other(cause.to_string()))
}

/// Submits a one-line script, and gives the job's id. The user's arguments may override the name,
/// but not `option`.
fn sbatch(arguments: &Submit, name: &str, option: &str, line: &str) -> Result<String, Failure> {
    let failed = |cause| Failure::Other(format!("cannot run Slurm's sbatch: {cause}"));
    let mut child = Command::new("sbatch")
        .arg(format!("--job-name={name}"))
        .args(&arguments.sbatch)
        .args(["--parsable", option])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .map_err(failed)?;
    // If sbatch has already refused its arguments, its status says so.
    let _ = child.stdin.take().map(|mut script| write!(script, "#!/bin/sh\n{line}\n"));
    let output = child.wait_with_output().map_err(failed)?;
    let answer = String::from_utf8_lossy(&output.stdout);
    // The last line is the id, and on a federation the cluster after a semicolon.
    let id = answer.lines().last().and_then(|line| line.split(';').next());
    match id.filter(|_| output.status.success()) {
        Some(id) => Ok(id.to_owned()),
        None => Err(Failure::Other(format!("sbatch did not take {name} ({})", output.status))),
    }
}
