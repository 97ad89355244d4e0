"""The replicas as a gateway calls them, with Ray's failures turned into the server's errors."""

from collections.abc import AsyncGenerator
from typing import Any

from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle

from shohin.api.http.errors import unavailable
from shohin.api.ray.calls import Call, Piece
from shohin.errors import OverloadedError

_POLL_SECONDS = 5.0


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
        """What each living replica's `method` returns, by replica. Raises TimeoutError if one is stuck."""
        try:
            replies = await self._replicas.broadcast(method, *arguments).results_async(
                timeout_s=_POLL_SECONDS, return_exceptions=True
            )
        except (RayError, RayServeException):
            return {}
        return dict(reply for reply in replies if not isinstance(reply, BaseException))
