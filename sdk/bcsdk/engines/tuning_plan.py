"""The settings that `bcsdk tune` selected for a bundle on this device, stored in the cache."""

import os
from typing import Annotated

import msgspec
from msgspec import field

from bcsdk.system import cache
from bcsdk.types import StrictStruct

type _Count = Annotated[int, msgspec.Meta(ge=1)]


class EngineConfig(StrictStruct, frozen=True):
    """The engine settings for one graph."""

    engine: str
    threads: _Count  # at a concurrency of 1
    bfloat16: bool = field(default=False, name="half")  # for a stage that requests it
    int16: bool = False  # for a network of the balanced profile


class TuningPlan(StrictStruct, frozen=True):
    """Engine settings by `get_plan_key`, and the number of batches that run concurrently."""

    configs: dict[str, EngineConfig] = field(default_factory=dict, name="choices")
    worker_count: _Count | None = field(default=None, name="workers")


def get_plan_key(file: str, bfloat16: bool = False, int16: bool = False) -> str:
    """Return a graph's key in a plan. The profiles may run one file in different precisions."""
    if bfloat16:
        return f"{file} in bfloat16"
    return f"{file} in INT16" if int16 else file


def get_plan_directory(digest: str) -> str:
    """Return the directory of a bundle's plans, relative to the cache directory."""
    return os.path.join("tuned", digest)


def save_plan(plan: TuningPlan, digest: str, device: str, threads: int) -> bool:
    """Store `plan` in the cache, and return whether that succeeded."""
    name = cache.compute_fingerprint(digest, device, threads)
    return cache.write_entry(get_plan_directory(digest), name, msgspec.json.encode(plan))


def load_plan(digest: str, device: str, threads: int) -> TuningPlan:
    """Return the saved plan, or an empty plan if there is none."""
    directory = get_plan_directory(digest)
    if not os.path.isdir(cache.get_cache_path(directory)):  # avoids computing the fingerprint
        return TuningPlan()
    data = cache.read_entry(directory, cache.compute_fingerprint(digest, device, threads))
    try:
        return msgspec.json.decode(data or b"{}", type=TuningPlan)
    except msgspec.DecodeError:
        return TuningPlan()
