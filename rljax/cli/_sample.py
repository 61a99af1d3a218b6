"""Print a model's responses to a prompt."""

import argparse
import json
import sys
from typing import Any

from rljax.cli import _search
from rljax.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--workdir", help="the folder of a run")
    source.add_argument("--model", help="a Hugging Face name or folder")
    parser.add_argument("--prompt", required=True, help="the user's message")
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--plain", action="store_true", help="continue the text as it is, without the chat template")
    parser.add_argument(
        "--template_args", default="{}", help='for the chat template, such as {"enable_thinking": false}'
    )
    parser.add_argument("--samples", type=int, default=1)
    parser.add_argument("--max_new_tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=1.0, help="0 is greedy")
    parser.add_argument("--top_k", type=int, default=0)
    parser.add_argument("--top_p", type=float, default=1.0)
    parser.add_argument("--min_p", type=float, default=0.0)
    parser.add_argument("--stop", action="append", default=[], help="a string that ends a response; may be repeated")
    parser.add_argument("--seed", type=int, default=0)
    _search.add_arguments(parser)


def read_template_flag(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise UsageError(f"--template_args must be a JSON object, not {text!r}.") from error


def run(arguments: argparse.Namespace) -> None:
    from rljax import sampling
    from rljax.evaluation import searching
    from rljax.runtime import asking

    a = arguments
    sampler = sampling.Sampler(a.max_new_tokens, a.temperature, a.top_k, a.top_p, a.min_p)
    template_args = read_template_flag(a.template_args)
    config, solver = _search.for_sampling(a)
    if solver:
        print(f"{a.workdir} holds a verifier, so its solver writes: {solver}", file=sys.stderr)
    model: Any
    model, tokenizer = asking.load_writer(solver or a.workdir or a.model)
    own = asking.Manner.of(a.workdir) if a.workdir else asking.Manner()
    manner = asking.Manner(
        plain=a.plain or (own.plain and not a.system),
        system=a.system or own.system,
        template_args={**own.template_args, **template_args},
        stop=(*a.stop, *own.stop),
        stop_ids=own.stop_ids,
    )
    prompt = manner.prompt(a.prompt, tokenizer)
    template = manner.template(model, tokenizer)
    sampler = manner.sampler(sampler, template)
    if method := config.search.methods:
        search = _search.of_prompt(a, config, sampler, model, prompt, template)
        if method not in searching.SAMPLED:
            found = search(method)
            print("\n---\n".join(search.texts([x.best for x in found])))
            print(f"The search sampled {sum(x.tokens for x in found)} tokens.", file=sys.stderr)
            return
        model = search.guided(method)
    print("\n---\n".join(asking.replies(sampler, model, template, [prompt], a.seed, a.samples)))
