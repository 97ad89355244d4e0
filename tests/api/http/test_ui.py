import json
import re
import shutil
from urllib.parse import urljoin

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.server import CHAT, HELLO, PATIENCE, eventually, live_server

# Without these, Chromium calls its maker's servers.
OFFLINE = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b> &amp; **é🌳**\n  <script>1</script>'

expect.set_options(timeout=PATIENCE * 1000)


def test_the_page_and_all_it_loads_need_no_key(start):
    server = start(api_key="sesame")
    pending, types = ["/ui"], {}
    while pending:
        response = server.http.get(path := pending.pop())
        assert response.status_code == 200
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
        types[path] = response.headers["Content-Type"].split(";")[0]
        links = re.findall(r'(?:src=|href=|from )"(.+?)"', response.text)
        assert not [link for link in links if link.startswith("/") or ":" in link]
        pending += {urljoin(path, link) for link in links} - set(types)
    assert set(types.values()) == {"text/html", "text/css", "text/javascript", "image/svg+xml"}
    assert server.http.get("/ui/", follow_redirects=True).url.path == "/ui"
    assert server.http.get("/ui/__init__.py").status_code == 401


def test_only_the_pages_own_files_are_served(server):
    for path in "/ui/__init__.py", "/ui/%2e%2e/__init__.py", "/ui/missing.js":
        assert server.http.get(path).status_code == 404


