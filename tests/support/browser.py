"""Real browsers for the page, and what a person does in it."""

import re
import shutil
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.server import CHAT

# Both would call their makers' servers, so neither may look a name up.
BROWSERS = {
    "chromium": {
        "args": ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
    },
    "firefox": {  # Debian's own build, over WebDriver BiDi
        "channel": "moz-firefox",
        "firefox_user_prefs": {"network.dns.disabled": True, "network.proxy.type": 0},
    },
}


@contextmanager
def launched(name, downloads):
    if not (path := next(filter(None, map(shutil.which, (name, f"{name}-esr", f"{name}-browser"))), None)):
        pytest.skip(f"{name} is not on PATH")
    with sync_playwright() as playwright:
        browser = getattr(playwright, name).launch(
            executable_path=path, downloads_path=downloads, **BROWSERS[name]
        )
        yield browser
        browser.close()


@contextmanager
def behind_prefix(server, prefix):
    """The address of a proxy that serves `server` under `prefix`, and nothing outside it."""

    class Relay(socketserver.StreamRequestHandler):
        def handle(self):
            lines = []
            while (line := self.rfile.readline()).strip():
                lines.append(line)
            head = b"".join(lines).decode()
            if not re.match(rf"\w+ {prefix}/", head):
                return
            length = re.search(r"(?i)^content-length: (\d+)", head, re.M)
            head = re.sub(r"(?im)^connection: .*\n", "", head.replace(prefix, "", 1))
            with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as inner:
                inner.sendall(f"{head}Connection: close\r\n\r\n".encode())
                inner.sendall(self.rfile.read(int(length[1])) if length else b"")
                with suppress(ConnectionError):
                    while data := inner.recv(1 << 16):
                        self.wfile.write(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay, bind_and_activate=False) as proxy:
        proxy.daemon_threads, proxy.request_queue_size = True, 64
        proxy.server_bind()
        proxy.server_activate()
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}{prefix}"
        finally:
            proxy.shutdown()


def message_box(page):
    return page.get_by_role("textbox", name="Message")


def button(page, name):
    """The last of that name, which is the latest turn's."""
    return page.get_by_role("button", name=name, exact=True).last


def double_click(target):
    if target.page.context.browser.browser_type.name == "chromium":
        target.dblclick(delay=50)
    else:  # Firefox's driver sends two clicks, which a busy machine can set a second apart
        target.evaluate("it => [1, 2].forEach(detail => it.dispatchEvent(new MouseEvent('click', {detail})))")


def ask(page, question):
    message_box(page).fill(question)
    page.keyboard.press("Enter")


def wait_for_the_answer(page):
    expect(button(page, "Send")).to_be_visible()


def converse(page, server, question, answer):
    server.will_say(answer)
    ask(page, question)
    wait_for_the_answer(page)


def sent_by(page, act):
    """The body of the chat request that `act` makes the page send. Its answer has ended on return."""
    page.evaluate(
        """path => {
            const real = fetch;
            window.fetch = (url, init) => {
                if (path.endsWith(url)) [window.sent, window.fetch] = [JSON.parse(init.body), real];
                return real(url, init);
            };
        }""",
        CHAT,
    )
    act()
    wait_for_the_answer(page)
    return page.evaluate("window.sent")


def said_in(request):
    return [message["content"] for message in request["messages"]]


def give_files(page, how, files):
    """Pastes or drops `files`, each a name, a type and bytes."""
    message_box(page).evaluate(
        """(box, [how, files]) => {
            const data = new DataTransfer();
            for (const [name, type, bytes] of files) {
                data.items.add(new File([Uint8Array.from(bytes)], name, { type }));
            }
            const event = new Event(how, { bubbles: true, cancelable: true });
            box.dispatchEvent(Object.assign(event, { clipboardData: data, dataTransfer: data }));
        }""",
        [how, [(name, kind, list(content)) for name, kind, content in files]],
    )


def chart(page, title):
    return page.get_by_role("figure", name=title)
