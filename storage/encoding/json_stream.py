"""Cuts text into JSON values, however they are laid out. A damaged one costs only itself."""

import re
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from ebt_node.errors import InvalidInputError
from ebt_node.storage.encoding.canonical import MAX_NESTING, too_deep

# Above the largest block in base64, and the largest entry with every byte escaped.
MAX_RECORD_BYTES = 8 * 1024 * 1024
# With no value in so many bytes or lines, the input is taken for something else, perhaps endless.
MAX_GAP_BYTES = 4 * MAX_RECORD_BYTES
MAX_GAP_LINES = 1_000_000

_PIECE_CHARACTERS = 64 * 1024
_OPEN_BRACE = ord("{")
_STRING = rb'"(?:[^"\\\n]++|\\.)*+"'
_UP_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|%b)*+' % _STRING)
_SCALAR_IN_ARRAY = re.compile(rb"(?:%b|[-+.\w]++)(?=[ \t]*+[,\]])" % _STRING)
# Also what is left where files were joined or pasted: a BOM, no-break space or DOS end mark.
_BETWEEN_VALUES = re.compile(rb"(?:[ \t\n\x1a\x1e]++|\xef\xbb\xbf|\xc2\xa0)*+")


class Unreadable(NamedTuple):
    """A part of a file that holds no usable record."""

    line: int
    cause: str
    # The part may have held any number of records.
    uncounted: bool = False


class Parsed(NamedTuple):
    """A JSON value, and the line on which it starts."""

    line: int
    value: Any


def scan(
    text: IO[str], parse: Callable[[bytes], Any], *, unwrap_arrays: bool
) -> Iterator[Parsed | Unreadable]:
    """Each value of `text`. With `unwrap_arrays`, an outermost array stands for its items."""
    return iter(_Scanner(text, parse, unwrap_arrays))


def rest_of_file(line: int, cause: str) -> Unreadable:
    return Unreadable(line, f"{cause}, so the rest of the file cannot be read", uncounted=True)


def too_large() -> InvalidInputError:
    return InvalidInputError(f"the record is over the limit of {MAX_RECORD_BYTES} bytes")


