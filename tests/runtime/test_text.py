from hypothesis import given
from hypothesis import strategies as st

from shohin.runtime.text import OutputText, Stops


def output(*stops):
    return OutputText(Stops(stops))


def test_a_character_is_held_until_it_is_whole():
    text = output()
    assert [text.feed(bytes([byte])) for byte in "🦜".encode()] == ["", "", "", "🦜"]


@given(st.lists(st.binary(max_size=4) | st.sampled_from([b"\xf0\x9f", b"\xa6", b"\x9c", b"\xed", b"\xa0"])))
def test_any_bytes_decode_as_they_would_in_one_piece(pieces):
    text = output()
    streamed = "".join(map(text.feed, pieces)) + text.feed(b"", last=True)
    assert streamed == b"".join(pieces).decode(errors="replace")


def test_a_stop_string_may_span_tokens():
    text = output("\nResult:")
    assert [text.feed(piece) for piece in (b"done\n", b"Res", b"ult: 4")] == ["done", "", ""]
    assert text.stopped_by == "\nResult:"


def test_the_match_that_starts_first_wins():
    text = output("bc", "abcd")
    assert (text.feed(b"xabcd"), text.stopped_by) == ("x", "abcd")


@given(
    st.lists(st.text("abé", min_size=1, max_size=6), min_size=1, max_size=3),
    st.lists(st.text("abé", max_size=3), max_size=20),
)
def test_matching_agrees_with_searching_the_whole_text(stops, pieces):
    text, seen, sent = output(*stops), "", ""
    for piece in pieces:
        seen += piece
        sent += text.feed(piece.encode())
        if starts := [seen.find(stop) for stop in stops if stop in seen]:
            assert sent == seen[: min(starts)]
            assert seen.startswith(text.stopped_by, len(sent))
            return
        could_match = min(i for i in range(len(seen) + 1) if any(stop.startswith(seen[i:]) for stop in stops))
        assert (sent, text.stopped_by) == (seen[:could_match], None)
    assert sent + text.feed(b"", last=True) == seen
