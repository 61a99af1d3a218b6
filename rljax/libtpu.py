"""Keeps libtpu quiet on a machine without TPUs, where it is installed only as `rljax plan`'s compiler."""

import os

# On import, JAX sets TPU_SKIP_MDS_QUERY if the machine has no TPU chips, and TPU_ML_PLATFORM if it has some.
import jax  # noqa: F401

if "TPU_SKIP_MDS_QUERY" in os.environ and "TPU_ML_PLATFORM" not in os.environ:
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-1")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
