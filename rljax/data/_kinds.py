"""Converts a row in any of the usual shapes into rows of the kind that a method reads. docs/data.md lists both.

There is a function for each kind. The columns that it does not read are copied to every row that it returns.
"""

from collections.abc import Callable

from rljax.chat.replies import whole_text
from rljax.data import values
from rljax.data._cells import Cells, texts
from rljax.data.fields import OUTCOME, columns_of
from rljax.data.json_rows import Row
from rljax.data.rankings import comparisons, read_comparisons, winners_and_losers, wins_less_losses
from rljax.data.values import Text, as_chat, number, sequence, text

_MOST_PAIRED = 512  # responses of one ranking, whose pairs grow with the square of that


def prompts(cells: Cells) -> list[Row]:
    """Returns the prompt. A chosen response, or a chat's last reply, becomes its `solution`."""
    if cells.has("chosen") and cells.has("rejected"):
        (ranking,) = rankings(cells)
        solution = cells.solution(ranking["responses"][0])
        return [{"prompt": text(ranking["prompt"], "prompt"), "solution": solution} | cells.rest]
    if cells.has("prompt") or not cells.has("messages"):
        return [{"prompt": cells.in_context(cells.take_prompt())} | cells.rest]
    chat = cells.take_chat()
    if len(chat) > 1 and chat[-1]["role"] == "assistant":
        return [{"prompt": chat[:-1], "solution": cells.solution(chat)} | cells.rest]
    return [{"prompt": chat} | cells.rest]


def chats(cells: Cells) -> list[Row]:
    """Returns what there is to imitate: of a pair or ranking the best response, and of a bad row nothing."""
    if cells.rest.get("label") is False:
        return []
    if cells.has("messages") and not cells.has("chosen") and not cells.has("completion"):
        chat = cells.take_chat()
        if not any(message["role"] == "assistant" for message in chat[1:]):
            raise ValueError("'messages' has no reply of the assistant to learn from")
        return [cells.with_rest({"messages": chat})]
    if cells.has("chosen") or cells.has("responses"):
        (ranking,) = rankings(cells)
        prompt = ranking["prompt"]
        scores = ranking["scores"]
        completion = ranking["responses"][scores.index(max(scores))]
    elif cells.has("text") and not cells.has("completion"):
        return [cells.with_rest({"text": text(cells.take("text"), "text")})]
    else:
        prompt, completion = cells.take_prompt_and_completion()
    if cells.chat and isinstance(prompt, list) and len(completion) == 1:
        # In `messages` every reply is learnt, so a prompt that has replies of its own must stay apart.
        has_earlier_reply = any(message["role"] == "assistant" for message in prompt)
        if not has_earlier_reply:
            return [cells.with_rest({"messages": prompt + completion})]
    return [cells.with_rest({"prompt": prompt, "completion": completion})]


def pairs(cells: Cells) -> list[Row]:
    """Returns a `chosen` and a `rejected` response for each comparison that the row makes."""
    has_scores = cells.has("scores") or cells.has("score_chosen")
    (ranking,) = rankings(cells)
    responses = ranking["responses"]
    scores = ranking["scores"]
    if len(responses) > _MOST_PAIRED and "comparisons" not in ranking:
        raise ValueError(
            f"it ranks {len(responses)} responses, and at most {_MOST_PAIRED} are made into pairs. Keep fewer, or list "
            "the pairs in 'comparisons'"
        )
    if cells.unread_cells_yield:
        cells.drop_nulls("score_chosen", "score_rejected")  # a table has them where only other rows have scores
    result = []
    for winner, loser in comparisons(ranking):
        pair = {"prompt": ranking["prompt"], "chosen": responses[winner], "rejected": responses[loser]}
        if has_scores:
            pair |= {"score_chosen": scores[winner], "score_rejected": scores[loser]}
        result.append(cells.with_rest(pair))
    return result


def labels(cells: Cells) -> list[Row]:
    """Returns completions with a true or false `label`. Of a ranking, these are those that only win or lose."""
    if cells.has("label") or not (cells.has("chosen") or cells.has("responses")):
        label = values.label(cells.take("label"), "label")
        prompt, completion = cells.take_prompt_and_completion()
        return [cells.with_rest({"prompt": prompt, "completion": completion, "label": label})]
    (ranking,) = rankings(cells)
    winners, losers = winners_and_losers(ranking)
    return [
        cells.with_rest({"prompt": ranking["prompt"], "completion": response, "label": i in winners})
        for i, response in enumerate(ranking["responses"])
        if (i in winners) != (i in losers)
    ]


