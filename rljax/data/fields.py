"""The names under which data sets keep each *field*: a role that a column can play, such as "prompt"."""

import functools

OUTCOME = "final_answer_correct"
QUESTIONS = ("question", "query", "problem", "input")  # the usual names for what a user asks
# The columns that each field can be read from. The first that a row has is the one read.
_FIELDS = {
    "prompt": ("prompt", "instruction", *QUESTIONS),
    "completion": ("completion", "response", "output", "solution", "answer"),
    "messages": ("messages", "conversations", "conversation"),
    "responses": ("responses", "completions", "steps"),
    "scores": ("scores", "rewards"),
    "score_chosen": ("score_chosen", "chosen_score", "chosen_rating"),
    "score_rejected": ("score_rejected", "rejected_score", "rejected_rating"),
    **{name: (name,) for name in ("chosen", "rejected", "text", "system", "label", "labels", "ranks", "comparisons")},
    **{name: (name,) for name in ("margin", "observations", "actions", "turn_rewards", "finished", OUTCOME)},
}
NAMES = frozenset(name for names in _FIELDS.values() for name in names)


@functools.lru_cache(256)
def columns_of(keys: tuple[str, ...]) -> dict[str, str]:
    """Maps each field that a row with these columns has to the column that it is read from."""
    columns = {}
    for field, names in _FIELDS.items():
        present = [name for name in names if name in keys]
        if present:
            columns[field] = present[0]
    return columns
