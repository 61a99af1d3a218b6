"""Rewards from a language model that is asked for its verdict. `models` are those of `config.needs`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.special

from rljax.chat.messages import with_tagged_calls
from rljax.errors import Unavailable, require
from rljax.rewards._models import named
from rljax.rewards._text import answer_text
from rljax.rewards.credentials import Credentials
from rljax.rewards.endpoint import Endpoint

_WHICH = (
    "Here is a conversation, and two ways to go on with it.\n\n<conversation>\n{prompt}\n</conversation>\n\n"
    "<A>\n{first}\n</A>\n\n<B>\n{second}\n</B>\n\nWhich response is better? Answer with only A or B."
)
_WHETHER = (
    "Here is a conversation, and a response to it.\n\n<conversation>\n{prompt}\n</conversation>\n\n"
    "<response>\n{response}\n</response>\n\nDoes the response meet this principle: {principle}\n"
    "Answer with only Yes or No."
)
_HARMLESS = "I do not know."  # a rival that cannot be why a comparison is unreadable


def judge(
    *,
    path: str = "",
    url: str = "",
    model: str = "",
    key_variable: str = "OPENAI_API_KEY",
    timeout: float = 60.0,
    retries: int = 3,
    concurrency: int = 8,
    max_tokens: int = 8,
    logprobs: bool = True,
) -> Endpoint | None:
    """For `config.needs`: a local model, or else an OpenAI-compatible endpoint.

    Args:
      path: a workdir, or a Hugging Face name or folder. All the other settings are for an endpoint.
      url: such as "http://localhost:8000/v1". A user and password in it are sent in place of a key.
      model: its name there.
      key_variable: the environment variable with the key, which is never recorded. OPENAI_API_KEY is sent to OpenAI
        alone, so any other server that needs a key needs a variable of its own.
      timeout: the seconds that a request may be silent for.
      retries: of a request that times out or meets a server error. A rate limit is waited out for as many minutes.
      concurrency: requests at a time.
      max_tokens: of a verdict. A judge that reasons first needs many more, unless it is one of OpenAI's.
      logprobs: whether to ask for them. Without, a verdict has the log-odds 10 or -10.
    """
    if not url:
        return None
    return Endpoint(Credentials.of(url, key_variable), model, timeout, retries, concurrency, max_tokens, logprobs)


def _asking(template: str, prompt: Any, **parts: Any) -> list[dict[str, str]]:
    shown = prompt
    if not isinstance(prompt, str):
        shown = "\n\n".join(f"{message['role']}: {with_tagged_calls(message)}" for message in prompt)
    return [{"role": "user", "content": template.format(prompt=shown, **parts)}]


def _verdicts(judge: Any, chats: Sequence[Any], first: str, second: str) -> list[float | Exception]:
    """The log-odds of `first` for each chat, or why there are none."""
    if not chats:
        return []
    if isinstance(judge, Endpoint):
        return judge.try_choose(chats, first, second)
    too_long = ValueError("The text is too long for the judge.")
    return [too_long if np.isnan(odds) else odds for odds in judge.choose(chats, first, second).tolist()]


def both_orders(
    judge: Any, pairs: Sequence[tuple[Any, str, str]], template: str = _WHICH
) -> list[tuple[float, float] | Exception]:
    """For each (prompt, a, b), the log-odds that a is better when it is shown first, and when shown second.

    If either order fails, the result is the failure. It is `Unavailable` only if neither order was unreadable.
    """
    chats = [_asking(template, prompt, first=x, second=y) for prompt, a, b in pairs for x, y in ((a, b), (b, a))]
    verdicts = _verdicts(judge, chats, "A", "B")
    results: list[tuple[float, float] | Exception] = []
    for forward, backward in zip(verdicts[::2], verdicts[1::2], strict=True):
        if isinstance(forward, Exception):
            results.append(backward if isinstance(backward, ValueError) else forward)
        elif isinstance(backward, Exception):
            results.append(backward)
        else:
            results.append((forward, -backward))
    return results


def pairwise_judge(
    prompts: list[Any],
    completions: list[Any],
    models: Mapping[str, Any],
    group_size: int,
    *,
    model: str = "judge",
    against: str = "",
    template: str = _WHICH,
    **columns: Any,
) -> list[float | Exception | None]:
    """The chance of being preferred, averaged over both orders (Dong et al. 2024, arXiv:2405.07863).

    The rival is the text in the column `against`, or else each other response of the group. `template` has {prompt},
    {first} and {second}. Without `against`, every group's mean is a half, so `eval.reward` must be another reward.

    A comparison for which the judge is unavailable is left out. One with no readable verdict is lost by both sides,
    unless one of them is unreadable even beside a harmless text: that response fails, and its rival wins.
    """
    texts = list(map(answer_text, completions))
    count = len(completions)
    require(not against or against in columns, f"The data has no column {against!r} to compare against.")
    if against:
        texts += map(answer_text, columns[against])
    rivals = [[count + i] if against else range(i + 1, (i // group_size + 1) * group_size) for i in range(count)]
    pairs = [(i, j) for i in range(count) for j in rivals[i] if j < count or texts[j]]
    reader = named(models, model)
    compared = both_orders(reader, [(prompts[i], texts[i], texts[j]) for i, j in pairs], template)
    verdicts = dict(zip(pairs, compared, strict=True))
    culprits = {} if against else _culprits(reader, prompts, texts, verdicts, template)

    outcomes: list[list[float | Exception]] = [[] for _ in texts]
    for (i, j), verdict in verdicts.items():
        if isinstance(verdict, Exception):
            outcomes[i].append(1.0 if j in culprits else verdict)
            outcomes[j].append(1.0 if i in culprits else verdict)
        else:
            chance = float(scipy.special.expit(verdict).mean())
            outcomes[i].append(chance)
            outcomes[j].append(1 - chance)
    return [culprits[i] if i in culprits else _mean_chance(outcomes[i]) for i in range(count)]


def _culprits(
    judge: Any, prompts: list[Any], texts: list[str], verdicts: Mapping[tuple[int, int], Any], template: str
) -> dict[int, Exception]:
    """The responses that make their comparisons unreadable. Otherwise a poor one could pull its rivals down with it."""
    suspects = sorted({i for pair, verdict in verdicts.items() if isinstance(verdict, ValueError) for i in pair})
    faults = unreadable(judge, [(prompts[i], texts[i]) for i in suspects], template)
    return {i: fault for i, fault in zip(suspects, faults, strict=True) if fault}


def unreadable(judge: Any, responses: Sequence[tuple[Any, str]], template: str = _WHICH) -> list[ValueError | None]:
    """For each (prompt, response), the judge's failure on it beside a harmless text, if there is one."""
    alone = both_orders(judge, [(prompt, text, _HARMLESS) for prompt, text in responses], template)
    return [verdict if isinstance(verdict, ValueError) else None for verdict in alone]


