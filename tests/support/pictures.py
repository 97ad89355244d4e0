"""Reading pictures back out of a terminal's escape sequences, as the protocols' documents describe them."""

import re
from base64 import b64decode

_TMUX = re.compile(rb"\x1bPtmux;((?:[^\x1b]|\x1b\x1b)*)\x1b\\")
_KITTY = re.compile(rb"\x1b_G([^;]*);([^\x1b]*)\x1b\\")
_ITERM2 = re.compile(rb"\x1b\]1337;(\w+)=?([^\a]*)\a")


def past_tmux(written):
    """What tmux would hand to the terminal around it."""
    return b"".join(inner.replace(b"\x1b\x1b", b"\x1b") for inner in _TMUX.findall(written))


def kitty_pictures(written):
    """Each picture's keys and file."""
    pictures, first, data = [], None, b""
    for text, payload in _KITTY.findall(written):
        keys = dict(pair.split("=") for pair in text.decode().split(","))
        if keys.get("a") == "q":
            continue
        assert len(payload) <= 4096 and len(payload) % 4 == 0 and keys["q"] == "2"
        assert first is None or set(keys) <= {"m", "q"}
        first, data = first or keys, data + payload
        if keys["m"] == "0":
            assert (first["a"], first["f"]) == ("T", "100")
            pictures.append((first, b64decode(data, validate=True)))
            first, data = None, b""
    assert first is None
    return pictures


def iterm2_pictures(written):
    pictures, text, data = [], b"", b""
    for command, rest in _ITERM2.findall(written):
        if command == b"FilePart":
            data += rest
        elif command in (b"File", b"MultipartFile"):
            text, _, data = rest.partition(b":")
        if command in (b"File", b"FileEnd"):
            keys, file = dict(pair.split("=") for pair in text.decode().split(";")), b64decode(data)
            assert (keys["inline"], keys["size"]) == ("1", str(len(file)))
            pictures.append((keys, file))
    return pictures
