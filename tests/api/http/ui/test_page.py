"""The page in real browsers, against live servers."""

import base64
import json
import re
from contextlib import suppress
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    ask,
    behind_prefix,
    button,
    chart,
    converse,
    double_click,
    give_files,
    message_box,
    said_in,
    sent_by,
    wait_for_the_answer,
)
from tests.support.photos import swatch
from tests.support.renders import OPTIONS, PROMPT, pixels_of
from tests.support.server import CHAT, HELLO, eventually, live_server
from tests.support.vision_files import write_seeing_model

pytestmark = pytest.mark.slow

STORED = Path(__file__).parents[3] / "stored/0.2.0/chats.json"
MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b> é🌳 <script>1</script>'
CODE = 'if a < b:\n    print("$x$")'


class TestAnswers:
    @pytest.mark.each_browser
    def test_markdown_is_drawn_as_it_streams(self, page, agent):
        table = "|a|b|\n|-|-:|\n|1|2|"
        maths = r"$5 or $6, $x^2$, \(y\), $\nope$" + "\n$$\n\\frac ab\n$$"
        agent.will_say(f"<think>*Hm.*</think>{table}\n\n{maths}\n\n3. c\n\n```python\n{CODE}\n```")
        agent.device.allow(4)
        ask(page, "Hello")
        expect(page.locator(".thinking .markdown")).to_be_visible()
        agent.device.allow(30)
        expect(page.get_by_role("cell")).to_have_text(["1", "2"])
        expect(page.locator(".thinking .markdown")).to_be_hidden()
        page.locator("table").evaluate("table => table.id = 'first'")
        agent.device.allow()
        wait_for_the_answer(page)
        expect(page.locator("#first td[align=right]")).to_have_text("2")  # it was not made again
        expect(page.locator(".answer math")).to_have_count(3)
        expect(page.locator(".answer p").first).to_contain_text(re.compile(r"^\$5 or \$6, .*\\nope"))
        expect(page.locator("math[display=block] mfrac")).to_be_visible()
        expect(page.locator("ol")).to_have_attribute("start", "3")
        expect(page.locator("pre .hljs-keyword")).to_have_text("if")
        button(page, "Copy code").click()
        message_box(page).press("Control+v")
        expect(message_box(page)).to_have_value(CODE)

    def test_markdown_is_read_as_models_write_it(self, page, agent):
        converse(page, agent, "Hello", "$ x^2 $, $ 5 or $ 6, 2*3*4, *5*\n\n|a|\n|-|\n|1<br>2 `<br>`|")
        expect(page.locator(".answer math")).to_have_text("x2")
        expect(page.locator(".answer p")).to_contain_text(", $ 5 or $ 6, 2*3*4, 5")
        assert page.get_by_role("cell").inner_text() == "1\n2 <br>"

    @pytest.mark.each_browser
    def test_nothing_that_is_said_is_live(self, page, agent):
        links = "[a](javascript:alert(1)) [b](/admin) [c](data:text/html,x) ![d](http://127.0.0.1:9/d.png)"
        maths = r"$\href{javascript:1}{e}$ $\includegraphics{f}$ $\ref{g}$ $$h\tag1\label{status}$$"
        converse(page, agent, "<u>Hello</u>", f"<think><i>Hm.</i></think>{MARKUP}\n\n{links} {maths}")
        expect(page.locator(".question")).to_have_text("<u>Hello</u>")
        expect(page.locator(".thinking p")).to_have_text("<i>Hm.</i>")
        expect(page.locator(".answer p").first).to_have_text(MARKUP)
        expect(page.locator(".maths code")).to_have_count(2)
        expect(page.locator(".maths math")).to_have_count(1)
        expect(page.locator("article :is(img, script, b, i, u, [onerror], [id])")).to_have_count(0)
        expect(page.locator("article [href]")).to_have_attribute("href", "http://127.0.0.1:9/d.png")

    def test_tokens_show_their_probabilities_on_request(self, page, agent):
        page.get_by_role("checkbox", name="Probabilities").check()
        converse(page, agent, "Hello", "é!")
        expect(page.locator(".tokens")).to_contain_text("é!")
        page.locator(".tokens").press("ArrowRight")
        expect(page.locator(".odds")).to_contain_text(re.compile(r'"" \d+\.\d% against "'))
        button(page, "Token probabilities").click()
        expect(page.locator(".answer .markdown")).to_have_text("é!")

    def test_earlier_versions_stay_reachable(self, page, agent):
        converse(page, agent, "One", "A")
        converse(page, agent, "Two", "B")
        agent.will_say("C")
        assert said_in(sent_by(page, button(page, "Retry").click)) == ["One", "A", "Two"]
        page.get_by_role("button", name="Edit").first.click()
        page.get_by_role("textbox", name="Question").fill("Uno")
        agent.will_say("D")
        assert said_in(sent_by(page, lambda: page.keyboard.press("Enter"))) == ["Uno"]
        expect(page.locator(".answer")).to_have_text(["D"])
        button(page, "Earlier version").click()
        expect(page.locator(".answer")).to_have_text(["A", "C"])
        button(page, "Earlier version").click()
        expect(button(page, "Earlier version")).to_be_focused()
        page.reload()
        expect(page.locator(".answer")).to_have_text(["A", "B"])

    def test_an_edit_stops_the_answer_that_is_on_its_way(self, page, agent):
        agent.will_say("abcdefghijklmnopqrstuvwxyz")
        agent.device.allow(3)
        ask(page, "One")
        expect(page.locator(".answer")).to_contain_text("a")
        button(page, "Edit").click()
        page.keyboard.type("?\n")
        expect(page.locator(".question")).to_have_text("One?")
        button(page, "Stop").press("Escape")
        button(page, "Earlier version").click()
        expect(page.locator(".question, .ending span")).to_have_text(["One", "Stopped."])

    def test_a_double_click_counts_once_and_stopping_cancels(self, page, agent):
        cancelled = agent.metric("requests_total", outcome="cancelled")
        agent.will_say("a" * 200)
        agent.device.allow(5)
        message_box(page).fill("Hello")
        double_click(button(page, "Send"))
        expect(page.locator(".answer")).to_contain_text("aaa")
        message_box(page).fill("Half a thou")
        double_click(button(page, "Stop"))
        expect(page.locator(".ending")).to_contain_text("Stopped.")
        expect(page.locator(".answer")).to_contain_text("aaa")
        expect(message_box(page)).to_have_value("Half a thou")
        expect(message_box(page)).to_be_focused()
        agent.device.allow()
        eventually(lambda: agent.metric("requests_total", outcome="cancelled") == cancelled + 1)
        agent.device.allow(0)
        page.keyboard.press("Enter")
        page.keyboard.press("Escape")
        expect(page.locator(".ending span")).to_have_text(["Stopped.", "Stopped."])

    def test_each_limit_is_named_and_a_full_context_has_a_way_on(self, visit, served_model):
        with live_server(served_model, context_length=256, max_tokens=40) as server:
            page = visit(server.url)
            note = page.locator(".ending").last
            page.get_by_label("Max tokens").fill("30")
            converse(page, server, "One", "a" * 50)
            expect(note).to_contain_text("Cut off at Max tokens")
            page.get_by_label("Max tokens").fill("50")
            converse(page, server, "Two", "b" * 50)
            expect(note).to_contain_text("the server's own limit")
            used = int(page.locator(".context").inner_text().split()[0])
            converse(page, server, "c" * (256 - used - 45), "c" * 50)
            expect(note).to_contain_text("context is full")
            expect(page.locator(".context")).to_have_text("256 of 256 tokens of context")
            converse(page, server, "d" * 190, "Yes")
            expect(note).to_contain_text("does not fit")
            button(page, "Leave out old turns and retry").click()
            expect(page.locator(".answer").last).to_have_text("Yes")
            expect(page.locator(".divider")).to_contain_text("3 turns above")
            button(page, "Include again").click()
            expect(page.locator(".context")).to_contain_text("About")

    def test_a_request_that_is_too_large_has_a_way_on(self, visit, served_model):
        with live_server(served_model, max_body_bytes=700) as server:
            page = visit(server.url)
            converse(page, server, "a" * 300, "A")
            converse(page, server, "b" * 300, "B")
            expect(page.locator(".ending").last).to_contain_text("more than the server takes")
            button(page, "Leave out old turns and retry").click()
            expect(page.locator(".answer").last).to_have_text("B")

    def test_a_message_waits_for_its_file_and_an_edit_can_remove_it(self, page, agent):
        page.evaluate("""() => {
            const [read, held] = [Blob.prototype.arrayBuffer, new Promise((go) => (window.release = go))];
            Blob.prototype.arrayBuffer = function () { return held.then(() => read.call(this)); };
        }""")
        give_files(page, "drop", [("a.txt", "text/plain", b"Slow")])
        agent.will_say("A")
        ask(page, "Hello")
        expect(message_box(page)).to_have_value("Hello")
        page.evaluate("release()")
        expect(page.locator(".asked li, .answer")).to_have_text(["a.txt", "A"])
        button(page, "Edit").click()
        button(page, "Remove a.txt").click()
        agent.will_say("B")
        assert said_in(sent_by(page, lambda: page.keyboard.press("Enter"))) == ["Hello"]

    def test_text_files_go_with_the_question(self, page, agent):
        files = [
            ("a.md", "", "\ufeff```\r\né\r\n".encode()),
            ("B.TXT", "text/plain", "木".encode("utf-16")),
            ("c.bin", "", b"\0\1"),
            ("d.png", "image/png", b""),
        ]
        give_files(page, "drop", files)
        expect(page.locator(".notice")).to_contain_text(["c.bin was not", "does not read pictures"])
        agent.will_say("Hi")
        sent = sent_by(page, lambda: ask(page, "Hello"))
        assert said_in(sent) == ["a.md:\n````\n```\né\n````\n\nB.TXT:\n```\n木\n```\n\nHello"]

    @pytest.mark.each_browser
    def test_pictures_go_to_a_model_that_sees_and_another_is_told_of_them(
        self, visit, served_model, tmp_path
    ):
        small, wide = swatch(size=(4, 4)), swatch(size=(3072, 32))
        other = {"blind": {"model": str(served_model)}}
        with live_server(write_seeing_model(tmp_path), models=other, max_tokens=1) as server:
            page = visit(server.url)
            give_files(page, "paste", [("a.png", "image/png", each) for each in (small, wide)])
            expect(page.locator(".entry img")).to_have_count(2)
            server.will_say("A")
            [[*pictures, text]] = said_in(sent_by(page, lambda: ask(page, "Hello")))
            expect(page.locator(".answer")).to_have_text("A")
            page.reload()
            expect(page.locator(".asked img")).to_have_count(2)
            page.get_by_role("combobox", name="Model").select_option("blind")
            told, _, _ = said_in(sent_by(page, lambda: ask(page, "More")))
        assert text == {"type": "text", "text": "Hello"}
        assert told == "(picture left out: a.png)\n" * 2 + "Hello"
        first, second = (content_of(each["image_url"]["url"]) for each in pictures)
        assert first == small and pixels_of(second)[0] == (1536, 16)


