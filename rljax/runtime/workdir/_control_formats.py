"""How the stored runs of control agents differ between formats."""

from rljax.runtime.workdir._new_keys import Default

DEFAULTS = (
    Default("env.replay", True, 2, then=True, now=True),
    Default("optimizer.make", True, 2, then=None, now=None),
)
