"""Writing a plot or a report. Each bears a signature, by which the next may replace it without asking."""

import dataclasses
import os
import pathlib
from collections.abc import Sequence

from rljax.errors import require


@dataclasses.dataclass(frozen=True)
class SignedFile:
    """A local file that may be written."""

    path: pathlib.Path

    @classmethod
    def checked(
        cls, output: str | os.PathLike[str], suffixes: Sequence[str], signature: str, overwrite: bool
    ) -> "SignedFile":
        """Refuses a path with another ending, and a file without the signature unless the user says to `overwrite`."""
        require("://" not in os.fspath(output), f"--output must be a local file, not {output}.")
        path = pathlib.Path(output).expanduser()
        endings = f"{', '.join(suffixes[:-1])} or {suffixes[-1]}"
        require(path.suffix.lower() in suffixes, f"--output must end in {endings}: {path}.")
        require(not path.is_dir(), f"{path} is a folder. Name a file with --output.")
        require(
            overwrite or not path.exists() or signature.encode() in path.read_bytes(),
            f"{path} exists, and this command did not make it. Name another file with --output, or add --overwrite "
            "(in Python, overwrite=True).",
        )
        return cls(path)

    def write(self, content: bytes) -> pathlib.Path:
        """Writes the file, and any folders that it needs. Returns its path."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_bytes(content)
        return self.path
