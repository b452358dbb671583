"""The jobs that the benchmarks compare: each as a pipe command and as a llama-quantize command."""

import re
from dataclasses import dataclass
from pathlib import Path

import peers

PRESET_RECIPE = """version = 1
vars = { model = "", imatrix = "", name = "", type = "" }

[stages]
model = { kind = "load", source = "${model}" }
weighted = { kind = "imatrix-weight", input = "model", file = "${imatrix}" }
quantized = { kind = "quantize", input = "weighted", preset = "${type}" }
release = { kind = "encode", input = "quantized", format = "gguf", path = "${name}.gguf" }
"""
TUNED_KEY = {"any-runtime": "strength", "hadamard-runtime": "block_size", "hadamard-equalized": "block_size"}


@dataclass(frozen=True)
class Job:
    """`Q4_K_M` is that preset. `any-runtime:Q4_K` is that recipe of `pipelines/` at that type, beside
    llama-quantize at the same types. A third part sets the equalizing strength, as in `any-runtime:Q2_K:0.15`,
    or the rotation's block size, as in `hadamard-runtime:Q4_K:256`.
    `sized:Q4_K_M:any` is that stage of `pipelines/sized.toml`, in the bytes of llama-quantize's preset."""

    name: str

    @property
    def parts(self) -> list[str]:
        return self.name.split(":")

    @property
    def their_arguments(self) -> tuple[str, ...]:
        if len(self.parts) == 1 or self.parts[0] == "sized":
            return (self.parts[:2][-1],)
        return ("--pure", "--token-embedding-type", "q8_0", self.parts[1])

    def their_file(self, fixture: Path) -> Path:
        """It stays in the fixture, since some types take llama-quantize a quarter of an hour."""
        return fixture / f"{'pure-' * (len(self.their_arguments) > 1)}{self.their_arguments[-1]}.gguf"

    def theirs(self, fixture: Path, output: Path, threads: int) -> list[object]:
        *flags, kind = self.their_arguments
        imatrix = ["--imatrix", fixture / "imatrix.gguf"]
        return [peers.LLAMA / "llama-quantize", *imatrix, *flags, fixture / "bf16.gguf", output, kind, threads]

    def ours(
        self, pipe: Path, source: Path, folder: Path, threads: int, calibration: Path | None = None
    ) -> list[object]:
        """Writes the recipe into `folder`, which also receives the one GGUF file."""
        common = ["--out", folder, "--threads", threads, "--quiet"]
        if self.parts[0] == "sized":
            if calibration is None:
                raise SystemExit(f"{self.name} needs --calibration")
            size = self.their_file(source.parent).stat().st_size
            flags = [f"--set={it}" for it in (f"model={source}", f"text={calibration}", "chunks=32", f"size={size}B")]
            return [pipe, "run", peers.ROOT / "pipelines/sized.toml", *flags, "--only", self.parts[2], *common]
        text, kind = PRESET_RECIPE, self.name
        if len(self.parts) > 1:
            recipe, kind, *tuning = self.parts
            text = (peers.ROOT / f"pipelines/{recipe}.toml").read_text()
            if tuning:
                text = re.sub(rf"(?m)^({TUNED_KEY[recipe]} = ).*", rf"\g<1>{tuning[0]}", text)
        folder.mkdir(exist_ok=True)
        (folder / "recipe.toml").write_text(text)
        settings = {"model": source, "imatrix": source.parent / "imatrix.gguf", "name": "ours", "type": kind}
        flags = [f"--set={name}={value}" for name, value in settings.items()]
        return [pipe, "run", folder / "recipe.toml", *flags, *common]
