"""An environment's id that names a module in the user's folder."""

import json
import shutil
import sys

import gymnasium
import pytest

import rljax
from rljax import env_modules
from rljax.cli import main
from rljax.runtime import saved_config

ID = "my_poles:MyPoles-v0"
MODULE = """
import gymnasium
gymnasium.register("MyPoles-v0", "gymnasium.envs.classic_control:CartPoleEnv")
"""
TEXT_MODULE = """
import gymnasium

class Echo(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(9)

    def reset(self, *, seed=None, options=None):
        return "hello", {}

gymnasium.register("MyEcho-v0", Echo)
"""


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Goes to a folder, as a new process would, which has imported nothing of the user's."""
    monkeypatch.setenv("HOME", str(tmp_path))
    path = [folder for folder in sys.path if folder]

    def forget():
        sys.modules.pop("my_poles", None)
        gymnasium.registry.pop("MyPoles-v0", None)

    def go(name, **modules):
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        for module, text in modules.items():
            (folder / f"{module}.py").write_text(text)
        forget()
        monkeypatch.setattr(sys, "path", list(path))
        monkeypatch.chdir(folder)
        return folder

    yield go
    forget()


def test_a_run_finds_its_module_from_any_folder_but_not_one_of_that_name_from_a_stranger(enter, tmp_path):
    project = enter("project", my_poles=MODULE)
    main(["train", "--config=control:dqn,smoke", f"--config.env.name={ID}", "--config.steps=0", "--workdir=run"])
    assert sys.path[-1] == str(project)

    sign = tmp_path / "ran"
    theirs = enter("theirs", my_poles=f"open({str(sign)!r}, 'w').close()\n{MODULE}")
    main(["eval", f"--workdir={project}/run"])
    assert not sign.exists()

    shutil.copytree(project / "run", theirs / "run")
    header = json.loads((theirs / "run/config.json").read_text())
    for directory in (str(theirs), "/gone"):
        enter("theirs")
        (theirs / "run/config.json").write_text(json.dumps(header | {"directory": directory}))
        with pytest.raises(SystemExit, match=f"would import {ID} from {theirs}.*--trust"):
            main(["eval", "--workdir=run"])
    assert not sign.exists()
    gymnasium.make(saved_config.revived("run", trusted=True).env.name)
    assert sign.exists()


def test_a_text_game_is_found_too(enter):
    enter("project", my_echo=TEXT_MODULE)
    assert rljax.envs.GymnasiumText("my_echo:MyEcho-v0").reset({}, 0)[1] == "hello"


def test_an_installed_package_comes_first_and_the_user_is_told(enter, messages):
    project = enter("project", simpleeval="raise SystemExit")
    env_modules.find_in_current_folder("simpleeval:Mine-v0")
    assert str(project) not in sys.path
    assert f"{project}/simpleeval.py is not used" in messages[-1]
