"""On the Emergence of Thinking in LLMs I: Searching for the Right Intuition, arXiv:2502.06773."""

import rljax
from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import locks, staged
from rljax.rewards import weighted


def effort(completion_ids: list[list[int]], *, scale: float = 10.0) -> list[float]:
    """The reward for exploring. It grows with a reply's length, ever more slowly, whether or not the reply is right."""
    return [-scale / len(ids) for ids in completion_ids]


def _arm(name: str, exploring: float) -> Arm:
    rewards = {"opens": weighted(locks.opens, 1 - exploring), "effort": weighted(effort, exploring)}
    return staged.arm(
        name,
        hasty=staged.sft(rljax.bind(locks.searches, retries=0.1, repeats=0.7), 400),
        rl=staged.rl("ppo", locks.locks, rewards, locks.SIZES | {"recipe.minibatches": 1, "steps": 30}),
    )


CLAIM = Claim(
    paper="RLSP",
    statement="After SFT, PPO on the outcome and a separate reward for longer reasoning solves more than PPO on the "
    "outcome alone.",
    task=(
        "`locks`. The starting model seldom tries again, and then mostly with the same key, so early on the outcome "
        "reward gives little reason to continue."
    ),
    arms=[_arm("With a reward for exploring", 0.2), _arm("Outcome alone", 0.0)],
    figure="Held-out locks opened",
    rule=Beats(0.05),
    shows=["start/score", "eval/length/mean"],
    note=(
        "A script writes the demonstrations, and the paper's maths tasks are not reproduced. The demonstrations "
        "contain retries, so retrying does not emerge from RL here. The abstract gives no formula for the length "
        "reward, so we chose -10 divided by the length, with a fifth of the weight. On the search seed, the two arms "
        "tie."
    ),
)
