"""ToolChain*: Efficient Action Space Navigation in Large Language Models with A* Search, arXiv:2310.13227."""

import rljax
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.experiments.papers.tasks import errands, small
from rljax.types import Metrics

SEARCH: small.Settings = {"search.methods": "best_first", "search.budget": 16, "search.width": 4}


def memory(seed: int) -> list[list[str]]:
    """The plans that worked among 128 of the careless agent's episodes, on training requests."""
    env = errands.Errands()
    rows = errands.requests("train", "prompts", env, errands.TURNS)
    episodes = rljax.envs.record(env, env.demonstrate, rows, 128, errands.TURNS, seed=seed)
    return [[action.strip() for action in row["actions"]] for row in episodes if row["turn_rewards"][-1]]


def evaluated(trial: Trial, settings: small.Settings, priority: object = None) -> Metrics:
    """Scores the clone, which is not trained further."""
    of_trial = {"seed": trial.seed, "data.source.validation": trial.searching, "eval.tasks": 8 if trial.smoke else 256}
    config = errands.config("sft", settings | of_trial)
    config.search.priority = priority
    return rljax.evaluate(config, trial.paths["policy"])


def toolchain(trial: Trial) -> Metrics:
    found = evaluated(trial, SEARCH, rljax.bind(rljax.recipes.toolchain, plans=memory(trial.seed)))
    return {"eval/score": found["score"], "turns": found["turns/best_first"]}


def without_the_cost(trial: Trial) -> Metrics:
    """The better of greedy decoding, and the same search ordered by likelihood."""
    greedy = evaluated(trial, {"eval.temperature": 0.0, "eval.samples": 1})["score"]
    found = evaluated(trial, SEARCH)
    shown = {"greedy": greedy, "by_likelihood": found["score"], "turns": found["turns/best_first"]}
    return {"eval/score": max(greedy, found["score"])} | shown


CLAIM = Claim(
    paper="ToolChain*",
    statement=(
        "A* search over tool calls, with costs from past successful plans and from the model itself, completes more "
        "tasks than greedy decoding or a tree search without those costs."
    ),
    task=f"{errands.TASK} The policy has learned some wrong calls, and no search sees a reward.",
    arms=[
        Arm("ToolChain*", uses={"policy": errands.START}, measure=toolchain),
        Arm("Greedy, or search by likelihood", uses={"policy": errands.START}, measure=without_the_cost),
    ],
    figure=errands.FIGURE,
    rule=Beats(0.1),
    shows=["greedy", "by_likelihood", "turns"],
    note=(
        "ToolChain*'s memory holds a script's successful plans for the same errands. The baseline does not get those, "
        "whereas the paper's baselines have such plans in their prompts. Both searches may expand 16 nodes, but "
        "ToolChain* also plays out the plans that it imagines. The paper's time saving over MCTS is not reproduced."
    ),
)
