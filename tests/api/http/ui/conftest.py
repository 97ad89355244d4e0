import pytest
from playwright.sync_api import expect

from tests.support.browser import BROWSERS, launched
from tests.support.server import PATIENCE

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request, downloads):
    """Playwright runs an event loop in this thread, so it must not outlive the module."""
    with launched(request.param, downloads) as browser:
        yield browser


@pytest.fixture
def visit(browser, request):
    """Opens a tab, and checks afterwards that no script failed, broke the policy or called elsewhere."""
    is_wanted = request.node.get_closest_marker("each_browser") or "firefox" in request.config.option.keyword
    if browser.browser_type.name == "firefox" and not is_wanted:
        pytest.skip("Firefox is slow, so it runs this only for -k firefox")
    contexts, faults = [], []

    def visit(url, status="Ready", **device):
        """Tabs share their storage, unless `device` asks for other settings."""
        if device or not contexts:
            contexts.append(browser.new_context(**device))
        page = contexts[-1].new_page()
        own = url.partition("#")[0], "data:", "blob:"
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(own) or faults.append(sent.url))
        page.goto(url)
        expect(page.locator("#status")).to_have_text(status)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture
def page(visit, agent):
    yield visit(agent.url)
    agent.device.allow()
