"""Fixtures for the tests against real peers. Run them with the Python that `.ci/install-peers` installs."""

import peers
import pytest


@pytest.fixture(scope="session")
def pipe():
    """The binary: $PIPE, or a fresh build."""
    return peers.build_pipe()


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """SmolLM2-135M-Instruct: a folder with `hf/`, `bf16.gguf` and `imatrix.gguf`."""
    text = tmp_path_factory.mktemp("calibration") / "manual.txt"
    text.write_text("".join(page.read_text() for page in sorted((peers.ROOT / "docs").glob("*.md"))))
    return peers.fixture(peers.SMALL, text, chunks=8)


@pytest.fixture
def run_recipe(pipe, tmp_path):
    """Runs a recipe's text in `tmp_path`, and returns the folder of its outputs."""

    def run(recipe, *arguments):
        (tmp_path / "recipe.toml").write_text(recipe)
        peers.run(pipe, "run", "recipe.toml", *arguments, cwd=tmp_path)
        return tmp_path / "dist"

    return run
