"""Prints the table of docs/scaling.md: `rljax plan` for the shapes of Llama 3, on `arithmetic` in bfloat16."""

import json
import pathlib
import subprocess
import sys
import tempfile

from absl import app, flags

_LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 8192}
_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}
_ROWS = [
    *(f"8B@{name}" for name in ("v5e:2x2", "v5e:4x4", "v5e:8x8", "v5e:16x16", "v4:2x2x4", "v6e:4x4")),
    *(f"70B@{name}" for name in ("v5e:16x16", "v4:4x8x8", "v6e:8x8", "v6e:16x16")),
]
ROWS = flags.DEFINE_list("rows", _ROWS, "Each as SHAPE@TOPOLOGY.")


def plan(shape: str, topology: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "config.json").write_text(
            json.dumps(_LLAMA | dict(zip(_KEYS, SHAPES[shape], strict=True)))
        )
        settings = [f"--config.model.name={folder}", "--config.model.dtype=bfloat16", "--prompt_tokens=64"]
        command = [sys.executable, "-m", "rljax", "plan", "--config=arithmetic", f"--topology={topology}", "--json"]
        return json.loads(subprocess.run([*command, *settings], check=True, stdout=subprocess.PIPE).stdout)


def main(_: list[str]) -> None:
    print("| Shape | Slice | Chips | Update mesh | Sampling mesh | State | Update | Sampling | Limit | Fits |")
    print("|---" * 10 + "|")
    for row in ROWS.value:
        shape, topology = row.split("@")
        result = plan(shape, topology)
        memory = result["memory"]
        least = "" if result["exact"] else "≥ "
        meshes = [" x ".join(map(str, result["mesh"][phase].values())) for phase in memory]
        state = sum(size for name, size in memory["update"].items() if not name.startswith("working"))
        peaks = [f"{least}{sum(parts.values()) / 2**30:.1f}" for parts in memory.values()]
        sizes = [f"{state / 2**30:.1f}", *peaks, f"{result['capacity_bytes'] / 2**30:.1f}"]
        if result["fits"]:
            verdict = "Yes"
        elif result["would_fit"]:
            verdict = f"With {result['would_fit']}"
        else:
            verdict = "No"
        print("|", " | ".join([shape, topology, str(result["devices"]), *meshes, *sizes, verdict]), "|", flush=True)


if __name__ == "__main__":
    app.run(main)
