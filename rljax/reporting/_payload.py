"""The data inside a report: gzipped JSON Lines in base64, which page/data.js reads.

Base64 has no character that means anything in HTML, so no text can break out of it.
"""

import base64
import json
import zlib

_GZIP = 31  # zlib's `wbits` for that format
_MOST_UNPACKED = 32_000_000  # bytes. The time that a browser takes depends on these, and repetition packs very small.


class Payload:
    """Records that are compressed as they are added, so that the room that is left is always known.

    Args:
      characters: the most that `encoded` should have.
    """

    def __init__(self, characters: int):
        self._most_packed = characters * 3 // 4
        self._compressor = zlib.compressobj(wbits=_GZIP)
        self._packed = bytearray()
        self._unpacked = 0

    @property
    def room(self) -> int:
        """The bytes of JSON that are sure to fit."""
        return min(self._most_packed - len(self._packed), _MOST_UNPACKED - self._unpacked)

    def add(self, record: object) -> None:
        # As ASCII, which can also hold the lone surrogates that UTF-8 cannot.
        line = json.dumps(record, separators=(",", ":"), allow_nan=False).encode("ascii") + b"\n"
        self._unpacked += len(line)
        self._packed += self._compressor.compress(line) + self._compressor.flush(zlib.Z_SYNC_FLUSH)

    def encoded(self) -> str:
        """Ends the payload, and returns it."""
        return base64.b64encode(self._packed + self._compressor.flush()).decode()
