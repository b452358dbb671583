//! `pipe submit`: a job array of shards, and a job that assembles them. Slurm does the scheduling.
//! An evaluation reads all shards' tensors, so the array then runs a second time before that job.

mod options;

use std::io::Write;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};

use crate::arguments::{Job, Submit};
use crate::console::{Failure, print, warn};
use options::SbatchOptions;

const SHARDS: &str = "pipe-shard";
const EVALUATION: &str = "pipe-evaluate";
const ASSEMBLY: &str = "pipe-assemble";

pub fn submit(arguments: &Submit) -> Result<(), Failure> {
    let options = SbatchOptions::parse(&arguments.sbatch)?;
    // This reports faults before queueing, and downloads an `hf:` source only once.
    let plan = arguments.job.recipe()?.plan(&arguments.job.options().locked(arguments.locked))?;
    plan.check_out()?;
    warn(plan.warnings());
    if !options.dry_run {
        plan.download()?;
    }
    let run = run_command(&arguments.job)? + if arguments.locked { " --locked" } else { "" };
    let jobs = arguments.jobs;
    let shard = format!("{run} --shard=\"$SLURM_ARRAY_TASK_ID/{jobs}\"");
    let size = format!("--array=1-{jobs}");
    let array = sbatch(&options, SHARDS, std::slice::from_ref(&size), &shard)?;
    if !array.status.success() {
        return Err(Failure::Other(format!("sbatch did not take {SHARDS} ({})", array.status)));
    }
    if options.dry_run {
        return print(array.printed.trim_end());
    }
    let mut lines = vec![format!("submitted the array{}, of {jobs} shards", array.shown())];
    let mut arrays = vec![array];
    if plan.has_evaluation() {
        let second = follow(&options, &arrays, EVALUATION, Some(size), &shard)?;
        lines.push(format!("submitted the array{}, which evaluates", second.shown()));
        arrays.push(second);
    }
    let waits = options.wait || std::env::var_os("SBATCH_WAIT").is_some();
    let assembly = follow(&options, &arrays, ASSEMBLY, waits.then(|| "--wait".into()), &run)?;
    lines.push(format!("submitted the job{}, which assembles them", assembly.shown()));
    if options.quiet { Ok(()) } else { print(lines.join("\n")) }
}

/// Submits a job that follows the last of the arrays, or else cancels them.
fn follow(
    options: &SbatchOptions,
    arrays: &[Answer],
    job: &str,
    option: Option<String>,
    line: &str,
) -> Result<Answer, Failure> {
    let last = arrays.last().and_then(Answer::job);
    let (name, dependency) = match &last {
        // `afterany`, because a later job computes whatever a failed shard left undone.
        Some(array) => (job, format!("--dependency=afterany:{}", array.id)),
        // A site's wrapper may hide the id. This waits for the earlier jobs of the same name.
        None => (SHARDS, "--dependency=singleton".into()),
    };
    let cluster = last.as_ref().and_then(JobId::cluster_option);
    let own = Vec::from_iter([dependency].into_iter().chain(cluster).chain(option));
    let refusal = match sbatch(options, name, &own, line) {
        Ok(answer) if answer.status.success() => return Ok(answer),
        Ok(answer) => match answer.job() {
            // With `--wait`, the status is the job's.
            Some(job) => {
                let message = format!("the job {} failed ({})", job.id, answer.status);
                return Err(Failure::Other(message));
            }
            None => format!("sbatch did not take {job} ({})", answer.status),
        },
        Err(_) => "sbatch could not be run again".into(),
    };
    // The later one goes first, since it would start once the earlier one ends.
    let is_cancelled = |array: &Answer| array.job().is_some_and(|it| it.cancel());
    Err(Failure::Other(match arrays.iter().rev().all(is_cancelled) {
        true => format!("{refusal}, so the array{} is cancelled", arrays[0].shown()),
        false => format!("{refusal}: cancel the array, or assemble it with `pipe run`"),
    }))
}

/// The shell command for `pipe run` in this directory, on the cores that Slurm gives the job.
fn run_command(job: &Job) -> Result<String, Failure> {
    let lost = |cause| Failure::Other(format!("cannot tell the jobs where to run: {cause}"));
    let folder = quote(text(&std::env::current_dir().map_err(lost)?)?)?;
    let program = std::env::current_exe().map_err(lost)?;
    let mut words = vec![text(&program)?.to_owned(), "run".into()];
    words.push(text(&Path::new(".").join(&job.recipe))?.to_owned());
    words.push(format!("--out={}", text(&job.out)?));
    words.extend(job.set.iter().map(|(name, value)| format!("--set={name}={value}")));
    words.extend(job.only.iter().map(|stage| format!("--only={stage}")));
    words.extend(job.limits.memory.map(|bytes| format!("--memory={bytes}B")));
    words.extend(job.limits.stream.then(|| "--stream".into()));
    let words = words.iter().map(|word| quote(word)).collect::<Result<Vec<_>, _>>()?.join(" ");
    Ok(format!("cd {folder} && exec {words} --threads=\"$SLURM_CPUS_ON_NODE\""))
}

fn text(path: &Path) -> Result<&str, Failure> {
    path.to_str().ok_or_else(|| Failure::Other(format!("{} is not UTF-8", path.display())))
}

fn quote(word: &str) -> Result<String, Failure> {
    shlex::try_quote(word).map(Into::into).map_err(|cause| Failure::Other(cause.to_string()))
}

struct Answer {
    status: ExitStatus,
    printed: String,
}

struct JobId<'a> {
    id: u64,
    /// Present where `--clusters` chose one.
    cluster: Option<&'a str>,
}

impl Answer {
    /// The job's id after a space, if sbatch gave one.
    fn shown(&self) -> String {
        self.job().map(|job| format!(" {}", job.id)).unwrap_or_default()
    }

    /// `--parsable` prints `ID` or `ID;CLUSTER`. A site may print lines of its own around that.
    fn job(&self) -> Option<JobId<'_>> {
        self.printed.lines().rev().find_map(|line| {
            let mut fields = line.trim().split(';');
            Some(JobId { id: fields.next()?.parse().ok()?, cluster: fields.next() })
        })
    }
}

impl JobId<'_> {
    fn cluster_option(&self) -> Option<String> {
        self.cluster.map(|cluster| format!("--clusters={cluster}"))
    }

    fn cancel(&self) -> bool {
        let mut scancel = Command::new("scancel");
        let status = scancel.args(self.cluster_option()).arg(self.id.to_string()).status();
        status.is_ok_and(|status| status.success())
    }
}

/// Submits a one-line script. The user's arguments may override the name, but not `own`.
fn sbatch(
    options: &SbatchOptions,
    name: &str,
    own: &[String],
    line: &str,
) -> Result<Answer, Failure> {
    let failed = |cause| Failure::Other(format!("cannot run Slurm's sbatch: {cause}"));
    let mut child = Command::new("sbatch")
        .arg(format!("--job-name={name}"))
        .args(&options.shared)
        .arg("--parsable")
        .args(own)
        // sbatch would take these as `--wait` and `--array` for both jobs.
        .env_remove("SBATCH_WAIT")
        .env_remove("SBATCH_ARRAY_INX")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .map_err(failed)?;
    // If sbatch has already refused its arguments, its status says so.
    let _ = child.stdin.take().map(|mut script| write!(script, "#!/bin/sh\n{line}\n"));
    let output = child.wait_with_output().map_err(failed)?;
    Ok(Answer { status: output.status, printed: String::from_utf8_lossy(&output.stdout).into() })
}
