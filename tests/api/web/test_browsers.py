"""An exported site in Chromium and Firefox."""

import json
import shutil

import pytest
from playwright.sync_api import expect

from shohin import SyncEngine
from shohin.kernels.cpu.isa import ISAS, supported_isas
from tests.support.browser import BROWSERS, ask, button, launched, message_box, wait_for_the_answer
from tests.support.model_cases import SMOLLM2
from tests.support.sites import export, hosting, needs_node, write_site_model

pytestmark = [pytest.mark.slow, needs_node]

QUESTION, TOKENS = "Why is the sky blue?", 24
PATIENCE = 60_000


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request, tmp_path_factory):
    with launched(request.param, tmp_path_factory.mktemp("downloads")) as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        yield context.new_page()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    model = write_site_model(tmp_path_factory.mktemp("model") / "tiny.gguf")
    return export(model, model.with_name("site"))


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    return export(SMOLLM2, tmp_path_factory.mktemp("smollm2") / "site", quantize="q8_0")


@pytest.fixture(scope="module")
def native_answer():
    """On AVX2, since VNNI's coarser rounding is enough to change this small model's words."""
    if ISAS["avx2"] not in supported_isas():
        pytest.skip("WebAssembly rounds as AVX2 does")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOHIN_CPU_ISA", "avx2")
        with SyncEngine(model=SMOLLM2, quantize="q8_0", backend="cpu", context_length=256) as engine:
            return engine.chat(QUESTION, temperature=0, max_tokens=TOKENS).text


def see(page, selector, text):
    expect(page.locator(selector).last).to_contain_text(text, timeout=PATIENCE)


def answer_greedily(page):
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill(str(TOKENS))
    ask(page, QUESTION)
    see(page, "main", f"{TOKENS} out")


def test_smollm2_gives_the_native_answer_on_threads_and_can_be_stopped(native_answer, smollm2, page):
    with hosting(smollm2, reads_headers=True) as host:
        page.goto(host.url)
        see(page, "#facts", "threads with relaxed SIMD")
        answer_greedily(page)
        see(page, "main", native_answer)
        ask(page, "Go on. " * 1000)
        message_box(page).fill("Never mind")  # until a key is pressed, a click so soon is taken for Send's
        button(page, "Stop").click()
        see(page, ".ending", "Stopped.")
        ask(page, "Go on. " * 2000)
        see(page, ".ending", "This does not fit")
        wait_for_the_answer(page)


def test_a_plain_host_gets_one_thread_and_the_site_then_works_offline(tiny, page):
    with hosting(tiny, reads_headers=False) as host:
        page.goto(host.url)
        see(page, "#facts", "1 thread with relaxed SIMD. It works offline.")
    page.reload()
    see(page, "#status", "Ready")
    answer_greedily(page)


def test_a_broken_download_resumes_and_a_corrupt_piece_is_noticed(tiny, page, tmp_path):
    site, listed = shutil.copytree(tiny, tmp_path / "site"), json.loads((tiny / "model.json").read_bytes())
    piece = site / f"pieces/{listed['image'][-1]['sha256']}.bin"
    intact = piece.read_bytes()
    with hosting(site, reads_headers=False) as host:
        host.broken.add(piece.name)
        page.goto(host.url)
        see(page, "#cause", piece.name)
        host.broken.clear()
        piece.write_bytes(intact[:-1] + bytes([intact[-1] ^ 1]))
        button(page, "Try again").click()
        see(page, "#cause", "does not match its hash")
        piece.write_bytes(intact)
        button(page, "Try again").click()
        see(page, "#status", "Ready")
    others = [count for name, count in host.requests.items() if name.endswith(".bin") and name != piece.name]
    assert others == [1, 1, 1]


def test_a_browser_takes_the_code_that_it_understands_or_says_that_it_cannot_run(tiny, page, tmp_path):
    """No setting turns SIMD off any more, so a variant is cut short to make it invalid."""
    site, listed = shutil.copytree(tiny, tmp_path / "site"), json.loads((tiny / "model.json").read_bytes())
    outcomes = ("#facts", "plain SIMD"), ("#cause", "This browser cannot run the model")
    with hosting(site, reads_headers=False) as host:
        for variant, outcome in zip(listed["code"], outcomes, strict=True):
            variant["ends"][-1] -= 1
            (site / "model.json").write_text(json.dumps(listed))
            page.goto(host.url)
            see(page, *outcome)


@pytest.mark.parametrize(
    ("lacking", "sentence"),
    [("Promise.withResolvers", "a browser from 2024 or later"), ("WebAssembly", "cannot run the model")],
)
def test_an_old_browser_is_told_so(tiny, page, lacking, sentence):
    page.add_init_script(f"delete globalThis.{lacking}")
    with hosting(tiny, reads_headers=False) as host:
        page.goto(host.url)  # which waits for its scripts
        expect(page.get_by_text(sentence)).to_be_visible(timeout=PATIENCE)
