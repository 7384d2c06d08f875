"""Decoding a text file, whichever editor or shell saved it."""

import codecs
import os

from cost_models.errors import ClusterError, printable
from cost_models.units import format_bytes

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def read_text(path: str | os.PathLike[str], limit_bytes: int) -> str:
    """A file's text, with `\\n` line ends and no byte order mark. Refuses an empty, binary or oversized file."""
    name = printable(os.fspath(path))
    try:
        with open(path, "rb") as file:
            content = file.read(limit_bytes + 1)
    except OSError as error:
        raise ClusterError(f"Cannot read {name}: {error.strerror}.") from None
    except ValueError:
        raise ClusterError(f"Cannot read {name}: it is not a valid path.") from None
    if len(content) > limit_bytes:
        raise ClusterError(f"{name} is larger than the limit of {format_bytes(limit_bytes)}. Is it the right file?")
    text = _decode(content)
    if text is None or "\0" in text:
        raise ClusterError(f"{name} is not a text file, or is cut short. Save it as UTF-8.")
    text = text.lstrip("\ufeff").rstrip("\x1a")  # `copy` on Windows ends a file with Ctrl-Z.
    if not text.strip():
        raise ClusterError(f"{name} is empty.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(content: bytes) -> str | None:
    for encoding in _likely_encodings(content):
        try:
            return content.decode(encoding)
        except UnicodeDecodeError:
            continue
    return None


def _likely_encodings(content: bytes) -> tuple[str, ...]:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if content.startswith(mark):
            return (encoding,)
    # TOML and JSON begin with an ASCII character, so a zero byte beside it gives away UTF-16.
    if content[1:2] == b"\0":
        return ("utf-16-le",)
    if content[:1] == b"\0":
        return ("utf-16-be",)
    return ("utf-8", "cp1252")
