"""POLAR, whose reward model scores how like a reference a response is."""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax import losses
from rljax.chat.replies import without_reasoning
from rljax.data import ratings
from rljax.data.json_rows import Row
from rljax.data.rankings import comparisons
from rljax.data.values import Text, last_reply
from rljax.errors import require
from rljax.recipes._offline import offline, pairwise_term
from rljax.recipes._online import Bindable

_REFERENCE = "reference"
_POLICY = "policy"
_TEMPLATE = "Prompt:\n{prompt}\n\nReference:\n{reference}\n\nResponse:\n{response}\n\nLikeness:"


def polar() -> ConfigDict:
    """POLAR's fine-tuning: Bradley-Terry on responses that are read beside the column `reference`.

    Dou et al. 2025, arXiv:2507.05197. It should start from a run of `polar_pretraining`. In RL, `rewards.reward_model`
    gives it each prompt's `reference`. The rows have the authors' format, but the template is our own, so their
    published models are not read as they were trained.
    """
    return _polar("rankings", with_best_as_reference)


def polar_pretraining() -> ConfigDict:
    """POLAR's pretraining: to prefer the response that comes from the same policy as the reference.

    It needs no preferences, but only responses with the column `policy`, which names the model that wrote each. It
    follows the paper's description only.
    """
    return _polar("ratings", with_same_policy_preferred)


def _polar(kind: str, arrange: Bindable) -> ConfigDict:
    terms = dict(ranking=pairwise_term(losses.bradley_terry))
    return offline(kind=kind, scorer=True, template=_TEMPLATE, arrange=arrange, losses=terms, score=losses.final_score)


def with_best_as_reference(rows: list[Row], columns: Sequence[str]) -> list[Row]:
    """Where a ranking of three or more has no `reference`, its best response leaves it, and becomes that."""
    _check_template(columns)
    result = []
    for row in rows:
        if row.get(_REFERENCE) or len(row["responses"]) < 3:
            result.append(row)
            continue
        best = int(np.argmax(row["scores"]))
        rest = [i for i in range(len(row["responses"])) if i != best]
        ranking = {name: [row[name][i] for i in rest] for name in ("responses", "scores")}
        ranking["comparisons"] = [list(map(rest.index, pair)) for pair in comparisons(row) if best not in pair]
        result.append(row | ranking | {_REFERENCE: _as_reference(row["responses"][best])})
    return result


def with_same_policy_preferred(
    rows: list[Row], columns: Sequence[str], rng: np.random.Generator, *, draws: int = 1
) -> list[Row]:
    """Makes each response the `reference` of `draws` pairs: another by its policy, and one by a different policy.

    All three answer the same prompt, whether they come in one row or in several.
    """
    _check_template(columns)
    named = [row | {_POLICY: ratings.for_each_response(row, _POLICY, _name)} for row in rows]
    others = [name for name in columns if name != _REFERENCE]
    every_response = sum(len(row["responses"]) for row in rows)
    result = []
    for row in ratings.gathered(named, _POLICY, others, most=every_response):
        responses = row["responses"]
        policies = row.pop(_POLICY)
        for index, policy in enumerate(policies):
            same = [i for i, other in enumerate(policies) if other == policy and i != index]
            different = [i for i, other in enumerate(policies) if other not in (policy, None)]
            reference = _as_reference(responses[index])
            if policy is None or not (same and different and reference.strip()):
                continue
            for _ in range(draws):
                pair = [responses[rng.choice(same)], responses[rng.choice(different)]]
                result.append(row | {_REFERENCE: reference, "responses": pair, "scores": [1.0, 0.0]})
    require(
        result,
        "POLAR's pretraining needs prompts with two responses by one policy and one by another, and the column "
        "'policy' to name who wrote each.",
    )
    return result


def _name(cell: object, column: str) -> str:
    return str(cell).strip()


def _as_reference(response: Text) -> str:
    return last_reply(without_reasoning(response))


def _check_template(columns: Sequence[str]) -> None:
    require(_REFERENCE in columns, "POLAR's recipe.template must have {reference}.")
