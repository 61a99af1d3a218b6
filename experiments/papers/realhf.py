"""ReaLHF: Optimized RLHF Training for Large Language Models through Parameter Reallocation, arXiv:2406.14088."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import layouts

CLAIM = Claim(
    paper="ReaLHF",
    statement="Resharding the model for generation needs less communication than keeping the training parallelism.",
    task=layouts.TASK,
    arms=[layouts.RESHARDED, layouts.sampling_on("As in training", fsdp=4, tp=2)],
    figure="Minus the number of collective operations in the decoding program",
    metric=lambda metrics: -metrics["collectives"],
    rule=Beats(4.0),
    shows=["largest_collective_kib", "peak_mib"],
    note=(
        f"{layouts.NOTE} The paper's speed-up is not reproduced, and the one transfer of weights in each step is not "
        "counted. rljax chooses the mesh by rules, whereas the paper searches with a cost model."
    ),
)