def rankings(cells: Cells) -> list[Row]:
    """Returns one row: a `prompt`, `responses`, their `scores`, and any explicit `comparisons`."""
    if cells.has("margin"):
        cells.rest["margin"] = number(cells.rest["margin"] or 0, "margin")
    if cells.has("chosen") or not cells.has("responses"):
        return [cells.with_rest(_ranking_of_chosen_and_rejected(cells))]
    return [cells.with_rest(_ranking_of_responses(cells))]


def ratings(cells: Cells) -> list[Row]:
    """Returns one row: a `prompt` and its `responses`, in no order. Other columns say what each is worth."""
    if cells.has("chosen"):
        responses = cells.take_side("chosen") + cells.take_side("rejected")
        prompt, responses = cells.with_prompt(responses, "'chosen' and 'rejected'")
    elif cells.has("responses"):
        prompt, responses = cells.with_prompt(texts(cells.take("responses"), "responses"), "'responses'")
    else:
        prompt, completion = cells.take_prompt_and_completion()
        responses = [completion]
    return [cells.with_rest({"prompt": prompt}) | {"responses": responses, "scores": [0.0] * len(responses)}]


def steps(cells: Cells) -> list[Row]:
    """Returns a solution's steps as `completions`, with `labels` that are true, false or None for unknown.

    A row that says only whether the whole solution is right has that as `final_answer_correct`.
    """
    if cells.has("chosen") or (cells.has("label") and not cells.has("responses")):
        return [_as_unlabelled_steps(row, cells.solution) for row in labels(cells)]
    if not cells.has("responses"):
        raise KeyError("completions")
    written = texts(cells.take("responses"), "completions")
    if not all(isinstance(step, str) for step in written) or not "".join(written).strip():
        raise ValueError("its steps must be text")
    if cells.has(OUTCOME):
        outcome = cells.rest[OUTCOME]
        cells.rest[OUTCOME] = None if outcome == "" else values.label(outcome, OUTCOME)
    step_labels = _take_step_labels(cells, len(written))
    if set(step_labels) == {None} and not cells.has(OUTCOME):
        raise ValueError(f"it has no label for any step, and no {OUTCOME!r}")
    if len(written) != len(step_labels):
        raise ValueError(f"it has {len(written)} steps but {len(step_labels)} labels")
    prompt = cells.in_context(cells.take_prompt())
    return [cells.with_rest({"prompt": prompt, "completions": written, "labels": step_labels})]


def episodes(cells: Cells) -> list[Row]:
    """Returns an episode: its `actions`, their `turn_rewards`, and an observation before each and after the last.

    An episode that is not `finished` was cut off, and must have that last observation. A run's samples are such
    rows: those that failed or come from an evaluation are left out, and whatever their `reward` has beyond the
    sum of the turns' rewards goes to the last turn.
    """
    if cells.rest.get("failure") or cells.rest.get("split") == "eval":
        return []
    observations = texts(cells.take("observations"), "observations")
    actions = texts(cells.take("actions"), "actions")
    if not all(isinstance(action, str) for action in actions):
        raise ValueError("each of 'actions' must be text")
    reward_field = "scores" if cells.has("scores") and not cells.has("turn_rewards") else "turn_rewards"
    rewards = cells.take_numbers(reward_field)
    finished = values.label(cells.take("finished"), "finished") if cells.has("finished") else True

    all_observations = list(observations)
    if finished and len(observations) == len(actions):
        all_observations.append("")
    if len(rewards) != len(actions) or len(all_observations) != len(actions) + 1:
        raise ValueError(
            f"it has {len(actions)} actions, {len(rewards)} rewards and {len(observations)} observations. Each "
            "action needs a reward and an observation before it, and an episode that is not finished needs one more"
        )
    if cells.rest.get("reward") not in (None, ""):
        rewards[-1] = number(number(cells.rest["reward"], "reward") - sum(rewards[:-1]), "reward")

    episode = {
        "prompt": cells.in_context(cells.take_prompt()),
        "observations": all_observations,
        "actions": actions,
        "turn_rewards": rewards,
        "finished": finished,
    }
    return [cells.rest | episode]


