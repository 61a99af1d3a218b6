"""Writes the evidence in docs/methods*.md, from the claims and their stored results: `python scripts/methods.py`.

On each page, that is the section "Evidence". On a family's page, it is also the last column of the tables of methods.
"""

import itertools
import pathlib
import re
import statistics
import textwrap
from typing import NamedTuple

from rljax import claim_files
from rljax.claim_files import Record
from rljax.claims import Beats, Claim, showing
from rljax.recipes import FROM_DESCRIPTION

DOCS = pathlib.Path(__file__).parents[1] / "docs"
_HEADING = "\n## Evidence\n"
_NOTICE = "<!-- Written by scripts/methods.py from experiments/papers/. Edit those files, then run that script. -->"
_METHOD_ROW = re.compile(r"^(\| `(\w+)` \|.*\|)[^|]*\|$", re.MULTILINE)


class Family(NamedTuple):
    """A page. It shows the claims about the methods in its tables, and those that `others` matches."""

    title: str
    page: str
    others: str  # names of claims, as regular expressions between spaces


FAMILIES = [
    Family(
        "Online RL",
        "methods-online.md",
        "amft b_coder drive eva hybridflow kl_as_bayes oorl open_rl_benchmark pcpg protein_rl_factors ram realhf "
        "resume_scoring semantic_similarity srl_distributed sws",
    ),
    Family(
        "SFT and preferences",
        "methods-preferences.md",
        "dpo_reward_generalization movie_sentiment tulu_3 unpacking_dpo_and_ppo",
    ),
    Family(
        "Reward models and judges",
        "methods-rewards.md",
        "alignment_ceiling contrast_instructions editscore flr meta_policy_optimization open_rubrics pairwise_rl "
        "reward_anything rewardbench_2 rewarddance rewardmath rlbff spark_step_rewards spct starc tree_preferences trm "
        "vr_thinker",
    ),
    Family(
        "Agents",
        "methods-agents.md",
        "asearcher mle_dojo multi_turn_guide sandmle tl_training toolchain webrl",
    ),
    Family(
        "Process rewards and reasoning",
        "methods-reasoning.md",
        "compute_optimal_tts cosmos datarus_r1 easy_to_hard hrm ppe ra3 rlm_blueprint rlsp step_reward_ablation totrl "
        "vulnerability_study xiangqi_r1",
    ),
    Family(
        "Vision-language models",
        "methods-vision.md",
        "love_r1 mobile_r1 selftok vision_r1 vla_rl vla_rl_progress vlaa_thinker",
    ),
    Family("Diffusion and flow models", "methods-denoisers.md", "dance_grpo_diffusion rlg_denoiser seppo_flip"),
    Family(
        "Control",
        "methods-control.md",
        "control_.* cdsa irl_vla million_environment_ppo mini_diffuser perceptual_steps vlm_rl vlm_rms.*",
    ),
]


def pages() -> dict[pathlib.Path, str]:
    """Returns the text that each page should have."""
    results = claim_files.results()
    names = {family: _claims_of(family) for family in FAMILIES}
    placed = [name for each in names.values() for name in each]
    for name in claim_files.shipped():
        if placed.count(name) != 1:
            raise SystemExit(f"The claim {name} is on {placed.count(name)} pages. Name it in one of FAMILIES.")
    texts = {DOCS / "methods.md": _with_evidence((DOCS / "methods.md").read_text(), _summary(names, results))}
    for family in FAMILIES:
        tables = _METHOD_ROW.sub(lambda row: _method_row(row, results), _tables(family))
        texts[DOCS / family.page] = _with_evidence(tables + _HEADING, _evidence(family, names[family], results))
    return texts


def _tables(family: Family) -> str:
    """The part of a family's page that is written by hand."""
    return (DOCS / family.page).read_text().partition(_HEADING)[0]


def _methods_of(family: Family) -> set[str]:
    return {row[2] for row in _METHOD_ROW.finditer(_tables(family))}


def _claims_of(family: Family) -> list[str]:
    methods = _methods_of(family)
    others = re.compile("|".join(family.others.split()))
    return [
        name
        for name in claim_files.shipped()
        if others.fullmatch(name) or methods.intersection(claim_files.load(name).methods)
    ]


def _with_evidence(page: str, blocks: list[str]) -> str:
    before, _, rest = page.partition(_HEADING)
    _, next_heading, after = rest.partition("\n## ")
    return before + _HEADING + "\n" + "\n\n".join([_NOTICE, *blocks]) + "\n" + next_heading + after


def _method_row(row: re.Match[str], results: dict[str, Record]) -> str:
    record = claim_files.of_method(row[2], results)
    link = f"[{_verdict(record)}](#{record['name']})" if record else _verdict(None)
    return f"{row[1]} {link}{_mark(row[2])} |"


def _mark(method: str) -> str:
    return " †" if method in FROM_DESCRIPTION else ""


def _verdict(record: Record | None) -> str:
    if not record:
        return "Not run"
    return "Holds" if record["holds"] else "Does not hold"


def _holding(names: list[str], results: dict[str, Record]) -> list[str]:
    return [name for name in names if name in results and results[name]["holds"]]


