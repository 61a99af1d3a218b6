"""Packaging. The files in `experiments/` ship as `rljax.experiments`."""

import pathlib

import setuptools

# jax names the libtpu that suits it. Its compiler runs without a TPU. Where there is no libtpu to be had, the bound
# keeps pip from trying every old jax.
TPU_COMPILER = "jax[tpu]>=0.10.2; sys_platform == 'linux' and platform_machine == 'x86_64'"
# jax's plugin, at jaxlib's version, and NVIDIA's assembler. They compile without a card, a driver or cuDNN.
GPU_COMPILER = (
    "jax[cuda13-local]>=0.10.2; sys_platform == 'linux'",
    "nvidia-cuda-nvcc>=13,<14; sys_platform == 'linux'",
)
NOT_YET_ON_315 = "python_version < '3.15'"  # rljax/extras.py tells users what to do without these
LANGUAGE_DETECTOR = "py3langid>=0.4,<0.5"  # another model would give other verdicts
REASONING_GYM = "reasoning-gym==0.1.25"  # exact: rewards/_puzzles_worker.py guards this version's scorers
MINARI, MUJOCO = "minari[arrow,hdf5]", "gymnasium[mujoco]"
# Playground compares MuJoCo's version as text, and so takes 3.10 to be older than 3.3.
PLAYGROUND = ("playground>=0.2", "mujoco<3.10", "mujoco-mjx<3.10")
ROBOTICS = ("gymnasium-robotics>=1.4", "mujoco<3.12")  # it fails with later ones
JAXMARL, XMINIGRID = "jaxmarl>=0.2", "xminigrid>=0.9"
PETTINGZOO = ("pettingzoo>=1.25", "mpe2")  # its particle games are a package of their own
# OpenEnv 0.10 and verifiers 0.4 need different versions of mcp, so the two are in no extra together but the tests'.
OPENENV, VERIFIERS = "openenv>=0.10", "verifiers>=0.3.1"
TOOLS = ("import-linter", "ipykernel", "mypy", "nbclient", "playwright", "pytest", "pytest-xdist", "ruff")
FASTER_CACHE = "zstandard"  # JAX then compresses its compiled programs with that, and not with zlib
REFERENCE = ("griffelib>=2,<3", "markdown-it-py")  # to write docs/api, and to check it
SITE = ("furo", "myst-parser>=5", "sphinx>=9")  # scripts/docs builds the manual with them
FUZZING = ("hypothesis", "psutil")

setuptools.setup(
    name="rljax",
    version="0.2.0",
    description="Reinforcement learning for language models, diffusion models and gym environments, in JAX.",
    long_description=pathlib.Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=[
        *setuptools.find_packages(include=["rljax", "rljax.*"]),
        "rljax.experiments",
        "rljax.experiments.papers",
        "rljax.experiments.papers.tasks",
    ],
    package_dir={"rljax": "rljax", "rljax.experiments": "experiments"},
    package_data={
        "rljax": ["py.typed", "reporting/**/*.html", "reporting/**/*.css", "reporting/**/*.js"],
        "rljax.experiments.papers": ["results.jsonl"],
    },
    entry_points={"console_scripts": ["rljax = rljax.cli:main"]},
    install_requires=[
        "absl-py",
        "aiohttp",
        "antlr4-python3-runtime==4.13.2",  # math-verify has an extra for it, whose name old pips misread
        "chex",
        "cloudpickle",  # sends an environment to worker processes
        "einops",
        "etils[epath]",
        "filelock",
        "flatbuffers",  # jax.export writes a control agent with it
        "flax>=0.12",
        "gymnasium[classic-control]>=1.1",  # the extra draws them
        f"gymnax>=1.1; {NOT_YET_ON_315}",  # older ones do not tell a time limit from a true end
        "imageio[ffmpeg]",  # films of episodes
        "importlib_resources",  # tensorflow-datasets needs it and does not say so
        "jax>=0.10.2,<0.12",  # the GPU kernel for decoding needs 0.10.2
        "jinja2",  # chat templates, and the report
        "math-verify==0.9.0",  # exact: the checker calls its parser and grader directly
        "matplotlib",
        "ml_collections>=1.1",
        "mnemonic",  # its list of words
        "numpy",
        "openai",  # the client of every judge with a url
        "openpyxl",
        "optax",
        "orbax-checkpoint>=0.12.13",
        "pillow",
        "plotly>=6",  # the report's curves
        "pyarrow",
        "pydantic>=2",
        "qwix>=0.1.10",
        "requests",
        "safetensors",
        "scikit-learn",  # its digits, and the classifier of a reward
        "scipy",
        "simpleeval>=1",
        "tensorboardX",
        f"tensorflow-datasets>=4.9.10; {NOT_YET_ON_315}",
        "tqdm",
        "transformers>=5.25,<6",  # for every model family, and its parser of responses
    ],
    extras_require={
        "all": ["chess", "gcsfs", MINARI, MUJOCO, "textworld", "wandb", LANGUAGE_DETECTOR, REASONING_GYM, TPU_COMPILER],
        "chess": ["chess"],  # under the GPL
        "docs": SITE,
        "envpool": ["envpool>=1.2"],
        "gcs": ["gcsfs"],
        "instructions": [LANGUAGE_DETECTOR],
        "jaxmarl": [JAXMARL],
        "minari": [MINARI],
        "mujoco": [MUJOCO],
        "openenv": [OPENENV],
        "pettingzoo": PETTINGZOO,
        "plan": GPU_COMPILER,
        "playground": PLAYGROUND,
        "puzzles": [REASONING_GYM],
        "robotics": ROBOTICS,
        "textworld": ["textworld"],
        "verifiers": [VERIFIERS],
        "wandb": ["wandb"],
        "xminigrid": [XMINIGRID],
        "cuda": ["jax[cuda13]"],
        "cuda12": ["jax[cuda12]"],  # for older drivers, and where that plugin is installed already
        "tpu": ["jax[tpu]>=0.10.2"],
        "test": [
            *TOOLS,
            *REFERENCE,
            *FUZZING,
            FASTER_CACHE,
            "chess",
            JAXMARL,
            MINARI,
            OPENENV,
            *PETTINGZOO,
            XMINIGRID,
            "diffusers",
            "peft",
            "torch==2.13.0",
            f"{VERIFIERS},<0.4",
            "wandb",
        ],
    },
)
