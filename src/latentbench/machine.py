"""The hardware and software that a cell runs on, and how workers share it."""

import functools
import os
import platform
import re
from importlib import metadata
from pathlib import Path

import loky
import psutil

from latentbench import files

WORKER_BYTES = 2 * 10**9
_LIBRARIES = ("latentbench", "jax", "jaxlib", "equinox", "optax", "gpjax", "numpy", "scipy")
_THREAD_POOLS = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMBA", "NUMEXPR")

#: One thread, so that a score and its CPU time do not depend on the number of workers.
ONE_THREAD = {
    "PJRT_NPROC": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    **{f"{pool}_NUM_THREADS": "1" for pool in _THREAD_POOLS},
}


def default_jobs() -> int:
    """One worker for each GPU, or else for each CPU that affinity, quota and memory allow."""
    return len(gpus()) or max(
        1, min(loky.cpu_count(), psutil.virtual_memory().total // WORKER_BYTES)
    )


def worker_environment(index: int = 0) -> dict[str, str]:
    # Compiled code suits one kind of processor, and a cluster's nodes may share a home folder.
    compiled = files.cache_folder() / "compiled" / files.safe_name(cpu_name())
    environment = ONE_THREAD | {
        "JAX_ENABLE_X64": "0",
        "JAX_COMPILATION_CACHE_DIR": os.environ.get("JAX_COMPILATION_CACHE_DIR", str(compiled)),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    if cards := gpus():
        environment["CUDA_VISIBLE_DEVICES"] = cards[index % len(cards)]
        # A GPU's default keeps ten bits of a float32 in products, too few for covariances.
        environment["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    return environment


@functools.cache
def gpus() -> list[str]:
    """The GPUs that JAX can use, as `CUDA_VISIBLE_DEVICES` names them."""
    if not any("cuda" in plugin.name for plugin in metadata.entry_points(group="jax_plugins")):
        return []
    # Asked in a process of its own, since starting the backend takes memory on every card.
    with loky.ProcessPoolExecutor(1, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}) as pool:
        count = pool.submit(_count_gpus).result()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (visible.split(",") if visible else [str(card) for card in range(count)])[:count]


def _count_gpus() -> int:
    import jax

    return sum(device.platform == "gpu" for device in jax.local_devices())


@functools.cache
def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def hardware() -> dict[str, str]:
    import jax

    return {"cpu": cpu_name(), "device": jax.local_devices()[0].device_kind}


@functools.cache
def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {n: metadata.version(n) for n in _LIBRARIES}
