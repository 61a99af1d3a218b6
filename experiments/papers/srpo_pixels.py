"""SRPO, arXiv:2511.15605: its comparison with distances between pixels."""

import dataclasses

from rljax.experiments.papers import srpo
from rljax.experiments.papers.tasks import slow_features

CLAIM = dataclasses.replace(
    srpo.CLAIM,
    statement=(
        "Credit for failures helps more if it comes from distances in a learned feature space than from distances "
        "between pixels."
    ),
    versions=5,
    arms=[
        srpo.arm("SRPO", "srpo", srpo.LEARNED),
        srpo.arm("SRPO on pixels", "srpo", {"recipe.collect.embed": slow_features.pixels}),
    ],
    note=(
        "Slow features learned from random walks stand in for V-JEPA 2. Both arms average an episode's last three "
        "frames. The runs are smaller than those of the claim `srpo`. The first arm's results were already known when "
        "this claim was written."
    ),
)
