"""QMIX: Monotonic Value Function Factorisation for Deep Multi-Agent Reinforcement Learning, arXiv:1803.11485."""

import jax
import jax.numpy as jnp
from jax import Array

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import control, games

# By the board, and then by the two players' actions.
PAYOFFS = (((0, 0), (0, 0)), ((7, 7), (7, 7)), ((0, 1), (1, 8)))


class TwoStep(games.Game):
    """The paper's two-step game. The first player chooses which of two matrix games both then play."""

    def start(self, key: Array) -> Array:
        return jnp.zeros((), int)

    def move(self, key: Array, board: Array, actions: Array) -> tuple[Array, Array, Array]:
        payoff = jnp.array(PAYOFFS)[board, actions[0], actions[1]]
        return jnp.where(board == 0, 1 + actions[0], board), jnp.full(2, payoff), board > 0

    def view(self, board: Array, seat: int) -> Array:
        return jax.nn.one_hot(board, 3)


def arm(name: str, mixer: str) -> Arm:
    settings = control.agent(mixer=mixer, width=8, epsilon=1.0, batch=32, warmup=64, capacity=1000, target_every=25)
    settings |= control.rollout(rounds=100, envs=8) | {"eval.episodes": 1}
    return Arm(name, control.config("qmix", settings, env=TwoStep))


CLAIM = Claim(
    paper="QMIX",
    statement=(
        "A monotonic, state-dependent mixer finds a joint policy whose value a sum of utilities cannot represent."
    ),
    task=(
        "The paper's two-step game, learned from random play. One branch gives 7. The other gives 8, but only if both "
        "players choose correctly, which no sum of two utilities can express."
    ),
    arms=[arm("QMIX", "monotonic"), arm("VDN", "sum")],
    figure="Return of the greedy policy",
    rule=Beats(0.5),
    methods=["control:qmix"],
)
