"""The replicas as a gateway calls them, with Ray's failures turned into the server's errors."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

import anyio
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle

from shohin.api.http.errors import unavailable
from shohin.api.ray.calls import Call, Piece
from shohin.errors import OverloadedError

_POLL_SECONDS = 2.5


class Fleet:
    def __init__(self, replicas: DeploymentHandle[Any]) -> None:
        self._replicas = replicas
        self._answering = replicas.options(method_name="answer", stream=True)

    async def answer(self, call: Call) -> AsyncGenerator[Piece]:
        """The reply of the replica that the router picks. Closing the iterator cancels the request there."""
        reply = self._answering.remote(call)
        try:
            async for piece in reply:
                yield piece
        except BackPressureError:
            raise OverloadedError("too many requests are waiting for a replica") from None
        except RayTaskError:
            raise  # a bug of ours, in a replica that lives on
        except (RayError, RayServeException):
            raise unavailable("the replica that had this request was lost", "replica_lost") from None
        except BaseException:
            reply.cancel()
            raise

    async def poll(self, method: str, *arguments: object) -> dict[str, Any]:
        """What `method` returns, by replica, if it is in time. Raises TimeoutError if all are late."""
        replies = {}

        async def take(result: Any) -> None:
            with suppress(RayError, RayServeException):
                name, reply = await result.get_async()
                replies[name] = reply

        with anyio.move_on_after(_POLL_SECONDS) as waiting, suppress(RayError, RayServeException):
            # The public `results_async` gives no reply at all if one replica is stuck.
            results = await self._replicas.broadcast(method, *arguments)._fetch_replica_results_async()
            await asyncio.gather(*map(take, results))
        if waiting.cancelled_caught and not replies:
            raise TimeoutError
        return replies
