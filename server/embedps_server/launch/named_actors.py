"""Create, ask and end actors by name, on the Ray that this process is connected to."""

import contextlib
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import ray
from ray.exceptions import RayError

# How long an actor may take over a call that does no work, before it counts as gone.
ANSWER_S = 5.0
_SHARE_OF_NODE = 0.0001


def create(kind: type, name: str, *arguments: object, on: str | None = None) -> Any:
    """`on` is a resource that only the actor's node has. A Ray of one node needs none."""
    actor_class: Any = ray.remote(kind)
    return actor_class.options(
        name=name,
        lifetime="detached",
        max_restarts=-1,
        max_concurrency=16,
        num_cpus=0,
        resources={on: _SHARE_OF_NODE} if on else {},
    ).remote(*arguments)


def find(name: str) -> Any | None:
    """The actor of this name in this cluster's namespace, running or restarting."""
    with contextlib.suppress(ValueError):
        return ray.get_actor(name)
    return None


def gather(answers: Mapping[str, Any], seconds: float | None) -> dict[str, Any]:
    """By name, the results of those calls that end well in time."""
    ready = ray.wait(list(answers.values()), num_returns=len(answers), timeout=seconds)[0] if answers else ()
    results = {}
    for name, answer in answers.items():
        if answer in ready:
            with contextlib.suppress(RayError):
                results[name] = ray.get(answer)
    return results


def ask_all(names: Iterable[str], method: str, seconds: float | None = ANSWER_S) -> dict[str, Any]:
    return gather({name: getattr(actor, method).remote() for name in names if (actor := find(name))}, seconds)


def remove(names: Iterable[str], seconds: float | None = None) -> list[str]:
    """End actors for good, cleanly if they can in time. Returns the names of those that did not."""
    actors = {name: actor for name in names if (actor := find(name))}
    stopped = ask_all(ask_all(actors, "ping"), "stop", seconds)
    for actor in actors.values():
        ray.kill(actor)
    wait_until_gone(actors)
    return [name for name in actors if name not in stopped]


def wait_until_gone(names: Collection[str]) -> None:
    while any(map(find, names)):
        time.sleep(0.01)
