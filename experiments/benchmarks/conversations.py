"""Two learning runs that need every part of `rljax.chat`. docs/chat.md has their figures.

thinking: a model from scratch clones random play in which every reply thinks, and then learns FrozenLake by GRPO.
calling: SmolLM2 is fine-tuned on OpenAI-style rows of tool calls, and is then asked new questions in `envs.Tools`.
"""

import json
import pathlib
import random
import re
from collections.abc import Callable
from typing import Any

from absl import app, flags

import rljax
from rljax import envs

FLAGS = flags.FLAGS
flags.DEFINE_enum("measure", None, ["thinking", "calling"], "Which run.", required=True)
flags.DEFINE_string("chat_template", "", "For thinking: a Jinja file, such as Qwen3's or DeepSeek R1's.")
flags.DEFINE_string("workdir", None, "A folder for the runs.", required=True)
flags.DEFINE_integer("seed", 0, "Of the runs.")

_MOVES = ("left", "down", "right", "up")


class ThinkingLake(envs.GymGame):
    """FrozenLake as a chat. Nothing holds the model to legal moves, or to the form of a reply."""

    def __init__(self) -> None:
        super().__init__("FrozenLake-v1", illegal=-0.1, args={"is_slippery": False})
        self.rules = self.prompt
        self.prompt = [{"role": "system", "content": self.rules}]  # type: ignore[assignment]

    def demonstrate(self, state: Any, rng: random.Random) -> str:
        """It says where it is, and picks a move at random."""
        move = rng.choice(_MOVES)
        return f"<think>\n{state.text}{move}\n</think>\n\n{move}"


def thinking(workdir: pathlib.Path) -> dict[str, Any]:
    if not FLAGS.chat_template:
        raise app.UsageError("--measure=thinking needs --chat_template.")
    template = pathlib.Path(FLAGS.chat_template).read_text(encoding="utf-8")
    markup = sorted({"<think>", "</think>", *re.findall(r"<[|\uff5c][^\s<>]+>", template)})
    cells = [f"Row {row}, column {column}.\n" for row in range(4) for column in range(4)]
    settings = {
        "seed": FLAGS.seed,
        "steps": 150,
        "env.max_turns": 20,
        "env.history": 0,
        "env.workers": 0,
        "model.name": "scratch",
        "model.chat_template": template,
        "model.words": (*markup, *cells, *_MOVES, ThinkingLake().rules, "assistant", "user", "\n\n"),
        "rollout.prompts": 2,
        "rollout.group_size": 128,
        "rollout.max_new_tokens": 12,
        "optimizer.learning_rate": 3e-4,
        "checkpoint.every": 0,
        "log.samples": 64,
    }
    clone = rljax.bind(rljax.recipes.cloned, steps=400, learning_rate=3e-3, prompts=16)
    rljax.train(rljax.text_config(env=ThinkingLake, needs={"start": clone}, settings=settings), workdir)
    scores = [line["eval/score"] for line in _lines(workdir / "metrics.jsonl") if "eval/score" in line]
    played = [line for line in _lines(workdir / "samples.jsonl") if line["split"] == "eval"]
    replies = [action for line in played if line["step"] == settings["steps"] for action in line["actions"]]
    thoughtful = sum(bool(rljax.chat.read_text(reply).reasoning) for reply in replies) / len(replies)
    return {"cloned": scores[0], "trained": scores[-1], "replies that think": thoughtful}


def get_weather(city: str) -> str:
    """Gives today's weather in a city."""
    return "Rain." if len(city) % 2 else "Sun."


