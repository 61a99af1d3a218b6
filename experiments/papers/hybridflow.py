"""HybridFlow: A Flexible and Efficient RLHF Framework, arXiv:2409.19256."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import layouts

CLAIM = Claim(
    paper="HybridFlow",
    statement=(
        "Resharding weights directly from the training layout to the generation layout takes less memory than "
        "gathering the whole model onto every device."
    ),
    task=layouts.TASK,
    arms=[layouts.RESHARDED, layouts.sampling_on("Gathered whole", fsdp=1, tp=1)],
    figure="Minus the peak MiB on one device during sampling",
    metric=lambda metrics: -metrics["peak_mib"],
    rule=Beats(16.0),
    shows=["collectives"],
    note=(
        f"{layouts.NOTE} The paper's throughput is not reproduced. In the paper, generation also shares memory with "
        "the training shards, whereas rljax keeps a copy."
    ),
)