class TestOptions:
    def test_they_are_sent_and_outlast_a_reload(self, page, agent):
        converse(page, agent, "Hello", "Hi")
        page.get_by_label("System prompt").fill("Be brief.")
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Thinking effort").select_option("low")
        message_box(page).fill("More")
        page.reload()
        expect(page.get_by_label("Thinking effort")).to_be_visible()
        agent.will_say("Yes")
        sent = sent_by(page, button(page, "Send").click)
        assert said_in(sent) == ["Be brief.", "Hello", "Hi", "More"]
        assert (sent["temperature"], sent["top_p"], sent["reasoning_effort"]) == (0, None, "low")

    def test_the_chosen_model_is_asked_and_shows_its_defaults(self, visit, served_model):
        table = {name: {"model": str(served_model), "top_k": k} for name, k in (("first", 3), ("other", 7))}
        with live_server(served_model, models=table, max_tokens=1) as server:
            page = visit(server.url)
            expect(page.get_by_label("Top K")).to_have_attribute("placeholder", "3")
            page.get_by_role("combobox", name="Model").select_option("other")
            page.reload()
            expect(page.get_by_label("Top K")).to_have_attribute("placeholder", "7")
            assert sent_by(page, lambda: ask(page, "Hello"))["model"] == "other"

    def test_a_bad_regex_is_explained_and_can_be_mended(self, page):
        pattern = page.get_by_role("textbox", name="Regex")
        page.get_by_role("radio", name="Regex").check()
        pattern.fill("(a")
        ask(page, "Hello")
        expect(page.locator(".ending")).to_contain_text(re.compile("^Regex: "))
        expect(pattern).to_have_attribute("aria-invalid", "true")
        pattern.fill(r"\*[A-Z]{3}\*" + "\n")
        button(page, "Retry").click()
        expect(page.locator(".facts")).to_contain_text("constrained")
        expect(page.locator(".answer")).to_have_text(re.compile(r"^\*[A-Z]{3}\*$"))
        expect(button(page, "Earlier version")).to_be_hidden()

    def test_a_schema_arrives_as_it_was_typed(self, page):
        editor = page.get_by_role("textbox", name="JSON Schema")
        page.get_by_role("radio", name="JSON Schema").check()
        for bad in "{", '{"type": "tree"}':
            editor.fill(bad)
            ask(page, "Hello")
            wait_for_the_answer(page)
            expect(page.locator(".ending").last).to_contain_text(
                re.compile("^JSON Schema: (?!.*json_schema)")
            )
        members = {"b": {"const": 9007199254740993}, "2024": {"const": 1}}
        editor.fill(
            json.dumps(
                {
                    "properties": members,
                    "required": [*members],
                    "type": "object",
                    "additionalProperties": False,
                }
            )
        )
        assert said_in(sent_by(page, lambda: ask(page, "Again"))) == ["Again"]
        answer = json.loads(page.locator(".answer").last.text_content())
        assert list(answer.items()) == [("b", 9007199254740993), ("2024", 1)]


