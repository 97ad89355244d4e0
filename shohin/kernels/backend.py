"""The protocols between an architecture, which is written once, and the back ends that run it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from shohin import host
from shohin.kernels.batch import Limits, Span
from shohin.kernels.eager import EagerOps
from shohin.kernels.kv import KvShape
from shohin.kernels.layers import Attention, DeltaNet, Linear
from shohin.kernels.weights import Bytes, Floats, Weight

Tensor = TypeVar("Tensor")  # a back end's own handle on activations, one row for each token
Progress = Callable[[str, int, int], None]  # what is being done, how much of it is done, and the total


def no_progress(task: str, done: int, total: int) -> None:
    """Discard a progress report."""


class Footprint(NamedTuple):
    """The bytes that a loaded network takes, beside its KV pool."""

    weights: int
    buffers: int  # with a margin for what cannot be counted


class BlockOps(Protocol[Tensor]):
    """The operations of one block of a decoder."""

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        """Apply `layer` and add `residual`, which may be overwritten and must not be used again."""

    def attend(self, qkv: Tensor, layer: Attention) -> Tensor:
        """Store the step's keys and values, and attend over each span's pages."""

    def recur(self, x: Tensor, layer: DeltaNet) -> Tensor:
        """Carry each span's slot through its tokens."""


class Ops(BlockOps[Tensor], Protocol[Tensor]):
    """The operations of a forward pass. Back ends do not see them, but the list that `trace` makes."""

    def embed(self, table: Weight) -> Tensor:
        """The rows of `table` for the step's tokens."""

    def take_hidden(self, width: int) -> Tensor:
        """The hidden states that the spans bring from another network. It must be the first operation."""

    def keep_drawn(self, x: Tensor) -> Tensor:
        """The rows of the tokens that have a draw."""


class Network(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def kv_shape(self) -> KvShape: ...

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        """The logits of each draw. The same calls are made in the same order every time."""


class Executor(Protocol):
    """A network's weights and KV pool on a device. Use it from one thread, the one that loaded it."""

    @property
    def arithmetic(self) -> str:
        """All that decides the bits of its pages at present, besides the network and Shohin's own source."""

    def run(self, spans: Sequence[Span]) -> list[int]:
        """Compute the spans and return the token of each draw, in order, or NO_TOKEN."""

    def compute(self, spans: Sequence[Span]) -> None:
        """The first half of `run`, for when some masks are yet to come."""

    def draw(self, spans: Sequence[Span]) -> list[int]:
        """The second half. The spans are those that were computed, with any masks that have come."""

    def logits(self, draw: int) -> Floats:
        """The model's own logits, before adjustments and masks, for one draw of the last run."""

    def hidden(self) -> Floats:
        """What the last block gave in the last run: a row for each draw, or for each token if it ran all."""

    def load_beside(self, network: Network, limits: Limits, progress: Progress = no_progress) -> "Executor":
        """Another network, which borrows the matrices that this holds, and so must be closed first.

        If it declares the same state, it shares the pool too, which `limits` must not make larger.
        """

    def move_pages(self, moves: Sequence[tuple[int, int]]) -> None:
        """Apply (source, destination) page references in order; the two of a move never overlap.

        A page is copied if their precisions are equal. Otherwise it must be full, and is compressed.
        """

    def read_pages(self, pages: Sequence[int]) -> Bytes:
        """A copy of some F16 pages on the host, a row for each. Only this back end knows what they mean."""

    def write_pages(self, pages: Sequence[int], data: Bytes) -> None:
        """Put back what `read_pages` gave, under the same arithmetic."""

    def close(self) -> None:
        """Release memory and threads."""


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str:
        """The device in a few words, for logs and `shohin info`."""

    @property
    def step_tokens(self) -> int:
        """How many tokens make a good step: enough to fill the device, and soon over."""

    @property
    def in_main_memory(self) -> bool:
        """Whether its memory is the processor's too."""

    def free_memory(self) -> int:
        """Bytes available for weights and KV pages."""

    def footprint(
        self, network: Network, limits: Limits, file_bytes: int, beside: Network | None = None
    ) -> Footprint:
        """`file_bytes` is the size of its weights as stored, less any that it borrows. No weight is read."""

    def pool_share(self, spare: int, context_bytes: int) -> int:
        """What a KV pool takes by default, of the `spare` bytes that the footprint leaves."""

    def bandwidth(self) -> float:
        """Measure how many bytes a second the device reads from its memory."""

    def load(self, network: Network, limits: Limits, progress: Progress = no_progress) -> Executor:
        """Pages of the KV pool take memory only once written, where the device allows that."""

    def load_layers(self, layers: Sequence[Linear], progress: Progress = no_progress) -> EagerOps[Any]:
        """Pack the weights of `layers`, and compile what the eager operations need."""


class HostBackend:
    """What is true of any back end that computes on the processor, in main memory."""

    step_tokens = 256
    in_main_memory = True

    def free_memory(self) -> int:
        return host.free_memory()

    def footprint(
        self, network: Network, limits: Limits, file_bytes: int, beside: Network | None = None
    ) -> Footprint:
        return Footprint(file_bytes, 0)  # buffers take memory only once written, and the pool leaves half

    def pool_share(self, spare: int, context_bytes: int) -> int:
        return spare // 2  # main memory has other users