def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers."""
    return a * b


_FUNCTIONS: dict[str, Callable[..., object]] = {"get_weather": get_weather, "multiply": multiply}
_CITIES = {
    "train": [
        "Oslo",
        "Lima",
        "Cairo",
        "Delhi",
        "Paris",
        "Quito",
        "Perth",
        "Dakar",
        "Hanoi",
        "Turin",
        "Porto",
        "Kyoto",
        "Miami",
        "Accra",
        "Riga",
        "Bern",
    ],
    "test": [
        "Sofia",
        "Nairobi",
        "Leeds",
        "Osaka",
        "Denver",
        "Tunis",
        "Malmo",
        "Bogota",
        "Zurich",
        "Manila",
        "Glasgow",
        "Toronto",
    ],
}
_ABOUT_WEATHER = ("What is the weather in {}?", "Is it raining in {}?", "How is it in {} today?")


def _toolbox() -> envs.Tools:
    return envs.Tools(functions=(get_weather, multiply))


def _questions(split: str) -> list[dict[str, Any]]:
    """Questions, each with the call that answers it. Held-out ones have other cities and other numbers."""
    rng = random.Random(split)
    asked: list[tuple[str, str, dict[str, Any]]] = []
    for city in _CITIES[split]:
        asked += [(form.format(city), "get_weather", {"city": city}) for form in _ABOUT_WEATHER]
    lowest = 11 if split == "test" else 10  # odd numbers are held out
    for _ in range(len(asked)):
        a = rng.randrange(lowest, 1000, 2)
        b = rng.randrange(lowest, 1000, 2)
        asked.append((f"What is {a} times {b}?", "multiply", {"a": a, "b": b}))
    return [
        {"prompt": [{"role": "user", "content": text}], "name": name, "arguments": arguments}
        for text, name, arguments in asked
    ]


def _openai_row(question: dict[str, Any], number: int) -> dict[str, Any]:
    """Returns a question and its answer as a row for OpenAI's fine-tuning."""
    name = question["name"]
    call_id = f"call_{number:024d}"
    call = {
        "id": call_id,
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(question["arguments"])},
    }
    result = str(_FUNCTIONS[name](**question["arguments"]))
    replies = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": result},
        {"role": "assistant", "content": result},
    ]
    return {"messages": question["prompt"] + replies, "tools": _toolbox().tools}


def well_formed(transcript: list[Any], **_: Any) -> list[float]:
    """1 if the first reply made calls, and the environment could carry them all out."""
    scores = []
    for chat in transcript:
        results = [message["content"] for message in chat if message["role"] == "tool"]
        scores.append(float(bool(results) and not any(result.startswith("Error") for result in results)))
    return scores


def right_call(completions: list[Any], name: list[str], arguments: list[Any], **_: Any) -> list[float]:
    """1 if the first reply made just the call that answers the question."""
    scores = []
    for chat, wanted_name, wanted_arguments in zip(completions, name, arguments, strict=True):
        calls = [call["function"] for call in chat[0].get("tool_calls", ())]
        scores.append(float(calls == [{"name": wanted_name, "arguments": wanted_arguments}]))
    return scores


def calling(workdir: pathlib.Path) -> dict[str, Any]:
    workdir.mkdir(parents=True, exist_ok=True)
    rows = [_openai_row(question, i) for i, question in enumerate(_questions("train"))]
    (workdir / "calls.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    settings = {"seed": FLAGS.seed, "steps": 20, "data.path": str(workdir / "calls.jsonl"), "rollout.prompts": 4}
    settings |= {"optimizer.learning_rate": 1e-4, "optimizer.schedule": "linear"}
    rljax.train(rljax.text_config(method="sft", settings=settings), workdir / "sft")
    found = {}
    for name, start in (("before", ""), ("after", str(workdir / "sft"))):
        settings = {"steps": 0, "init_from": start, "env.max_turns": 1, "rollout.max_new_tokens": 48, "eval.tasks": 0}
        rewards = {"well_formed": well_formed, "right_call": right_call}
        rljax.train(
            rljax.text_config(env=_toolbox, source=_questions, rewards=rewards, settings=settings), workdir / name
        )
        (line,) = _lines(workdir / name / "metrics.jsonl")
        found[name] = {reward: line[f"eval/rewards/{reward}"] for reward in rewards}
    return found


def _lines(file: pathlib.Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]


def main(_: list[str]) -> None:
    measure = thinking if FLAGS.measure == "thinking" else calling
    print(json.dumps(measure(pathlib.Path(FLAGS.workdir))))


if __name__ == "__main__":
    app.run(main)
