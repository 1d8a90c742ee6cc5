"""A Ray Serve router that uses `Affinity`. Ray's consistent hashing has one key a request, and ignores load."""

from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from runtime_core.server.cluster.affinity import Affinity


class PrefixRouter(RequestRouter):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._affinity = Affinity[ReplicaID]()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest
    ) -> list[list[RunningReplica]]:
        pending_request.routing_context.should_backoff = True  # wait before trying again, if no replica takes it
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        loads = {name: self.replica_queue_len_cache.get(name) or 0 for name in replicas}
        return [[replicas[name]] for name in self._affinity.rank(pending_request.kwargs.get("prefixes", ()), loads)]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: object) -> None:
        if prefixes := pending_request.kwargs.get("prefixes"):  # a health probe must not use up a replica's turn
            self._affinity.record(prefixes, replica_id)
