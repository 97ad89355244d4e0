"""Making the three actors that share the device thread, and the executors that two of them own."""

from contextlib import ExitStack, closing

from shohin.actors.drafter import Drafter
from shohin.actors.masker import Masker
from shohin.actors.post import Post, Thread
from shohin.actors.target import Target
from shohin.kernels.backend import Backend, Progress
from shohin.models import Model
from shohin.runtime.plan import Clock
from shohin.runtime.settings import EngineSettings
from shohin.runtime.sizing import Capacity
from shohin.runtime.speculation.draft_model import DraftModel
from shohin.runtime.speculation.speculator import Speculator


class Crew:
    def __init__(
        self,
        post: Post,
        model: Model,
        draft: Model | None,
        backend: Backend,
        capacity: Capacity,
        settings: EngineSettings,
        progress: Progress,
        clock: Clock,
    ) -> None:
        self._post, token_bytes = post, model.tokenizer.token_bytes
        with ExitStack() as stack:
            executor = stack.enter_context(closing(backend.load(model.network, capacity.limits, progress)))
            self.executor, self.draft_model = executor, None
            if draft:
                own = capacity.for_draft(draft)
                guessing = stack.enter_context(closing(backend.load(draft.network, own.limits, progress)))
                self.draft_model = DraftModel(
                    guessing, draft.network.vocab_size, own, model.network.vocab_size, clock
                )
            speculator = (
                Speculator(self.draft_model, settings.draft_tokens, clock) if capacity.drafted else None
            )
            self._masker = stack.enter_context(closing(Masker(post.send, token_bytes, clock)))
            self._drafter = Drafter(post.send, speculator)
            self._target = Target(post.send, executor, token_bytes)
            self.close = stack.pop_all().close

    def seat(self, thread: Thread) -> None:
        self._post.seat("masker", self._masker.receive, thread)
        self._post.seat("drafter", self._drafter.receive, thread)
        self._post.seat("target", self._target.receive, thread)
