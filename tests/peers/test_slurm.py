"""`pipe submit` on a real Slurm cluster of one node."""

import fcntl
import json
import os
import re
import time

import peers
import pytest

RECIPE = """
version = 1
vars = { model = "", name = "plain" }

[stages]
model = { kind = "load", source = "${model}" }
quantized = { kind = "quantize", input = "model", preset = "Q4_K_M" }
release = { kind = "encode", input = "quantized", format = "gguf", path = "m.gguf", metadata = { note = "${name}" } }
"""
MEASURING = """
version = 1
vars = { model = "" }

[stages]
model = { kind = "load", source = "${model}" }
calibrated = { kind = "calibrate", input = "model", context = 64, chunks = 6, covariance = false }
quantized = { kind = "quantize", input = "calibrated", target = { bpw = 5 }, types = ["Q4_K", "Q8_0"] }
errors = { kind = "stats", input = "quantized", json = "stats.json" }
checked = { kind = "evaluate", input = "quantized", context = 64, chunks = 4, json = "scores.json" }
release = { kind = "encode", input = "quantized", format = "gguf", path = "m.gguf" }
"""
AWKWARD = "it's $(touch ran) `touch ran`; \"x\" %j\n#SBATCH --hold"

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="Slurm's daemons need root")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("slurm"), peers.ROOT / ".ci/slurm"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        try:
            peers.run(script, "start", folder)
            yield
        finally:
            peers.run(script, "stop", folder)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, peers.run("squeue")
        time.sleep(0.02)


@pytest.mark.parametrize("kill_a_task", [False, True])
def test_submit_gives_the_bytes_of_a_plain_run(cluster, pipe, gpt2, tmp_path, kill_a_task):
    folder = tmp_path / "a b's $HOME"
    folder.mkdir()
    (folder / "recipe.toml").write_text(RECIPE)
    job = ["recipe.toml", "--set", f"model={gpt2 / 'bf16.gguf'}", "--set", f"name={AWKWARD}"]
    plain = json.loads(peers.run(pipe, "run", *job, "--out", "plain", "--json", cwd=folder))

    # Holding the folder's lock stalls the tasks, so that one is surely running when it is killed.
    (folder / "dist/.pipe").mkdir(parents=True)
    with open(folder / "dist/.pipe/turn", "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        said = peers.run(pipe, "submit", *job, "--jobs", 3, "--", "--cpus-per-task=1", cwd=folder)
        array, last = re.findall(r"(?:array|job) (\d+)", said)
        if kill_a_task:
            second = folder / f"slurm-{array}_2.out"
            wait_until(lambda: second.exists() and "waiting" in second.read_text())
            peers.run("scancel", "--full", "--signal=KILL", f"{array}_2")
            wait_until(lambda: f"{array}_2" not in peers.run("squeue", "--array"))
    wait_until(lambda: not peers.run("squeue", "--noheader"))

    log = (folder / f"slurm-{last}.out").read_text()
    reused = int(re.search(r"(\d+) tensors already made", log)[1])
    assert (reused < plain["tensors_computed"]) == kill_a_task, log
    assert (folder / "dist/recipe.lock").read_text() == (folder / "plain/recipe.lock").read_text()
    peers.run(pipe, "verify", folder / "dist/recipe.lock")
    assert not (folder / "ran").exists()


def test_calibration_and_evaluation_are_shared_to_the_bytes_of_a_plain_run(cluster, pipe, gpt2, tmp_path, monkeypatch):
    (tmp_path / "recipe.toml").write_text(MEASURING)
    job = ["recipe.toml", "--set", f"model={gpt2 / 'bf16.gguf'}"]
    peers.run(pipe, "run", *job, "--out", "plain", cwd=tmp_path)

    monkeypatch.setenv("PIPE_CACHE", str(tmp_path / "shared-cache"))
    said = peers.run(pipe, "submit", *job, "--jobs", 2, "--", "--cpus-per-task=1", cwd=tmp_path)
    wait_until(lambda: not peers.run("squeue", "--noheader"), seconds=600)
    first, second, assembly = (
        "".join(log.read_text() for log in tmp_path.glob(f"slurm-{number}[_.]*"))
        for number in re.findall(r"(?:array|job) (\d+)", said)
    )
    for phase, log in [("calibrating", first), ("measuring gradients", first), ("evaluating", second)]:
        assert phase in log and phase not in assembly
    assert "reading the tensors" not in assembly and "writing the tensors" not in assembly
    assert (tmp_path / "dist/recipe.lock").read_text() == (tmp_path / "plain/recipe.lock").read_text()


def test_only_and_locked_reach_the_jobs(cluster, pipe, gpt2, tmp_path):
    spare = 'spare = { kind = "encode", input = "model", format = "gguf", path = "spare.gguf" }'
    (tmp_path / "recipe.toml").write_text(RECIPE + spare)
    job = ["recipe.toml", "--set", f"model={gpt2 / 'bf16.gguf'}", "--only", "release"]
    peers.run(pipe, "run", *job, "--out", "plain", cwd=tmp_path)
    lock = (tmp_path / "plain/recipe.lock").read_text()
    digest = (tmp_path / "plain/recipe.SHA256SUMS").read_text().split()[0]

    def published(out, lock):
        (tmp_path / out).mkdir()
        (tmp_path / out / "recipe.lock").write_text(lock)
        peers.run(pipe, "submit", *job, "--locked", "--out", out, "--jobs", 2, "--", "--cpus-per-task=1", cwd=tmp_path)
        wait_until(lambda: not peers.run("squeue", "--noheader"))
        return [path.name for path in (tmp_path / out).glob("*.gguf")]

    assert published("same", lock) == ["m.gguf"]
    # Only the assembling job can find that an output differs from the lock's.
    assert published("other", lock.replace(digest, digest[::-1])) == []


def test_a_refusal_by_sbatch_is_passed_on(cluster, pipe, gpt2, tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE)
    job = ["recipe.toml", "--set", f"model={gpt2 / 'bf16.gguf'}"]
    with pytest.raises(RuntimeError, match="(?s)exited with 1.*invalid partition.*did not take"):
        peers.run(pipe, "submit", *job, "--jobs", 2, "--", "--partition=absent", cwd=tmp_path)


@pytest.mark.parametrize("options", [["--quiet"], ["-QW"]])
def test_options_that_change_sbatchs_answer_still_give_a_release(cluster, pipe, gpt2, tmp_path, options):
    (tmp_path / "recipe.toml").write_text(RECIPE.replace("Q4_K_M", "Q8_0"))
    job = ["recipe.toml", "--set", f"model={gpt2 / 'bf16.gguf'}", "--jobs", 2]
    assert peers.run(pipe, "submit", *job, "--", "--cpus-per-task=1", *options, cwd=tmp_path) == ""
    if options == ["--quiet"]:
        wait_until(lambda: not peers.run("squeue", "--noheader"))
    peers.run(pipe, "verify", tmp_path / "dist/recipe.lock")