class TestKeeping:
    def test_chats_are_listed_searched_renamed_and_deleted_with_an_undo(self, page, agent):
        titles = page.locator(".listed a")
        converse(page, agent, "Pines", "Needles")
        page.get_by_role("link", name="New chat").click()
        expect(page.locator("article")).to_have_count(0)
        converse(page, agent, "Maples", "Leaves")
        expect(titles).to_have_text(["Maples", "Pines"])
        page.get_by_label("Search chats").fill("NEEDLE")
        expect(titles).to_have_text(["Pines"])
        titles.click()
        button(page, "Rename").click()
        page.get_by_role("textbox", name="Title").fill("<b>Conifers</b>")
        page.keyboard.press("Enter")
        expect(titles).to_have_text(["<b>Conifers</b>"])
        button(page, "Delete").click()
        expect(page.locator("article, .listed a")).to_have_count(0)
        button(page, "Undo").click()
        expect(page.locator(".answer")).to_have_text("Needles")

    @pytest.mark.each_browser
    def test_the_stored_format_comes_back_whole(self, page, tmp_path, downloads):
        stored = json.loads(STORED.read_bytes())
        looped = json.loads(STORED.read_bytes())
        looped["conversations"][0]["turns"][0]["parent"] = "c"
        for content, notice in [
            ("{", "it is not JSON"),
            (json.dumps(stored | {"version": 2}), "it has version 2"),
            (json.dumps(looped), "conversation 1 is damaged"),
            (json.dumps(stored).replace("data:image/gif", "//127.0.0.1:9/"), "conversation 1 is damaged"),
            *[("\ufeff" + json.dumps(stored), "Imported 1 chat.")] * 2,
        ]:
            import_chats(page, tmp_path, content)
            expect(page.locator(".notice")).to_contain_text(notice)
            button(page, "Dismiss").click()
        page.get_by_role("link", name="Trees").click()
        expect(page.locator(".answer")).to_have_text(["A pine 🌲", "Yes"])
        earlier = set(downloads.iterdir())
        button(page, "Export").click()
        assert eventually(lambda: json_among(set(downloads.iterdir()) - earlier)) == stored

    @pytest.mark.each_browser
    def test_two_tabs_lose_nothing_of_each_others(self, page, visit, agent):
        converse(page, agent, "One", "A")
        other = visit(page.url)
        converse(other, agent, "Two", "B")
        page.bring_to_front()
        expect(page.locator(".answer")).to_have_text(["A", "B"])
        agent.will_say("CCCCCCCCCCCC")
        agent.device.allow(2)
        ask(page, "Three")
        other.bring_to_front()
        expect(other.locator(".answer").last).to_contain_text("C")
        other.locator(".listed a").hover()
        button(other, "Delete").click()
        expect(other.locator("article")).to_have_count(0)
        agent.device.allow()
        other.get_by_role("link", name="One").click()
        expect(other.locator(".answer")).to_have_text(["A", "B", "CCCCCCCCCCCC"])

    def test_a_long_chat_is_left_alone_while_an_answer_streams(self, page, agent, tmp_path):
        archive = json.loads(STORED.read_bytes())
        [chat] = archive["conversations"]
        first = chat["turns"][0] | {"question": {"text": "Go on", "attachments": []}}
        chat["turns"] = [first | {"id": f"t{n}", "parent": f"t{n - 1}" if n else None} for n in range(200)]
        chat["leftOut"] = 199
        import_chats(page, tmp_path, json.dumps(archive))
        page.get_by_role("link", name="Trees").click()
        expect(page.locator("article")).to_have_count(200)
        agent.will_say("word " * 200)
        agent.device.allow(2)
        ask(page, "Hello")
        expect(page.locator(".answer").last).to_contain_text("w")
        page.evaluate("""() => {
            window.touched = new Set();
            const note = (changes) => changes.forEach(({ target }) => touched.add(target.closest("article")));
            const watched = { subtree: true, childList: true, attributes: true };
            new MutationObserver(note).observe(document.querySelector(".turns"), watched);
        }""")
        agent.device.allow(15)
        expect(page.locator(".answer").last).to_contain_text("word word word")
        assert page.evaluate("touched.size") == 1
        expect(page.locator(".answer").last).to_be_in_viewport()


