"""`Affinity`, as a Ray Serve request router."""

from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from shohin.api.ray.affinity import Affinity


class PrefixRouter(RequestRouter):  # type: ignore[misc]
    def initialize_state(self, **kwargs: Any) -> None:
        self._affinity = Affinity(kwargs["places"])

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or Ray spins while every replica is full
        [call] = pending_request.args
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        usable = [name for name in replicas if name not in call.shunned] or list(replicas)
        request = pending_request.metadata.internal_request_id
        ranked = self._affinity.place(request, call.prefixes, usable, call.home)
        return [[replicas[name]] for name in ranked]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._affinity.confirm(pending_request.metadata.internal_request_id, replica_id.unique_id)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._affinity.finish(internal_request_id)
