"""Scaling up Multi-Turn Off-Policy RL and Multi-Agent Tree Search for LLM Step-Provers, arXiv:2509.06493.

A theorem says that a chain of commuting maps, such as " f g F G", is the identity. A capital is a map's inverse. A
tactic cancels the last two maps, swaps them, or rotates the chain. The prover sees only the present goal.
"""

import dataclasses
import random

from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm, Beats, Claim
from rljax.data.json_rows import Row
from rljax.envs import Step
from rljax.experiments.papers.tasks import small

MAPS = "fghFGH"
CANCEL = {letter: f" cancel {letter}." for letter in "fgh"}
MOVES = (" swap.", " left.", " right.")
TACTICS = (*CANCEL.values(), *MOVES)
TOKENS = 12_000


def after(chain: str, tactic: str) -> str | None:
    """The goal that a tactic leaves, or None if it does not apply."""
    if tactic in MOVES:
        rewritten = (chain[:-2] + chain[-1] + chain[-2], chain[1:] + chain[0], chain[-1] + chain[:-1])
        return rewritten[MOVES.index(tactic)]
    if chain[-1] == chain[-2].swapcase() and tactic == CANCEL[chain[-1].lower()]:
        return chain[:-2]
    return None


def shown(chain: str) -> str:
    return "".join(f" {letter}" for letter in chain)


@dataclasses.dataclass(frozen=True)
class Prover:
    """The environment, which checks each tactic. A proof earns 1."""

    prompt = "Prove"
    words = (prompt, *map(shown, MAPS), *TACTICS)

    def reset(self, task: Row, seed: int) -> tuple[str, str]:
        return task["chain"], shown(task["chain"])

    def fork(self, chain: str) -> str:
        return chain

    def step(self, chain: str, action: str) -> Step:
        left = after(chain, f" {action.strip()}")
        if left is None:
            return Step(chain, shown(chain), legal=False, solved=False)
        return Step(left, shown(left), float(not left), done=not left, solved=not left)

    def demonstrate(self, chain: str, rng: random.Random) -> str:
        """A novice, who sees half of the chances to cancel, and otherwise tries any tactic."""
        cancel = CANCEL[chain[-1].lower()]
        if after(chain, cancel) is not None and rng.random() < 0.5:
            return cancel
        return rng.choice(TACTICS)


def theorems(split: str, kind: str, env: Prover, max_turns: int, *, validation: bool = False) -> list[Row]:
    """Chains of eight maps; or, for cloning, the novice's attempts at them."""
    rng = random.Random(0)
    halves = ["".join(rng.choices(MAPS, k=4)) for _ in range(2000)]
    chains = dict.fromkeys("".join(rng.sample(half + half.swapcase(), 8)) for half in halves)
    rows = [{"prompt": env.prompt, "chain": chain} for chain in chains if small.belongs(chain, split, validation)]
    if kind == "prompts":
        return rows
    return rljax.envs.record(env, env.demonstrate, rows, 2000, max_turns)


def config(method: str, settings: small.Settings) -> ConfigDict:
    shared = small.for_episodes(Prover.words, turns=12, tokens=1) | {
        "model.scratch.rope_theta": 100.0,  # tells near positions apart, even with small heads
        "env.history": 0,
        "eval.tasks": 128,
    }
    return rljax.text_config(method, env=Prover, source=theorems, settings=shared | settings)


CLONING = {"steps": 300, "rollout.prompts": 16, "optimizer.learning_rate": 1e-2, "optimizer.schedule": "linear"}
START = Arm("novice prover", config("sft", CLONING))
# Both arms are scored by the same search, which the checker ends.
SETTINGS: small.Settings = {
    "steps": 1000,
    "rollout.prompts": 16,
    "optimizer.learning_rate": 1e-3,
    "search.methods": "best_first",
    "search.budget": 16,
    "search.until_solved": True,
    "search.distinct_states": True,
}

CLAIM = Claim(
    paper="BFS-Prover-V2",
    statement=(
        "Expert iteration on proofs from best-first search, without their easiest and hardest steps, trains a better "
        "step prover than expert iteration on whole samples, at equal tokens."
    ),
    task="Rewrite a chain of maps to the identity, using six checked tactics. Most whole samples are not valid proofs.",
    arms=[
        Arm("Best-first iteration", config("best_first_iteration", SETTINGS), {"init_from": START}, TOKENS),
        Arm("Expert iteration", config("expert_iteration", SETTINGS), {"init_from": START}, TOKENS),
    ],
    figure="Fraction of held-out theorems that a search of 16 expansions proves",
    rule=Beats(0.05),
    methods=["best_first_iteration"],
    versions=2,
    shows=["start/score"],
    note=(
        "A script checks the tactics, in place of Lean. The paper's retraining from the base model and its planner are "
        "not reproduced, and the search and the filter are not measured separately. Both arms improve on their "
        "starting model by about the same amount. A fifth of that model's whole samples are proofs, so plain sampling "
        "also finds enough to learn from."
    ),
)