@pytest.mark.slow
class TestInChromium:
    @pytest.fixture(scope="class")
    @staticmethod
    def browser():
        # Playwright runs an event loop in this thread, so it must not outlive the class.
        if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
            pytest.skip("Chromium is not on PATH")
        with sync_playwright() as playwright:
            yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)

    @pytest.fixture
    def visit(self, browser):
        """Opens a server's page, and checks afterwards that no script failed and no policy was broken."""
        context = browser.new_context()
        faults = []

        def visit(server):
            page = context.new_page()
            page.on("pageerror", faults.append)
            page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
            page.on("request", lambda sent: sent.url.startswith(server.url) or faults.append(sent.url))
            page.goto(f"{server.url}/ui")
            return page

        yield visit
        context.close()
        assert not faults

    @pytest.fixture
    def page(self, visit, agent):
        yield visit(agent)
        agent.device.allow()

    def test_markup_stays_text_and_reasoning_is_apart(self, page, agent):
        agent.will_say(f"<think><i>Hm.</i></think>{MARKUP}")
        ask(page, "<u>Hello</u>")
        expect(page.locator(".facts")).to_contain_text(re.compile(r"tokens/s.*first token in.*KV FP16"))
        said = page.locator("article p").all_text_contents()
        assert said == ["<u>Hello</u>", "<i>Hm.</i>", MARKUP]
        assert page.locator("article p *").count() == 0
        expect(page.locator(".reasoning")).to_be_visible()

    def test_the_chosen_model_is_asked(self, visit, served_model):
        table = {name: {"model": str(served_model)} for name in ("first", "other")}
        with live_server(served_model, models=table, max_tokens=1, ignore_eos=True) as server:
            page = visit(server)
            page.get_by_label("Model").select_option("other")
            assert sent_by_asking(page, "Hello")["model"] == "other"
            expect(page.locator(".warning")).to_have_text("Cut off at the token limit")
            page.close()

    def test_the_history_and_options_are_sent_until_a_new_chat(self, page, agent):
        agent.will_say("Hi")
        ask(page, "Hello")
        expect(page.locator(".facts")).to_contain_text("tokens/s")
        page.get_by_label("System prompt").fill("Be brief.")
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Max tokens").fill("2")
        agent.will_say("Long")
        sent = sent_by_asking(page, "More")
        assert [each["content"] for each in sent["messages"]] == ["Be brief.", "Hello", "Hi", "More"]
        assert (sent["temperature"], sent["max_tokens"]) == (0, 2)
        expect(page.locator(".warning")).to_have_text("Cut off at the token limit")
        page.get_by_role("button", name="New chat").click()
        expect(page.locator("article")).to_have_count(0)
        assert [each["content"] for each in sent_by_asking(page, "Anew")["messages"]] == ["Be brief.", "Anew"]
        expect(page.locator(".facts")).to_contain_text("tokens/s")

    @pytest.mark.parametrize("by_key", [False, True])
    def test_stopping_keeps_the_text_and_cancels_the_request(self, page, agent, by_key):
        cancelled = agent.metric("requests_total", outcome="cancelled")
        agent.will_say("a" * 200)
        agent.device.allow(5)
        ask(page, "Hello")
        expect(page.locator(".answer")).to_contain_text("aaa")
        if by_key:
            page.keyboard.press("Escape")
        else:
            page.get_by_role("button", name="Stop").click()
        expect(page.locator(".facts")).to_have_text("Stopped")
        expect(page.locator(".answer")).to_contain_text("aaa")
        expect(page.get_by_label("Message")).to_be_focused()
        agent.device.allow()
        eventually(lambda: agent.metric("requests_total", outcome="cancelled") == cancelled + 1)

    def test_a_bad_regex_is_explained_and_can_be_mended(self, page, agent):
        refusal = agent.http.post(CHAT, json={"messages": HELLO, "regex": "(a"}).json()["error"]["message"]
        page.get_by_role("radio", name="Regex").check()
        page.get_by_label("Pattern").fill("(a")
        ask(page, "Hello")
        expect(page.get_by_role("alert")).to_have_text(refusal)
        expect(page.get_by_label("Pattern")).to_have_attribute("aria-invalid", "true")
        expect(page.get_by_label("Message")).to_have_value("Hello")
        page.get_by_label("Pattern").fill("[A-Z]{3}-[0-9]\n")
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".facts")).to_contain_text("constrained")
        assert re.fullmatch("[A-Z]{3}-[0-9]", page.locator(".answer").text_content())
        expect(page.get_by_role("alert")).to_be_hidden()

    def test_a_schema_shapes_the_answer(self, page):
        editor = page.get_by_role("textbox", name="Schema")
        page.get_by_role("radio", name="JSON Schema").check()
        editor.fill("{")
        ask(page, "Hello")
        expect(page.get_by_role("alert")).to_contain_text("The schema is not JSON")
        editor.fill('{"enum": [[1], [2]]}')
        ask(page, "Hello")
        expect(page.locator(".facts")).to_contain_text("constrained")
        assert json.loads(page.locator(".answer").text_content()) in ([1], [2])

    def test_the_key_is_asked_for_and_not_stored(self, visit, served_model):
        with live_server(served_model, api_key="sesame") as server:
            page = visit(server)
            for wrong in "open", "🌳":
                enter_key(page, wrong)
                expect(page.get_by_text("The server refused that key.")).to_be_visible()
            enter_key(page, "sesame")
            expect(page.locator("#status")).to_have_text("Ready")
            server.will_say("Hi")
            ask(page, "Hello")
            expect(page.locator(".answer")).to_have_text("Hi")
            assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0

    def test_charts_follow_the_server_under_any_prefix(self, visit, served_model):
        with live_server(served_model, loaded=False, metrics_prefix="other", max_sequences=1) as server:
            page = visit(server)
            expect(page.locator("#status")).to_have_text("Loading")
            server.device.allow()
            expect(chart(page, "Tokens/s")).to_contain_text("peak 0")
            expect(chart(page, "KV level")).to_contain_text("FP16")
            server.device.allow(10)
            body = {"messages": HELLO, "ignore_eos": True}
            with server.send_raw(CHAT, body), server.send_raw(CHAT, body):
                expect(chart(page, "Queue").locator("strong")).to_have_text("1")
                expect(chart(page, "Queue")).to_contain_text("1 running")
                expect(chart(page, "Tokens/s")).to_contain_text(re.compile("peak [1-9]"))
                assert chart(page, "Queue").locator(".line").evaluate("line => line.getBBox().height") > 0
        expect(page.locator("#status")).to_have_text("Offline")
        expect(chart(page, "Queue").locator("strong")).to_have_text("–")

    def test_draft_length_is_shown_while_the_server_drafts(self, page):
        scrapes = iter(range(1000))

        def scrape(route):
            count = next(scrapes)
            lines = [f'x_drafted_tokens_total{{source="{source}"}} {4 * count}' for source in "ab"]
            lines += [f'x_accepted_tokens_total{{source="a"}} {6 * count}', "x_speculation_lookahead 3.5"]
            route.fulfill(body="\n".join(lines))

        page.route("**/metrics", scrape)
        expect(chart(page, "Draft length")).to_contain_text(re.compile(r"3\.5\s+75% accepted"))
        page.route("**/metrics", lambda route: route.fulfill(body="x_speculation_lookahead 3.5"))
        expect(chart(page, "Draft length")).to_contain_text(re.compile(r"\b0\s+no drafts"))

    def test_a_hidden_tab_does_not_poll(self, page):
        set_hidden = """hidden => {
            Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
            document.dispatchEvent(new Event("visibilitychange"));
        }"""
        reading, polls = chart(page, "KV level").locator("strong"), []
        expect(reading).to_have_text("FP16")
        page.evaluate(set_hidden, True)
        expect(reading).to_have_text("–")
        page.on("request", lambda request: polls.append(request.url))
        page.wait_for_timeout(2000)
        assert not polls
        page.evaluate(set_hidden, False)
        expect(reading).to_have_text("FP16")

    def test_a_failure_in_mid_answer_is_shown(self, visit, served_model):
        with live_server(served_model) as server:
            page = visit(server)
            server.will_say("a" * 200)
            server.device.allow(5)
            ask(page, "Hello")
            expect(page.locator(".answer")).to_contain_text("aaa")
            server.stop()
            server.stop()
            expect(page.get_by_role("alert")).to_have_text("the server is shutting down")
            expect(page.locator(".facts")).to_have_text("Failed")

    @pytest.mark.parametrize("width", [320, 1280])
    def test_long_words_fit_and_the_end_stays_in_view(self, page, agent, width):
        page.set_viewport_size({"width": width, "height": 600})
        agent.will_say("w" * 150 + "\n." * 30)
        ask(page, "q" * 150)
        expect(page.locator(".facts")).to_contain_text("tokens/s")
        expect(page.locator(".facts")).to_be_in_viewport()
        for part in "html", "#scroller", "aside":
            assert page.locator(part).evaluate("part => part.scrollWidth <= part.clientWidth")


def ask(page, question):
    page.get_by_label("Message").fill(question)
    page.keyboard.press("Enter")


def sent_by_asking(page, question):
    with page.expect_request(f"**{CHAT}") as request:
        ask(page, question)
    return request.value.post_data_json


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def chart(page, title):
    return page.get_by_role("figure", name=title)
