"""Print a model's responses to a prompt, or draw a grid of a denoiser's samples."""

import argparse
import json
import sys
from typing import Any

from rljax.cli import _sample_denoiser, _search, _step
from rljax.errors import UsageError, require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--workdir", help="the folder of a run")
    source.add_argument("--model", help="a Hugging Face name or folder")
    _step.add_argument(parser)
    parser.add_argument("--prompt", help="the user's message; or a denoiser's label, by default each of them")
    parser.add_argument(
        "--image", action="append", default=[], help="a file with an image, which goes before the text; may be repeated"
    )
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--plain", action="store_true", help="continue the text as it is, without the chat template")
    parser.add_argument(
        "--template_args", default="{}", help='for the chat template, such as {"enable_thinking": false}'
    )
    parser.add_argument("--samples", type=int, help="for each prompt; default: 1 completion, or 8 images")
    parser.add_argument("--max_new_tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, help="0 is greedy; default: 1, or as a denoiser's run evaluates")
    parser.add_argument("--top_k", type=int, default=0)
    parser.add_argument("--top_p", type=float, default=1.0)
    parser.add_argument("--min_p", type=float, default=0.0)
    parser.add_argument("--stop", action="append", default=[], help="a string that ends a response; may be repeated")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--trust", action="store_true", help="run the experiment file of a run that is not yours, for its model"
    )
    _search.add_arguments(parser)
    _sample_denoiser.add_arguments(parser)


def read_template_flag(text: str) -> dict[str, Any]:
    """Parses the JSON of --template_args."""
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise UsageError(f"--template_args must be a JSON object, not {text!r}.") from error


def _own_model(arguments: argparse.Namespace) -> Any:
    """What makes the run's Flax module, if it has one of its own. That is in its experiment file."""
    from rljax.runtime import saved_config
    from rljax.runtime.workdir.folder import Workdir

    if not arguments.workdir:
        return None
    header = Workdir(arguments.workdir).header()
    if not header["config"]["model"].get("make"):
        return None
    if not header.get("experiment"):
        raise UsageError(
            "This run has a model of its own, and was started from Python, so no experiment file can make that again. "
            "Call rljax.sample(workdir, prompts, model=make), or for a denoiser rljax.runtime.sample_denoiser."
        )
    return saved_config.revived(arguments.workdir, arguments.trust).model.make


def run(arguments: argparse.Namespace) -> None:
    from rljax.models.hf import diffusers_format
    from rljax.policies.decoder import SCRATCH
    from rljax.runtime.trained import is_denoiser
    from rljax.runtime.workdir import kept

    source = arguments.model
    if arguments.workdir or kept.is_run(source):
        run, step, _ = kept.find(arguments.workdir or source, arguments.step)
        arguments.workdir = str(run.path)
        source = f"{run.path}@{step}"
        denoises = is_denoiser(run.header()["config"])
    else:
        require(arguments.step is None, f"{source} is not the workdir of a run, so it has no step {arguments.step}.")
        denoises = source != SCRATCH and diffusers_format.is_diffusers_model(source)
    if denoises:
        parser = argparse.ArgumentParser()
        add_arguments(parser)
        _sample_denoiser.run(arguments, source, _own_model(arguments), parser.parse_args(["--model=any"]))
    else:
        _sample_denoiser.check_unused(arguments)
        _print_replies(arguments, source)


def _print_replies(arguments: argparse.Namespace, source: str) -> None:
    from rljax import images, sampling
    from rljax.evaluation import searching
    from rljax.runtime import asking

    require(arguments.prompt is not None, "A language model needs a --prompt.")
    if arguments.samples is None:
        arguments.samples = 1
    temperature = 1.0 if arguments.temperature is None else arguments.temperature
    sampler = sampling.Sampler(arguments.max_new_tokens, temperature, arguments.top_k, arguments.top_p, arguments.min_p)
    template_args = read_template_flag(arguments.template_args)
    text = "".join(map(images.as_text, arguments.image)) + arguments.prompt
    config, solver = _search.for_sampling(arguments, source)
    if solver:
        print(f"{arguments.workdir} holds a verifier, so its solver writes: {solver}", file=sys.stderr)
    model: Any  # guided decoding replaces it with a mixture of models
    make = _own_model(arguments)
    model, tokenizer = asking.load_writer(solver or source, make)

    # The model is prompted as in its run, except where a flag says otherwise.
    of_run = asking.Prompting.of(arguments.workdir) if arguments.workdir else asking.Prompting()
    prompting = asking.Prompting(
        plain=arguments.plain or (of_run.plain and not arguments.system),
        system=arguments.system or of_run.system,
        template_args={**of_run.template_args, **template_args},
        stop=(*arguments.stop, *of_run.stop),
        stop_ids=of_run.stop_ids,
    )
    prompt = prompting.prompt(text, tokenizer)
    template = prompting.template(model, tokenizer)
    sampler = prompting.sampler(sampler, template)

    method = config.search.methods
    if method:
        search = _search.of_prompt(arguments, config, sampler, model, prompt, template, make)
        if method not in searching.SAMPLED:
            results = search(method)
            print("\n---\n".join(search.texts([result.best for result in results])))
            print(f"The search sampled {sum(result.tokens for result in results)} tokens.", file=sys.stderr)
            return
        model = search.guided(method)
    replies = asking.replies(sampler, model, template, [prompt], arguments.seed, arguments.samples)
    print("\n---\n".join(replies))