CONVERTERS: dict[str, Callable[[Cells], list[Row]]] = {
    convert.__name__: convert for convert in (prompts, chats, pairs, labels, rankings, ratings, steps, episodes)
}


def _take_step_labels(cells: Cells, count: int) -> list[bool | None]:
    if not cells.has("labels"):
        if cells.has("label"):
            return values.up_to_first_wrong(cells.take("label"), count)
        if cells.has(OUTCOME):
            return [None] * count
    given = sequence(cells.take("labels"), "labels")
    return [None if label is None else values.label(label, "labels") for label in given]


def _ranking_of_responses(cells: Cells) -> Row:
    """Reads a list of responses. Without scores, ranks or comparisons, they are best first."""
    given = texts(cells.take("responses"), "responses")
    count = len(given)
    has_scores = cells.has("scores")
    has_ranks = cells.has("ranks")
    if has_scores:
        scores = cells.take_numbers("scores")
    else:
        ranks = cells.take_numbers("ranks") if has_ranks else range(1, count + 1)
        scores = [float(count - rank) for rank in ranks]
    if len(scores) != count or count < 2:
        unit = "scores" if has_scores else "ranks"
        raise ValueError(f"it has {count} responses and {len(scores)} {unit}: give 2 or more of each")

    prompt, responses = cells.with_prompt(given, "'responses'")
    ranking: Row = {"prompt": prompt, "responses": responses, "scores": scores}
    if cells.has("comparisons"):
        ranking["comparisons"] = read_comparisons(cells.take("comparisons"), count)
        if not has_scores and not has_ranks:
            ranking["scores"] = wins_less_losses(ranking["comparisons"], count)
    return ranking


def _ranking_of_chosen_and_rejected(cells: Cells) -> Row:
    chosen = cells.take_side("chosen")
    rejected = cells.take_side("rejected")
    prompt, responses = cells.with_prompt(chosen + rejected, "'chosen' and 'rejected'")
    ranking: Row = {"prompt": prompt, "responses": responses, "scores": [1.0] * len(chosen) + [0.0] * len(rejected)}
    if len(responses) == 2 and (cells.has("score_chosen") or cells.has("score_rejected")):
        ranking["scores"] = [number(cells.take(field), field) for field in ("score_chosen", "score_rejected")]
        ranking["comparisons"] = [[0, 1]]  # the chosen one wins, whatever the scores say
    return ranking


def _as_unlabelled_steps(row: Row, solution: Callable[[Text], str]) -> Row:
    """Converts a labelled completion into a solution of one unlabelled step, whose outcome is that label."""
    row = dict(row)
    completion = row.pop("completion")
    outcome = row.pop("label")
    prompt = row["prompt"] if isinstance(completion, str) else row["prompt"] + completion[:-1]
    reply = whole_text(solution(completion))
    return row | {"prompt": prompt, "completions": [reply], "labels": [None], OUTCOME: outcome}


# Quick paths for the commonest shapes

_PLAIN_PAIR = {name: name for name in ("prompt", "chosen", "rejected")}


def is_plain_pair(row: Row) -> bool:
    """Whether the row's only fields are `prompt`, `chosen` and `rejected`, all plain text. Raises for an empty one."""
    if columns_of(tuple(row)) != _PLAIN_PAIR:
        return False
    return all(type(row[name]) is str and text(row[name], name) for name in _PLAIN_PAIR)


def is_lone_prompt(row: Row, found: dict[str, str]) -> bool:
    """Whether the row has a prompt, and no other column that could add to it. `found` is from `columns_of`."""
    column = found.get("prompt", "instruction")
    return column != "instruction" and "system" not in found and "chosen" not in found and row[column] is not None


def lone_prompt(row: Row, column: str, chat: bool) -> Row:
    """The quick path of `prompts`, for a row that `is_lone_prompt`."""
    prompt = text(row[column], "prompt")
    result = {"prompt": None, **row}  # the prompt is the first column
    if column != "prompt":
        del result[column]
    result["prompt"] = as_chat(prompt, "user") if chat else prompt
    return result
