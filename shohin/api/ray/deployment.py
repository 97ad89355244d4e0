"""Putting replicas on a Ray that this process has joined, and taking them off again."""

import re
import secrets

import ray
from ray import serve
from ray.serve.schema import ApplicationStatus

from shohin.api.catalog.lineup import Lineup
from shohin.api.http.settings import ServerSettings
from shohin.api.ray.application import bind_replicas, serve_controller
from shohin.api.ray.fleet import Fleet
from shohin.api.ray.placement import reservation, room
from shohin.errors import EngineError, SettingsError
from shohin.runtime.logs import get_log

log = get_log(__name__)

_OUR_ERROR = re.compile(r"^shohin\.errors\.\w+: (.*)", re.MULTILINE)


class Deployment:
    """A Serve application with a name of its own, and no route on Ray's proxies. Its methods block."""

    def __init__(self, count: int, lineup: Lineup, server: ServerSettings) -> None:
        self.name = f"shohin-{secrets.token_hex(3)}"
        self._count = count
        self._nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._each = reservation(lineup.engine, count, self._nodes)
        self._application = bind_replicas(
            lineup,
            server,
            num_replicas=count,
            ray_actor_options=self._each,
            max_constructor_retry_count=1,  # only until a first replica has started
        )
        self._owns_serve = False

    def start(self, *, may_grow: bool) -> Fleet:
        """`may_grow` says that nodes could yet join the cluster."""
        log.info("placing replicas", application=self.name, replicas=self._count, **self._each)
        if (places := room(self._nodes, **self._each)) < self._count:
            each = f"{self._each['num_cpus']} CPUs and {self._each['num_gpus']} GPUs"
            shortage = f"Ray has room for {places} replicas of {each}, and not for {self._count}"
            if not may_grow:
                raise SettingsError(shortage)
            log.warning(f"{shortage}; waiting for more nodes")
        self._owns_serve = not _serve_is_running()
        if self._owns_serve:
            serve.start(proxy_location="Disabled")
        target = serve.RunTarget(self._application, self.name, route_prefix=None)
        [handle] = serve.run_many([target], wait_for_applications_running=False)
        return Fleet(handle)

    def is_up(self) -> bool:
        """Whether every replica has started. Raises if they cannot."""
        status = serve.status().applications.get(self.name)
        if status is None:
            raise EngineError(f"the application {self.name} has been removed from the cluster")
        if status.status == ApplicationStatus.DEPLOY_FAILED:
            report = "\n".join([status.message, *(each.message for each in status.deployments.values())])
            causes = _OUR_ERROR.findall(report) or report.strip().splitlines()
            raise EngineError(f"a replica could not start: {causes[-1]}")
        return bool(status.status == ApplicationStatus.RUNNING)

    def remove(self) -> None:
        """Leave the cluster as it was found."""
        if _serve_is_running():
            serve.delete(self.name)
            if self._owns_serve and not serve.status().applications:
                serve.shutdown()


def _serve_is_running() -> bool:
    try:
        serve_controller()
    except ValueError:
        return False
    return True
