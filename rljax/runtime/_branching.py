"""A branch: a new run that goes on from another's checkpoint, with all its state, under other settings."""

import dataclasses

from etils import epath
from ml_collections import ConfigDict

from rljax.config import leaves, record
from rljax.errors import require
from rljax.runtime.logs.records import FILES
from rljax.runtime.workdir import storage
from rljax.runtime.workdir.folder import Workdir, config_changes, may_change
from rljax.runtime.workdir.kept import Kept
from rljax.types import Stored

# A number under these says how the state is changed. Any other setting says what the state is, or what its scores mean.
_TUNABLE = ("optimizer.", "recipe.", "rewards.")
_OF_OTHER_RUNS = "recipe.models."  # which have been trained already


@dataclasses.dataclass(frozen=True)
class Parent:
    """The run that a branch leaves, and the size of each of its logs at that step."""

    run: Workdir
    log_sizes: dict[str, int]

    def copy_into(self, folder: epath.Path, config: ConfigDict) -> None:
        """Gives a branch the logs so far, and all else that it needs, so that it outlives this run."""
        storage.copy_files(self.run.path / "model", folder / "model")
        for name in (*config.needs, *config.recipe.models):
            if (self.run.path / name / "config.json").exists():
                storage.copy_files(self.run.path / name, folder / name)
        for name in FILES:
            storage.write_whole(folder / name, self._log(name))

    def _log(self, name: str) -> bytes:
        file = self.run.path / name
        if not file.exists():
            return b""
        with file.open("rb") as log:
            return log.read(self.log_sizes.get(name, 0))


def check_changes(parent: Workdir, config: ConfigDict) -> None:
    """Refuses a config under which the parent's state would mean something else."""
    old = dict(leaves(parent.header()["config"]))
    new = dict(leaves(record(config)))
    changes = config_changes(old, new, lambda key: _may_differ(key, old.get(key), new.get(key)))
    require(
        not changes,
        f"A branch of {parent.path} may change the seed, the optimiser's settings and the numbers of the recipe and "
        f"the rewards, but: {changes}. To take only that run's weights, use --config.init_from.",
    )


def check_state(source: Kept, like: Stored) -> None:
    """Refuses a config that needs a state, `like`, which the checkpoint does not hold."""
    lacking = source.checkpoints.lacking(source.step, like)
    parts = sorted({name.split(".")[0] for name in lacking})
    require(
        not parts,
        f"These settings need state that {source.run.path} did not keep, or kept in other shapes: {', '.join(parts)}. "
        "To take only that run's weights, which then are the reference too, use --config.init_from.",
    )


def _may_differ(key: str, old: object, new: object) -> bool:
    if may_change(key) or key in ("branch_from", "seed") or key.startswith("optimizer.schedule"):
        return True
    are_numbers = type(old) in (int, float) and type(new) in (int, float)
    return are_numbers and key.startswith(_TUNABLE) and not key.startswith(_OF_OTHER_RUNS)
