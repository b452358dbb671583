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
LADDER = ["Q2_K", "Q3_K_S", "Q3_K_M", "IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0"]
TUNED_KEY = {"any-runtime": "strength", "hadamard-runtime": "block_size", "hadamard-equalized": "block_size"}


@dataclass(frozen=True)
class Job:
    """`Q4_K_M` is that preset, and `ladder` is ten presets in one run beside llama-quantize's Q4_K_M alone.
    `any-runtime:Q4_K` is that recipe of `pipelines/` at that type, beside
    llama-quantize at the same types. A third part sets the equalizing strength, as in `any-runtime:Q2_K:0.15`,
    or the rotation's block size, as in `hadamard-runtime:Q4_K:256`.
    `sized:Q4_K_M:any` is that stage of `pipelines/sized.toml`, in the bytes of llama-quantize's preset.
    It reads pipe's built-in text."""

    name: str

    @property
    def parts(self) -> list[str]:
        return self.name.split(":")

    @property
    def calibrates(self) -> bool:
        return self.parts[0] == "sized"

    @property
    def their_arguments(self) -> tuple[str, ...]:
        if self.name == "ladder":
            return ("Q4_K_M",)
        if len(self.parts) == 1 or self.calibrates:
            return (self.parts[:2][-1],)
        return ("--pure", "--token-embedding-type", "q8_0", self.parts[1])

    def their_file(self, fixture: Path) -> Path:
        """It stays in the fixture, since some types take llama-quantize a quarter of an hour."""
        return fixture / f"{'pure-' * (len(self.their_arguments) > 1)}{self.their_arguments[-1]}.gguf"

    def made_by_them(self, fixture: Path, threads: int) -> Path:
        if not self.their_file(fixture).exists():
            with peers.partial(self.their_file(fixture)) as path:
                peers.run(*self.theirs(fixture, path, threads))
        return self.their_file(fixture)

    def theirs(self, fixture: Path, output: Path, threads: int, imatrix: Path | None = None) -> list[object]:
        *flags, kind = self.their_arguments
        weighted = ["--imatrix", imatrix or fixture / "imatrix.gguf"]
        return [peers.LLAMA / "llama-quantize", *weighted, *flags, fixture / "bf16.gguf", output, kind, threads]

    def ours(self, pipe: Path, source: Path, folder: Path, threads: int) -> list[object]:
        """Writes the recipe into `folder`. The model goes there too, with a name that starts with `ours`."""
        text, settings = self.calibrating(source.parent) if self.calibrates else self.weighted(source.parent)
        folder.mkdir(exist_ok=True)
        (folder / "recipe.toml").write_text(text)
        flags = [f"--set={name}={value}" for name, value in {"model": source, "name": "ours", **settings}.items()]
        if self.calibrates:
            flags += ["--only", [*self.parts, "any"][2], "--only", "calibrated"]
        return [pipe, "run", folder / "recipe.toml", *flags, "--out", folder, "--threads", threads, "--quiet"]

    def calibrating(self, fixture: Path) -> tuple[str, dict[str, object]]:
        text = (peers.ROOT / "pipelines/sized.toml").read_text()
        text = text.replace('kind = "calibrate"', 'kind = "calibrate"\nsave = "imatrix.gguf"')
        return text, {"size": f"{self.their_file(fixture).stat().st_size}B"}

    def weighted(self, fixture: Path) -> tuple[str, dict[str, object]]:
        text, kind = PRESET_RECIPE, self.name
        if self.name == "ladder":
            text = text.replace('preset = "${type}"', f'for_each = {{ rung = {LADDER} }}, preset = "${{rung}}"')
            text = text.replace("${name}.gguf", "${name}-${rung}.gguf")
        if len(self.parts) > 1:
            recipe, kind, *tuning = self.parts
            text = (peers.ROOT / f"pipelines/{recipe}.toml").read_text()
            if tuning:
                text = re.sub(rf"(?m)^({TUNED_KEY[recipe]} = ).*", rf"\g<1>{tuning[0]}", text)
        return text, {"imatrix": fixture / "imatrix.gguf", "type": kind}
