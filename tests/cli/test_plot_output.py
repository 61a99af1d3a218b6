"""`rljax plot` replaces its own drawings, and other files only when told to."""

import pytest
from matplotlib.figure import Figure

from rljax import runtime
from rljax.cli import main


@pytest.mark.parametrize("name", ["a.png", "a.svg", "a.PDF"])
def test_only_its_own_drawing_is_replaced_unasked(name, tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "plot", lambda *_, **__: Figure())
    file = tmp_path / name
    Figure().savefig(file)
    users = file.read_bytes()
    command = ["plot", "runs", f"--output={file}"]
    with pytest.raises(SystemExit, match="--overwrite"):
        main(command)
    assert file.read_bytes() == users
    main([*command, "--overwrite"])
    assert file.read_bytes() != users
    main(command)
