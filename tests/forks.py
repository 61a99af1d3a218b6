"""Runs `python -c CODE` in a fork of a server that has already imported JAX and the rest, which takes seconds.

A small client stands in for the process. It lends the fork its streams, folder and environment, and ends as the fork
ends. Killing it kills the fork. The server never starts a backend, so each fork chooses its own devices and peers.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile

PRELOADED = ["rljax.cli", "rljax.runtime", "rljax.recipes", "orbax.checkpoint", "tensorboardX"]
PRELOADED += ["transformers.models.auto.tokenization_auto", "transformers.models.llama.configuration_llama"]
# What `rljax train` sets for itself before it imports anything.
AS_THE_COMMAND = {"TRANSFORMERS_VERBOSITY": "error", "TF_CPP_MIN_LOG_LEVEL": "2"}
# The variables that a fork can still apply.
OPTIONS = {"JAX_PLATFORMS": str, "JAX_NUM_CPU_DEVICES": int, "JAX_COMPILATION_CACHE_DIR": str}
OPTIONS["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = float
LATE = {*OPTIONS, "HOME"}  # rljax reads that one when it needs it

CLIENT = """
import json, os, socket, sys
server = socket.socket(socket.AF_UNIX)
server.connect(sys.argv[1])
socket.send_fds(server, [b" "], [0, 1, 2])
server.sendall(json.dumps([sys.argv[2:], dict(os.environ), os.getcwd()]).encode() + b"\\n")
status = int(server.recv(16))
os.kill(os.getpid(), -status) if status < 0 else os._exit(status)
"""


def forked(argv, env=None, host=0):
    """Arguments that do what `[python, "-c", CODE, ...]` does, with torch hidden.

    Args:
      argv: the process that a fork stands in for.
      env: variables that libraries may read on import. Each setting of them, but for `LATE`, has its own server.
      host: forks of one server share its hash seed, and so the order of their sets. Another number is another server.
    """
    assert argv[:2] == [sys.executable, "-c"]
    if sys.platform != "linux":
        return argv
    early = {k: v for k, v in (env or {}).items() if k not in LATE}
    return [sys.executable, "-I", "-S", "-c", CLIENT, _address(frozenset(early.items()), host), *argv[2:]]


@functools.cache
def _address(early, host):
    folder = tempfile.mkdtemp(prefix="rljax-forks-")
    with socket.create_server(f"{folder}/socket", family=socket.AF_UNIX) as listener:
        env = AS_THE_COMMAND | {k: v for k, v in os.environ.items() if k not in OPTIONS} | dict(early)
        argv, kept = [sys.executable, __file__, str(listener.fileno())], [listener.fileno()]
        server = subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, pass_fds=kept)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    atexit.register(server.communicate)  # it leaves when its input closes
    return f"{folder}/socket"


def _preload():
    from importlib.machinery import PathFinder

    find = PathFinder.find_spec
    PathFinder.find_spec = lambda name, *more, **named: None if name == "torch" else find(name, *more, **named)
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    assert not sys.modules["jax._src.xla_bridge"].backends_are_initialized(), "its threads would not survive a fork"
    gc.freeze()
    atexit.register(gc.freeze)  # or Python would look through all that a run has made, on its way out
    gc.set_threshold(50_000, 20, 100)
    gc.enable()


def _accept(listener):
    """Returns only in a fork, with the connection to its client."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client = listener.accept()[0]
        if not os.fork():
            listener.close()
            return client
        client.close()
    with contextlib.suppress(ChildProcessError):
        while os.wait():
            pass
    os._exit(0)


def _supervise(client):
    """Returns only in a further fork. This one tells the client how that ended, or kills it if the client has gone."""
    ended, tell = os.pipe()
    signal.signal(signal.SIGCHLD, lambda *_: os.write(tell, b" "))
    if pid := os.fork():
        if client in select.select([client, ended], [], [])[0]:
            os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            client.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for descriptor in (ended, tell, client.detach()):
        os.close(descriptor)


def _serve():
    sys.path[0] = ""  # as with -c
    _preload()
    client = _accept(socket.socket(fileno=int(sys.argv[1])))
    streams = socket.recv_fds(client, 1, 3)[1]
    with client.makefile() as request:
        (code, *arguments), env, folder = json.loads(request.readline())
    _supervise(client)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.update(env)
    for name in OPTIONS.keys() & env.keys():
        sys.modules["jax"].config.update(name.lower(), OPTIONS[name](env[name]))
    sys.argv = ["-c", *arguments]
    exec(code, {"__name__": "__main__"})


if __name__ == "__main__":
    _serve()
