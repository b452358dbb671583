"""The HTML reports in headless Chromium."""

import shutil

import checkpoints
import gguf
import numpy as np
import peers
import pytest
from playwright.sync_api import sync_playwright

HOSTILE = '</script><script>window.hacked=1</script><img src=x onerror="window.hacked=1">'
LAYERS, ROLES = 200, 10
SHOWN = "#list tbody tr:not([hidden])"


@pytest.fixture(scope="module")
def report(pipe, tmp_path_factory):
    """A report of 2,001 tensors, with HTML in the names of the model, a role and the reference."""
    folder, random = tmp_path_factory.mktemp("report"), np.random.default_rng(1)
    writer = gguf.GGUFWriter(folder / "model.gguf", "test")
    writer.add_name(HOSTILE)
    roles = ['"><img src=x onerror=hacked=1>', *(f"role{role}" for role in range(1, ROLES))]
    for layer in range(LAYERS):
        for role in roles:
            writer.add_tensor(f"blk.{layer}.{role}.weight", random.standard_t(3, (16, 64)).astype(np.float32))
    writer.add_tensor("<script>hacked=1</script>", np.ones(4, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (folder / "recipe.toml").write_text(f"""version = 1
        stages.'{HOSTILE}' = {{ kind = "load", source = "model.gguf" }}
        stages.small = {{ kind = "quantize", input = '{HOSTILE}', type = "Q4_0" }}
        stages.stats = {{ kind = "stats", input = "small", reference = '{HOSTILE}', html = "report.html" }}""")
    peers.run(pipe, "run", "recipe.toml", cwd=folder)
    return (folder / "dist/report.html").as_uri()


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "Chromium is not on PATH: .ci/install-peers installs it"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


def watched(browser, address):
    """A page that must log nothing and request nothing but itself while a test uses it."""
    page, complaints, requests = browser.new_page(), [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address)
    yield page
    page.close()
    assert complaints == []
    assert requests == [address]


@pytest.fixture
def page(browser, report):
    yield from watched(browser, report)


@pytest.fixture
def ladder(browser, run_recipe, tmp_path):
    checkpoints.save("llama", tmp_path / "hf")
    out = run_recipe(f"""version = 1
        stages.model = {{ kind = "load", source = "hf" }}
        stages.small = {{ kind = "quantize", input = "model", type = "${{type}}", for_each.type = ["Q8_0", "Q4_0"] }}
        [stages.'{HOSTILE}']
        kind = "evaluate"
        input = "small"
        text = '{peers.ROOT}/README.md'
        html = "ladder.html"
        """)
    yield from watched(browser, (out / "ladder.html").as_uri())


def column(page, title):
    index = page.locator("#list thead th").all_text_contents().index(title)
    return page.locator(f"{SHOWN} > :nth-child({index + 1})").all_text_contents()


def test_names_stay_text(page):
    assert page.evaluate("[window.hacked, document.scripts.length, document.images.length]") == [None, 1, 0]
    assert page.text_content("h1") == HOSTILE
    page.fill("#filter", "<script>")
    assert column(page, "tensor") == ["<script>hacked=1</script>"]


def test_the_table_sorts_all_its_rows(page):
    def errors():
        return [float(text.rstrip("%")) for text in column(page, "error")]

    worst = errors()
    assert worst == sorted(worst, reverse=True)
    page.click("#list button:text-is('error')")
    assert errors() == worst
    page.click("#list button:text-is('error')")
    assert errors() == sorted(errors()) and errors()[-1] < worst[-1]
    page.fill("#filter", "role3")
    page.click("#list button:text-is('tensor')")
    assert column(page, "tensor") == [f"blk.{layer}.role3.weight" for layer in range(LAYERS)]


def test_the_table_filters_by_words_and_by_a_cell_of_the_heat_map(page):
    page.fill("#filter", "BLK.17. q4_0")
    assert page.locator(SHOWN).count() == ROLES
    page.click(".heat [data-name='blk.2.role5.weight']")
    assert column(page, "tensor") == ["blk.2.role5.weight"]
    page.fill("#filter", "")
    page.click("#all")
    assert page.locator(SHOWN).count() == LAYERS * ROLES + 1


def test_it_fits_a_phone_and_follows_dark_mode(page):
    assert page.locator("#changes svg circle").count() == 2 * LAYERS * ROLES
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    colours = "[getComputedStyle(document.body).backgroundColor, getComputedStyle(document.querySelector('text')).fill]"
    light = page.evaluate(colours)
    page.emulate_media(color_scheme="dark")
    assert all(before != after for before, after in zip(light, page.evaluate(colours), strict=True))


def test_the_ladder_plots_the_smaller_model_left_and_higher(ladder):
    assert ladder.locator("#ladder tr + tr th").all_text_contents() == [
        f"1. {HOSTILE}[type=Q4_0]", f"2. {HOSTILE}[type=Q8_0]"]
    smaller, larger = (dot.bounding_box() for dot in ladder.locator("circle").all())
    assert smaller["x"] < larger["x"] and smaller["y"] < larger["y"]
    ladder.set_viewport_size({"width": 360, "height": 740})
    assert ladder.evaluate("[document.documentElement.scrollWidth <= 360, document.scripts.length]") == [True, 0]