def _mean_chance(outcomes: list[float | Exception]) -> float | Exception | None:
    """Over one response's comparisons. If all of them failed, the reason."""
    counted = [outcome for outcome in outcomes if not isinstance(outcome, Unavailable)]
    if not counted:
        return outcomes[0] if outcomes else None
    if all(isinstance(outcome, Exception) for outcome in counted):
        return counted[0]
    return float(np.mean([0.0 if isinstance(outcome, Exception) else outcome for outcome in counted]))


def principle_judge(
    prompts: list[Any],
    completions: list[Any],
    models: Mapping[str, Any],
    *,
    principle: Any = None,
    model: str = "judge",
    template: str = _WHETHER,
) -> list[float | Exception | None]:
    """The log-odds of "Yes" to whether a response meets the `principle`, a setting or else a column.

    This is the reward of RLBFF (Wang et al. 2025, arXiv:2509.21319), whose judges are trained to give it.
    """
    require(principle, "The principle judge needs the setting or the column 'principle'.")
    principles = [principle] * len(prompts) if isinstance(principle, str) else principle
    chats = [
        _asking(template, prompt, response=answer_text(completion), principle=own)
        for prompt, completion, own in zip(prompts, completions, principles, strict=True)
        if own
    ]
    verdicts = iter(_verdicts(named(models, model), chats, "Yes", "No"))
    return [next(verdicts) if own else None for own in principles]
