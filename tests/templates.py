"""The real chat templates that the trl wheel ships, each with a small tokenizer; and random conversations."""

import functools
import importlib.metadata
import json
import re

import tokenizers
import transformers

FOLDER = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training"))
# R1's distilled models are Qwen's and Llama's, and Mistral's newer templates are also Ministral 3's.
LOADED = [
    name
    for name in NAMES
    if re.match(r"deepseek_r1|gemma[34]|gptoss|llama3|mistral|olmo3|phi[34]|qwen(?!.*_vl)|smollm", name)
]
_SPECIAL = (
    r"<[|\uff5c][^\s<>{}]{1,30}>|<\w+\|>|<(?:start|end)_of_\w+>|</?(?:think|tool_call|assistant|s)>"
    r"|\[/?(?:INST|THINK|ARGS|TOOL_[A-Z]+|AVAILABLE_TOOLS|SYSTEM_PROMPT)\]"
)


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def special_tokens(template):
    return sorted(set(re.findall(_SPECIAL, template)))


@functools.cache
def tokenizer_of(name):
    return tokenizer_with(source(name))


def tokenizer_with(template):
    """A token for each byte and for each of the template's special tokens. Its own stop token is none of those."""
    symbols = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    ends = {"eos_token": "<eos>", "bos_token": "<bos>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **ends)
    tokenizer.add_tokens(special_tokens(template), special_tokens=True)
    return tokenizer


def tool(name, **types):
    properties = {key: {"type": kind, "description": f"The {key}."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)[:1]}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


def calling(*calls, content=""):
    entries = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return {"role": "assistant", "content": content, "tool_calls": entries}


TOOLS = [
    tool("get_weather", city="string", days="integer", metric="boolean"),
    tool("add_event", title="string", guests="array", place="object"),
]
_WORDS = ("lamp", "café", "7", "a, b", 'say "hi"', "it's", "x < y", "{k: 1}", "雨", "one\ntwo", "C:\\tmp")


def conversation(rng, reasoning, calls):
    """Every text in it is different, so that one which goes missing is seen."""

    def text():
        return f"{rng.choice(_WORDS)} {rng.randrange(10**6):06d} {rng.choice(_WORDS)}"

    def call():
        if rng.random() < 0.5:
            return "get_weather", {"city": rng.choice([text(), "7"]), "days": rng.randrange(9), "metric": True}
        return "add_event", {"title": text(), "guests": [text(), text()], "place": {"floor": 2, "room": text()}}

    def thinking(message):
        return message | {"reasoning_content": text()} if reasoning and rng.random() < 0.7 else message

    chat = [{"role": rng.choice(["system", "developer"]), "content": text()}] if rng.random() < 0.6 else []
    for _ in range(rng.randint(1, 3)):
        chat.append({"role": "user", "content": text()})
        for _ in range(rng.randint(0, 2) if calls else 0):
            made = [call() for _ in range(rng.choice([1, 1, 2]))]
            chat.append(thinking(calling(*made, content=rng.choice(["", "", text()]))))
            chat += [{"role": "tool", "content": text()} for _ in made]
        chat.append(thinking({"role": "assistant", "content": text()}))
    return chat


def as_openai(chat):
    """With long ids, arguments as text, and no content beside calls."""
    result = []
    waiting = []
    for i, message in enumerate(chat):
        if "tool_calls" in message:
            entries = [
                x | {"id": f"call_{i}_{j}_abcdefghijkl", "function": _with_text_arguments(x["function"])}
                for j, x in enumerate(message["tool_calls"])
            ]
            waiting = [x["id"] for x in entries]
            message = message | {"content": message["content"] or None, "tool_calls": entries}
        elif message["role"] == "tool":
            message = message | {"tool_call_id": waiting.pop(0)}
        result.append(message)
    return result


def _with_text_arguments(function):
    return function | {"arguments": json.dumps(function["arguments"])}
