"""Plugs our choice of a replica into Ray Serve, which keeps the list of replicas and counts their requests."""

from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from sgl_mm.replicas.affinity import Affinity
from sgl_mm.replicas.messages import Route


class AffinityRouter(RequestRouter):
    queue_len_response_deadline_s = 1.0  # Ray's 0.1 s would pass over a replica whose cores are merely busy

    def initialize_state(self, **_: Any) -> None:
        self._affinity = Affinity()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """In ranks: Ray takes the second only if the first is full or does not answer."""
        route = Route()
        if pending_request:
            pending_request.routing_context.should_backoff = True
            route = next((arg for arg in pending_request.args if isinstance(arg, Route)), route)
        by_name = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        if route.pinned in by_name:
            return [[by_name[route.pinned]]]
        usable = {name: replica for name, replica in by_name.items() if name not in route.failed} or by_name
        loads = {name: self.replica_queue_len_cache.get(replica.replica_id) or 0 for name, replica in usable.items()}
        return [[usable[self._affinity.choose(route.keys, loads)]], list(usable.values())]