class TestTheServer:
    def test_the_key_is_asked_for_without_taking_the_focus(self, visit, served_model):
        with live_server(served_model, api_key="sesame") as server:
            page = visit(server.url, "Needs a key")
            expect(message_box(page)).to_be_focused()
            converse(page, server, "Hello", "Hi")
            expect(page.locator(".ending")).to_contain_text("API key")
            enter_key(page, "🌳")
            expect(page.get_by_text("The server refused that key.")).to_be_visible()
            enter_key(page, "sesame")
            expect(page.locator("#status")).to_have_text("Ready")
            button(page, "Retry").click()
            expect(page.locator(".answer")).to_have_text("Hi")
            assert "sesame" not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")

    def test_charts_and_actors_follow_it_from_loading_to_offline(self, visit, served_model):
        with live_server(served_model, loaded=False, metrics_prefix="other", max_sequences=1) as server:
            page = visit(server.url, "Loading")
            server.device.allow()
            expect(chart(page, "Tokens/s")).to_contain_text("peak 0")
            expect(page.locator("#actors strong")).to_have_text(["0"] * 7)
            server.will_say("a" * 200)
            server.device.allow(10)
            ask(page, "Hello")
            expect(page.locator(".answer")).to_contain_text("aaa")
            with server.send_raw(CHAT, {"messages": HELLO}):
                expect(chart(page, "Queue").locator("strong")).to_have_text("1")
                expect(chart(page, "Queue")).to_contain_text("1 running")
                expect(chart(page, "Tokens/s")).to_contain_text(re.compile("peak [1-9]"))
            server.stop()
            server.stop()
            expect(page.locator(".ending")).to_contain_text("the server is shutting down")
        expect(page.locator("#status")).to_have_text("Offline")
        expect(page.locator("aside strong")).to_have_text(["–"] * 11)
        line = chart(page, "Queue").locator(".line")
        eventually(lambda: line.evaluate("line => line.getBBox().x + line.getBBox().width") < -0.5)

    def test_a_draft_model_behind_a_path_prefix(self, visit, served_model):
        with (
            live_server(served_model, draft=str(served_model), draft_tokens=3) as server,
            behind_prefix(server, "/tools/llm") as url,
        ):
            page = visit(f"{url}/")
            expect(chart(page, "Draft length")).to_contain_text("no drafts")
            page.get_by_label("Max tokens").fill("24")
            ask(page, "Hello")
            expect(chart(page, "Draft length")).to_contain_text(re.compile(r"[1-9]\d*% accepted"))
            expect(page.locator(".facts")).to_contain_text(re.compile(r"drafts, [1-9][\d.]*% accepted"))

    def test_a_hidden_tab_does_not_poll(self, page):
        set_hidden = """hidden => {
            Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
            document.dispatchEvent(new Event("visibilitychange"));
        }"""
        reading, polls = chart(page, "KV level").locator("strong"), []
        page.evaluate(set_hidden, True)
        expect(reading).to_have_text("–")
        page.on("request", lambda request: polls.append(request.url))
        page.wait_for_timeout(2000)
        assert not polls
        page.evaluate(set_hidden, False)
        expect(reading).to_have_text("FP16")

    def test_an_image_model_has_a_view(self, visit, served_model, pack, expected):
        with live_server(served_model, image_model=str(pack)) as server:
            page = visit(server.url)
            button(page, "Pictures").click()
            studio = page.locator("#studio")
            for label, value in {
                "Prompt": PROMPT,
                "Size": "50x32",
                "Steps": 1,
                "Seed": OPTIONS["seed"],
            }.items():
                studio.get_by_label(label).fill(str(value))
            button(page, "Render").click()
            expect(page.get_by_role("alert")).to_contain_text(re.compile("^Size: "))
            studio.get_by_label("Size").fill("48 × 32")
            button(page, "Render").click()
            assert pixels_of(content_of(page.get_by_alt_text(PROMPT).get_attribute("src"))) == expected


