"""The same service as a Ray Serve deployment, which balances replicas and restarts dead ones."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..core.errors import InputError, ModelError
from ..runtime.quiet import quiet_libraries
from ..workflows.guarding import prepare_guard
from ..workflows.model import Model
from .recipe import Recipe

DRAIN_SECONDS = 600
_QUIET = {"enable_access_log": False, "log_level": "WARNING"}


def _deployment(recipe: Recipe, gpus: int) -> Any:
    from ray import serve

    def build() -> Any:
        replica = serve.get_replica_context().replica_id.unique_id
        quiet_libraries()
        return recipe.app(Model(**recipe.model), replica)[0]

    return serve.deployment(
        serve.ingress(build)(),
        name="prss",
        num_replicas=recipe.options.replicas,
        # Above the service's own queue, so that a full one answers 429 and health is still told.
        max_ongoing_requests=2 * recipe.options.queue + 8,
        ray_actor_options={"num_cpus": 0, "num_gpus": gpus},
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        max_constructor_retry_count=2,
        logging_config=_QUIET,
    ).bind()


def _connect() -> Any:
    """To the cluster in RAY_ADDRESS, or else to one of our own, on loopback."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if own := "RAY_ADDRESS" not in os.environ:
        # Despite its name, this keeps Ray's own ports on loopback on every system.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray

    local = {"address": "local", "include_dashboard": False} if own else {}
    ray.init(logging_level="WARNING", **local)
    return ray


def serve_replicas(recipe: Recipe, model: Model, port: int, ready: Callable[[str], None]) -> None:
    if recipe.model.get("device") not in (None, "cpu", "cuda"):
        raise InputError("With --replicas, Ray gives each one a GPU. Leave out --device.")
    # What needs no weights is refused here, and the references are indexed once for all.
    prepare_guard(
        recipe.guarding,
        model,
        recipe.paraphrase_options,
        recipe.descriptor_options,
        may_be_empty=True,
    )
    ray, count = _connect(), recipe.options.replicas or 1
    from ray import serve

    stopping, available = threading.Event(), int(ray.cluster_resources().get("GPU", 0))
    try:
        gpus = int(available > 0 and recipe.model.get("device") != "cpu")
        if gpus and available < count and "RAY_ADDRESS" not in os.environ:
            raise InputError(f"--replicas {count} needs as many GPUs, and there are {available}.")
        host = recipe.options.host.replace("localhost", "127.0.0.1")
        serve.start(http_options={"host": host, "port": port}, logging_config=_QUIET)
        try:
            serve.run(_deployment(recipe, gpus), name="prss")
        except RuntimeError as error:
            cause = serve.status().applications["prss"].deployments["prss"].message or str(error)
            raise ModelError(
                f"A replica failed to start: {cause.strip().splitlines()[-1]}"
            ) from error
        signal.signal(signal.SIGTERM, lambda *_: stopping.set())
        ready(f"in {count} replicas")
        with suppress(KeyboardInterrupt):
            stopping.wait()
        serve.delete("prss")
    finally:
        ray.shutdown()