class _Scanner:
    """Finds where each JSON value of a text ends, and where to go on after a damaged one."""

    def __init__(self, text: IO[str], parse: Callable[[bytes], Any], unwrap_arrays: bool) -> None:
        self._text = text
        # Read and not yet consumed. Deleting from the front of a bytearray takes constant time.
        self._ahead = bytearray()
        # What has been read since the last value.
        self._gap_bytes = self._gap_lines = 0
        self._ended = self._gave_up = False
        self._parse = parse
        self._unwrap_arrays = unwrap_arrays
        self._line = 1
        # The width of the current line's indentation, and whether nothing else of it was consumed.
        self._indent = 0
        self._at_line_start = True
        self._in_array = False

    def __iter__(self) -> Iterator[Parsed | Unreadable]:
        item: Parsed | Unreadable | None = None
        while self._skip_space():
            mark = self._ahead[:1]
            if mark == b"[" and self._unwrap_arrays and not self._in_array:
                self._in_array = True
            elif mark == b"]" and self._in_array:
                self._in_array = False
            elif mark != b"," or (self._at_line_start and not self._in_array):
                item = self._whole_line() or self._any_layout()
                if isinstance(item, Parsed):
                    self._gap_bytes = self._gap_lines = 0
                yield item
                if not self._ahead and self._at_line_start:
                    yield from self._objects_by_line()
                continue
            self._consume(1)
        if self._gave_up:
            cause = f"no JSON value in {MAX_GAP_BYTES} bytes or {MAX_GAP_LINES} lines"
            yield rest_of_file(self._line, cause)
        elif self._in_array and not isinstance(item, Unreadable):
            cause = "the array is never closed, so the file may be cut short"
            yield Unreadable(self._line, cause, uncounted=True)

    def _objects_by_line(self) -> Iterator[Parsed]:
        """NDJSON, for as long as it lasts, goes straight from the reader to the parser."""
        while (piece := self._more()).endswith(b"}\n") and piece[0] == _OPEN_BRACE:
            try:
                value = self._parse(piece)
            except InvalidInputError:
                return
            self._ahead.clear()
            self._gap_bytes = self._gap_lines = 0
            self._line += 1
            yield Parsed(self._line - 1, value)

    def _more(self, until: str = "\n") -> bytes:
        """Read lines up to one that holds `until`, or a piece's worth. Empty only at the end."""
        if self._ended:  # A terminal that is asked again would wait for another Ctrl-D.
            return b""
        read_line = self._text.readline
        text = line = read_line(_PIECE_CHARACTERS)
        while line and until not in line and len(text) < _PIECE_CHARACTERS:
            text += (line := read_line(_PIECE_CHARACTERS))
        piece = text.encode(errors="surrogateescape")
        self._ahead += piece
        self._gap_bytes += len(piece)
        self._gap_lines += 1
        self._gave_up = self._gap_bytes > MAX_GAP_BYTES or self._gap_lines > MAX_GAP_LINES
        self._ended = self._gave_up or not line
        return piece

    def _whole_line(self) -> Parsed | None:
        """The usual case, which needs no search for the value's end."""
        end = self._ahead.find(b"\n", 0, MAX_RECORD_BYTES) if self._at_line_start else -1
        if end < 0 or self._ahead[end - 1] == _OPEN_BRACE:
            return None
        try:
            parsed = Parsed(self._line, self._parse(bytes(self._ahead[:end]).removesuffix(b",")))
        except InvalidInputError:
            return None
        del self._ahead[: end + 1]
        self._line += 1
        self._indent = 0
        return parsed

    def _any_layout(self) -> Parsed | Unreadable:
        line, end, closed = self._line, 0, False
        find_end = self._end_of_container if self._ahead[0] in b"[{" else self._end_of_scalar
        try:
            end, closed = find_end()
            if end > MAX_RECORD_BYTES:
                raise too_large()
            text = bytes(self._ahead[:end])
            # As `_whole_line` would have read it, had the line's end arrived.
            value = self._parse(text.removesuffix(b",") if self._at_line_start else text)
        except InvalidInputError as error:
            if closed and self._in_array and self._ahead.find(b"\n", 0, end) < 0:
                self._consume(end)
                return Unreadable(line, str(error))
            loss = "" if self._at_line_start else "; the rest of the line cannot be read"
            self._skip_damage()
            return Unreadable(line, f"{error}{loss}", uncounted=bool(loss))
        self._consume(end)
        return Parsed(line, value)

    def _end_of_scalar(self) -> tuple[int, bool]:
        while True:
            if self._in_array and (scalar := _SCALAR_IN_ARRAY.match(self._ahead)):
                return scalar.end(), True
            if (end := self._ahead.find(b"\n")) >= 0:
                return end, False
            if not self._read_on():
                return len(self._ahead), False

    def _end_of_container(self) -> tuple[int, bool]:
        """Where the brackets balance, and True; or where it is clear that they never will."""
        ahead, at = self._ahead, 0
        open_brackets: list[bytes] = []
        while at <= MAX_RECORD_BYTES:
            at = _end(_UP_TO_BRACKET, ahead, at)
            mark = bytes(ahead[at : at + 1])
            if mark in (b"", b'"'):  # The rest is still to be read, or a string is never closed.
                if (end := ahead.find(b"\n", at)) >= 0:
                    return end, False
                if not self._read_on(until="}" if open_brackets[0] == b"{" else "]"):
                    return len(ahead), False
                continue
            if mark in b"]}":
                open_brackets.pop()
                if not open_brackets:
                    return at + 1, True
            elif open_brackets and _starts_another_record(ahead, at, open_brackets[-1]):
                return at, False
            elif len(open_brackets) == MAX_NESTING:
                raise too_deep()
            else:
                open_brackets.append(mark)
            at += 1
        return at, False

    def _read_on(self, until: str = "\n") -> bool:
        """Read to a line's end, or until twice as much is held, so that rescans stay linear."""
        held = len(self._ahead)
        while len(self._ahead) <= min(2 * held, MAX_RECORD_BYTES):
            chunk = self._more(until)
            if not chunk or b"\n" in chunk:
                break
        return len(self._ahead) > held

    def _skip_damage(self) -> None:
        """Skip this line, those indented under it, and the line that closes them."""
        indent, is_container = self._indent, self._ahead[0] in b"[{"
        self._skip_line()
        while is_container and self._skip_space() and self._indent > indent:
            self._skip_line()
        if is_container and self._indent == indent and self._ahead.startswith(b"}"):
            self._consume(1)

    def _skip_line(self) -> None:
        while (end := self._ahead.find(b"\n")) < 0:
            self._ahead.clear()
            if not self._more():
                return
        self._consume(end)

    def _skip_space(self) -> bool:
        """Move to the next thing that is not space. False at the end of the text."""
        while self._ahead or self._more():
            if self._ahead[0] == _OPEN_BRACE:  # The usual case, which needs no search.
                return True
            end = _end(_BETWEEN_VALUES, self._ahead, 0)
            if not end:
                return True
            last_break = self._ahead.rfind(b"\n", 0, end)
            if last_break >= 0:
                self._line += self._ahead.count(b"\n", 0, end)
                self._indent, self._at_line_start = 0, True
            if self._at_line_start:
                self._indent += end - last_break - 1
            del self._ahead[:end]
        return False

    def _consume(self, size: int) -> None:
        self._line += self._ahead.count(b"\n", 0, size)
        self._at_line_start = False
        del self._ahead[:size]


def _starts_another_record(text: bytearray, at: int, inside: bytes) -> bool:
    """Whether the bracket at `at` begins a line, in a place where JSON allows no value."""
    before = at - 1
    while text[before] in b" \t\n":
        before -= 1
    value_may_follow = b"[," if inside == b"[" else b":"
    return text[before] not in value_may_follow and text.find(b"\n", before, at) >= 0


def _end(always_matches: re.Pattern[bytes], text: bytearray, at: int) -> int:
    match = always_matches.match(text, at)
    return match.end() if match else at
