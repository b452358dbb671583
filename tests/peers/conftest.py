"""Fixtures for the tests against real peers. Run them with the Python that `.ci/install-peers` installs."""

import shutil

import huggingface_hub
import peers
import pytest
from huggingface_hub.errors import HfHubHTTPError

CALIBRATION = peers.ROOT / "tests/peers/text/calibration.txt"


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """No test takes another's measurements, or leaves its own behind."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("PIPE_CACHE", str(folder))
    yield
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def pipe():
    """The binary: $PIPE, or a fresh build."""
    return peers.build_pipe()


@pytest.fixture(scope="session")
def gpt2():
    """A folder with `hf/`, `bf16.gguf` and `imatrix.gguf`."""
    return peers.fixture(peers.GPT2, CALIBRATION, chunks=8)


@pytest.fixture(scope="session")
def smollm2():
    """The same files for SmolLM2-135M-Instruct, which some mirrors of the Hub do not serve."""
    try:
        huggingface_hub.model_info(peers.SMALL)
    except HfHubHTTPError as refusal:
        if refusal.response.status_code not in (403, 404):
            raise
        pytest.skip(f"the Hub answers {refusal.response.status_code} for {peers.SMALL}")
    return peers.fixture(peers.SMALL, CALIBRATION, chunks=8)


@pytest.fixture(scope="session", params=["gpt2", "smollm2"])
def real_model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def run_recipe(pipe, tmp_path):
    """Runs a recipe's text in `tmp_path`, and returns the folder of its outputs."""

    def run(recipe, *arguments):
        (tmp_path / "recipe.toml").write_text(recipe)
        peers.run(pipe, "run", "recipe.toml", *arguments, cwd=tmp_path)
        return tmp_path / "dist"

    return run
