"""D5RL: Diverse Datasets for Data-Driven Deep Reinforcement Learning, arXiv:2408.08441. Its protocol on narrow data."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import demonstrated

CLAIM = Claim(
    paper="D5RL",
    statement=(
        "On narrow demonstrations, offline training followed by online fine-tuning does better than either alone."
    ),
    task=f"{demonstrated.TASK}, from 20 episodes of a slow, steady script and 4,000 online steps.",
    arms=demonstrated.offline_then_online(demonstrated.NARROW),
    figure=demonstrated.FIGURE,
    rule=Beats(1.0),
    versions=2,
    note=(
        "Only the protocol is the paper's. Its robots and datasets cannot be shipped, so none of its scores is "
        "reproduced. The first two arms are IQL, with equally many updates. All seeds of the first arm share one "
        "offline run."
    ),
)
