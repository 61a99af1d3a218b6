"""ToolChain*, which orders a search over tool calls by their likeness to plans that have worked."""

import difflib
import statistics
from collections.abc import Sequence

from rljax.errors import require
from rljax.learners import Fork, Forks

Plan = Sequence[str]


def toolchain(
    nodes: Sequence[Fork], forks: Forks, *, plans: Sequence[Plan] = (), alpha: float = 0.5, beta: float = 0.5
) -> list[float]:
    """ToolChain*'s priority for `best_first`: minus the cost of a fork's turns so far, and of those still to come.

    Zhuang et al. 2023, arXiv:2310.13227. No code of the authors' was found, and the formulas follow descriptions of the
    paper. Its model imagines the rest of a plan without calling any tool. Here the policy plays the rest in a fork, of
    which only the length is read. Replies are the same action only if their texts are, where the paper also compares
    their meanings. The paper adds each plan that succeeds to its memory, and here no held-out result is ever seen.

    Args:
      nodes: the forks to rank.
      forks: their trees.
      plans: the memory. A plan has a text for each turn: its tools' names with spaces between, or else its reply.
      alpha: in a turn's cost, the weight of the memory against that of how seldom the action was sampled.
      beta: in the cost to come, the weight of the memory against that of the imagined rest. At 1, none is played.
    """
    require(
        plans and all(plan and not isinstance(plan, str) for plan in plans),
        "toolchain needs `plans`: a list of plans that have worked, each a list with a text for each turn.",
    )
    require(0 <= alpha <= 1 and 0 <= beta <= 1, f"alpha and beta must be from 0 to 1, not {alpha} and {beta}.")
    ends = forks.finish(nodes, keep=False) if beta < 1 else nodes
    priorities = []
    for node, end in zip(nodes, ends, strict=True):
        actions = [_action(turn) for turn in node.path]
        cost = 0.0
        for depth, turn in enumerate(node.path, 1):
            cost += _blend(likeness(actions[:depth], plans), turn.share, alpha)
        if not node.over:
            cost += _blend(progress(actions[-1], plans), node.depth / end.depth, beta)
        priorities.append(-cost)
    return priorities


def likeness(actions: Plan, plans: Sequence[Plan]) -> float:
    """The longest subsequence that the actions have in common with any plan, as a share of the shorter of the two."""
    return max(_common_length(actions, plan) / min(len(actions), len(plan)) for plan in plans)


def progress(action: str, plans: Sequence[Plan]) -> float:
    """How far through a plan an action comes, as a mean. One that no plan has stands for the nearest in spelling."""
    (nearest,) = difflib.get_close_matches(action, {known for plan in plans for known in plan}, n=1, cutoff=0)
    return statistics.fmean((plan.index(nearest) + 1) / len(plan) for plan in plans if nearest in plan)


def _action(turn: Fork) -> str:
    return " ".join(call.name for call in turn.reply.valid_calls) or turn.action


def _blend(first: float, second: float, weight: float) -> float:
    """The weighted geometric mean of what two scores lack of 1."""
    return max(1 - first, 0) ** weight * max(1 - second, 0) ** (1 - weight)


def _common_length(first: Plan, second: Plan) -> int:
    """That of the longest common subsequence."""
    lengths = [0] * (len(second) + 1)  # for each prefix of `second`
    for action in first:
        before = list(lengths)
        for place, other in enumerate(second):
            lengths[place + 1] = before[place] + 1 if action == other else max(before[place + 1], lengths[place])
    return lengths[-1]
