"""Self-play, with past copies as in Emergent Complexity via Multi-Agent Competition, arXiv:1710.03748."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import control, games
from rljax.experiments.papers.tasks.small import Settings

STONES = 28  # there are always fewer


class Nim(games.Game):
    """The players take 1 to 3 stones in turn, and whoever takes the last one wins. The first can always win.

    The board is the number of stones, and the seat that is to move.
    """

    actions = 3

    def start(self, key: Array) -> Array:
        winning = jnp.array([stones for stones in range(9, STONES) if stones % 4])
        return jnp.array([jax.random.choice(key, winning), 0])

    def move(self, key: Array, board: Array, actions: Array) -> tuple[Array, Array, Array]:
        stones, mover = board
        stones -= actions[mover] + 1
        return jnp.array([stones, 1 - mover]), (stones <= 0) * jnp.where(jnp.arange(2) == mover, 1, -1), stones <= 0

    def view(self, board: Array, seat: int) -> Array:
        stones, mover = board
        return jax.nn.one_hot(stones + STONES * (mover != seat), 2 * STONES)

    def get_avail_actions(self, state: games.State) -> games.Views:
        """The player that waits has one action."""
        stones, mover = state.board
        return {name: jnp.arange(3) < jnp.where(mover == seat, stones, 1) for seat, name in enumerate(self.agents)}


def perfect(obs: Any, seat: int, key: Array) -> Array:
    """Leaves a multiple of four stones if it can, and otherwise takes any number."""
    stones = obs["views"][seat].argmax() % STONES
    return jnp.where(stones % 4 > 0, stones % 4 - 1, jax.random.randint(key, (), 0, 3))


SETTINGS: Settings = {
    "eval.args.seat_1": perfect,
    **control.rollout(rounds=20, envs=32, length=16),
    **control.agent(seat_ids=False, minibatches=2, lam=0.8),
}

CLAIM = Claim(
    paper="Self-play",
    statement=(
        "An agent that plays against its current and past copies meets opponents of its own strength. It therefore "
        "learns to beat a strong player, which training against a weak fixed player does not teach."
    ),
    task="Nim, from 9 to 27 stones. Against a random player the early moves hardly matter; against a perfect one, "
    "every move does.",
    arms=[
        Arm("Self-play", control.config("ippo", SETTINGS, variant="self_play", env=Nim)),
        Arm("Against a random player", control.config("ippo", SETTINGS | {"env.args.seat_1": "random"}, env=Nim)),
    ],
    figure="Wins minus losses, as a fraction of games against a perfect script that neither arm has met",
    rule=Beats(0.2),
    versions=5,
    note=(
        "Half of the games are against past copies. The paper's finding that those are better opponents than the "
        "latest copy alone is not tested. With at most 19 stones, the claim does not hold, because both arms win every "
        "game (seeds 0 to 2)."
    ),
)
