"""MOSAIC: A Unified Platform for Cross-Paradigm Comparison and Evaluation of Homogeneous and Heterogeneous Multi-Agent
RL, LLM, VLM, and Human Decision-Makers."""

import itertools
from typing import Any

import numpy as np

import rljax
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.control.players import FixedPlayer, as_gymnasium
from rljax.experiments.papers.tasks import games
from rljax.extras import library
from rljax.types import Metrics

MOVES = ("stay", "left", "right", "down", "up")  # simple_spread's actions
KINDS = ("ppo", "words", "script")
EPISODES = 3


def offset(obs: Any, seat: int) -> np.ndarray:
    """From where a player is drifting to the landmark of its own number."""
    view = obs["views"][seat]
    return view[4 + 2 * seat : 6 + 2 * seat] - 0.3 * view[:2]


def script(obs: Any, seat: int, rng: np.random.Generator) -> int:
    """Moves along the axis on which its landmark is farther."""
    x, y = offset(obs, seat)
    if abs(x) > abs(y):
        return MOVES.index("right" if x > 0 else "left")
    return MOVES.index("up" if y > 0 else "down")


def reply(prompt: str, rng: np.random.Generator) -> str:
    """Stands in for a language model. It samples one of the moves that the prompt names, and sometimes says none."""
    named = [word for word in prompt.rstrip(".").split() if word in MOVES]
    return f"I go {rng.choice(named)}" if rng.random() < 0.8 else "Let me think"


def words(obs: Any, seat: int, rng: np.random.Generator) -> int:
    """Puts the view into words, and reads a move from the reply. A reply without one wastes the turn."""
    x, y = offset(obs, seat)
    said = reply(f"Your landmark is {'right' if x > 0 else 'left'} and {'up' if y > 0 else 'down'}.", rng).split()[-1]
    return MOVES.index(said) if said in MOVES else 0


def cross_play(players: dict[str, FixedPlayer], seeds: range) -> Metrics:
    """The mean return of each kind of player in the first seat, with each kind in the other two."""
    game = library("mpe2.simple_spread_v4", extra="pettingzoo").parallel_env()
    table = {}
    for first, others in itertools.product(players, repeat=2):
        env = as_gymnasium(game, {0: players[first], 1: players[others], 2: players[others]})
        total = 0.0
        for seed in seeds:
            env.reset(seed=seed)
            ended = False
            while not ended:
                _, reward, terminated, truncated, _ = env.step((0, 0, 0))
                total += float(reward)
                ended = terminated or truncated
        table[f"{first}+{others}"] = total / len(seeds)
    return table


def twice(trial: Trial, shift: int) -> Metrics:
    """Makes the table twice, the second time on seeds that are `shift` further on."""
    agent = rljax.runtime.load_agent(trial.paths["ppo"])

    def ppo(obs: Any, seat: int, rng: np.random.Generator) -> int:
        """JaxMARL's version of the game, on which it was trained, has neither masks nor a state."""
        action: Any = agent({"views": obs["views"], "acting": obs["acting"]})
        return action[seat]

    players: dict[str, Any] = {"ppo": ppo, "words": words, "script": script}
    count = 1 if trial.smoke else EPISODES
    start = 100 * trial.seed
    table = cross_play(players, range(start, start + count))
    again = cross_play(players, range(start + shift, start + shift + count))
    return table | {"repeated": float(np.mean([table[cell] == again[cell] for cell in table]))}


def on_shared_seeds(trial: Trial) -> Metrics:
    return twice(trial, 0)


def on_fresh_seeds(trial: Trial) -> Metrics:
    return twice(trial, EPISODES)


CLAIM = Claim(
    paper="MOSAIC",
    statement=(
        "Players of different kinds can share one game through one interface, and with shared seeds their cross-play "
        "table repeats exactly."
    ),
    task=(
        "PettingZoo's simple_spread with three kinds of player: a PPO agent, a player that samples words, and a "
        "script. Each kind takes the first seat, with each kind in the other two seats. This table of nine cells is "
        "computed twice."
    ),
    arms=[
        Arm("Shared seeds", uses={"ppo": games.IPPO}, measure=on_shared_seeds),
        Arm("Fresh seeds", uses={"ppo": games.IPPO}, measure=on_fresh_seeds),
    ],
    figure="Fraction of the cells that are the same both times",
    metric="repeated",
    rule=Beats(0.9),
    shows=[f"{first}+{others}" for first, others in itertools.product(KINDS, repeat=2)],
    note=(
        "This checks that the interface works, and compares no learning methods. A script that reads and writes words "
        "stands in for the language model. The PPO agent was trained on JaxMARL's version of the game. There are no "
        "worker processes, GUI or human players."
    ),
)