def test_a_phone_shows_the_constraint_and_has_room_for_fingers(browser, visit, agent):
    is_touch = browser.browser_type.name == "chromium"  # Firefox cannot pretend
    page = visit(agent.url, viewport={"width": 320, "height": 600}, has_touch=is_touch)
    message_box(page).fill("q" * 150)
    page.keyboard.press("Enter" if is_touch else "Shift+Enter")
    expect(message_box(page)).to_have_value("q" * 150 + "\n")
    agent.will_say("w" * 150 + "\n." * 20 + f"\n```\n{'x' * 80}")
    button(page, "Send").click()
    expect(page.locator(".facts")).to_contain_text("tokens/s")
    expect(page.locator(".facts")).to_be_in_viewport()
    for panel in "Chats", "Options and charts", None:
        controls = page.locator(":is(button, select, input, summary, a):visible")
        sides = controls.evaluate_all("all => all.flatMap(each => [each.offsetWidth, each.offsetHeight])")
        assert min(sides) >= 44
        for part in "html", ".transcript", "aside", "nav":
            assert page.locator(part).evaluate("part => part.scrollWidth <= part.clientWidth")
        if panel:
            button(page, panel).click()
    page.get_by_role("radio", name="Regex").check()
    page.keyboard.press("Escape")
    expect(page.locator(".entry").get_by_role("button", name="Regex")).to_be_in_viewport(ratio=1)
    expect(page.locator(".entry").get_by_text("Probabilities")).to_be_in_viewport(ratio=1)


def content_of(data_url):
    return base64.b64decode(data_url.partition(",")[2])


def json_among(files):
    """Firefox's driver does not tell when a blob has been saved."""
    for file in files:
        with suppress(FileNotFoundError, ValueError):  # it is still on its way
            return json.loads(file.read_bytes())
    return None


def import_chats(page, folder, content):
    (folder / "chats.json").write_text(content, encoding="utf-8")
    page.locator(".shelf [type=file]").set_input_files(folder / "chats.json")


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