def _summary(names: dict[Family, list[str]], results: dict[str, Record]) -> list[str]:
    """The section "Evidence" of methods.md."""
    holding = _holding(list(results), results)
    unclear = sum(_is_within_noise(claim_files.load(name), record) for name, record in results.items())
    machines = " or ".join(sorted({record["hardware"] for record in results.values()}))
    rows = [
        [f"[{family.title}]({family.page}#evidence)", str(len(each)), str(len(_holding(each, results)))]
        for family, each in names.items()
    ]
    return [
        _wrapped(
            "Every method has a *claim*: its paper's main result, restated as a small comparison with a baseline. "
            "Other claims cover papers that are built from rljax's parts and have no named method. "
            "`rljax reproduce NAME` runs one claim, as [Claims](claims.md) explains."
        ),
        f"**{len(holding)} of the {len(results)} claims hold.**",
        _table(["Family", "Claims", "Hold"], rows),
        _wrapped(
            "Nearly all claims use a tiny model on a generated task, with three seeds. A claim that holds shows that "
            "the mechanism works on a task designed to need it. A claim that does not hold here may still hold at "
            f"the paper's scale. In {unclear} of the claims that do not hold, the method leads by the required margin, "
            "but three seeds cannot separate that lead from noise."
        ),
        *_repeated(results),
        _wrapped(
            f"The runs used {machines}. Each result was measured at the commit that "
            "`experiments/papers/results.jsonl` records for it. That file also has every seed's result and the "
            "learning rates."
        ),
    ]


def _is_within_noise(claim: Claim, record: Record) -> bool:
    if record["holds"] or not isinstance(claim.rule, Beats):
        return False
    means = [statistics.fmean(arm["figures"]) for arm in record["arms"]]
    return all(better - worse >= claim.rule.margin for better, worse in itertools.pairwise(means))


def _repeated(results: dict[str, Record]) -> list[str]:
    """A paragraph on the claims that were run again on fresh seeds, if any were."""
    repeated = {name: record["again"] for name, record in results.items() if "again" in record}
    if not repeated:
        return []
    held = [f"`{name}`" for name, again in repeated.items() if again["holds"]]
    lost = [f"`{name}`" for name, again in repeated.items() if not again["holds"]]
    text = (
        f"Verdicts can change with the seeds. Of {len(repeated)} claims that hold, picked at random, "
        f"**{len(held)} also hold on three fresh seeds**: {', '.join(held)}."
    )
    if lost:
        text += f" These do not: {', '.join(lost)}."
    return [_wrapped(text)]


def _evidence(family: Family, names: list[str], results: dict[str, Record]) -> list[str]:
    """The section "Evidence" of a family's page."""
    blocks = [
        _wrapped(
            f"Of the {len(names)} claims on this page, {len(_holding(names, results))} hold. Each compares a method "
            "with a baseline at a small scale, and `rljax reproduce NAME` runs it. A result is the mean of three seeds "
            "± its standard error. See [what a verdict shows](methods.md#evidence) and "
            "[the words used below](methods.md#reading-the-tables)."
        )
    ]
    methods = _methods_of(family)
    linked = {record["name"] for method in methods if (record := claim_files.of_method(method, results))}
    rows = [_index_row(name, results.get(name)) for name in names if name not in linked]
    if methods and rows:
        blocks.append("The tables above link to each method's main claim. These are the other claims:")
    if rows:
        blocks.append(_table(["Claim", "Paper", "Verdict"], rows))
    for name in names:
        blocks += _entry(name, claim_files.load(name), results.get(name))
    return blocks


def _index_row(name: str, record: Record | None) -> list[str]:
    claim = claim_files.load(name)
    return [f"[`{name}`](#{name})", claim.paper + "".join(map(_mark, claim.methods)), _verdict(record)]


def _entry(name: str, claim: Claim, record: Record | None) -> list[str]:
    blocks = [
        f"### `{name}`",
        _wrapped(f"**{claim.paper}** ([source](../experiments/papers/{name}.py)). {claim.statement}"),
        _wrapped(f"Task: {claim.task}"),
    ]
    verdict = f"**{_verdict(record)}.**"
    if record:
        rows = [[arm["name"], _mean_and_error(arm["figures"])] for arm in record["arms"]]
        rows += [[f"{arm['name']} (not judged)", _mean_and_error(arm["figures"])] for arm in record.get("beside", [])]
        blocks.append(_table(["Arm", claim.figure], rows))
        verdict += f" {record['reason']} Seeds: {_listed(record['seeds'])}. Task versions: {claim.versions}."
        if again := record.get("again"):
            outcome = "also holds" if again["holds"] else "does not hold"
            verdict += f" On seeds {_listed(again['seeds'])}, the claim {outcome}."
    blocks.append(_wrapped(verdict))
    if claim.note:
        blocks.append(_wrapped(claim.note))
    return blocks


def _mean_and_error(figures: list[float]) -> str:
    error = statistics.stdev(figures) / len(figures) ** 0.5
    return f"{showing.number(statistics.fmean(figures))} ± {showing.number(error)}"


def _listed(seeds: list[int]) -> str:
    return ", ".join(map(str, seeds))


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def _wrapped(text: str) -> str:
    """Breaks no line inside code, or before a number such as "2.", which Markdown would read as starting a list."""
    joined = re.sub(r"`[^`]*`| \d+\.(?= |$)", lambda kept: kept[0].replace(" ", "\0"), text)
    return textwrap.fill(joined, 120, break_long_words=False, break_on_hyphens=False).replace("\0", " ")


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
