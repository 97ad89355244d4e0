"""Making the three actors that share the device thread, and the executors that two of them own."""

from contextlib import ExitStack, closing

from shohin.actors.drafter import Drafter
from shohin.actors.masker import Masker
from shohin.actors.post import Post, Thread
from shohin.actors.target import Target
from shohin.kernels.backend import Backend, Executor, Progress
from shohin.models import Model
from shohin.runtime.plan import Clock
from shohin.runtime.settings import EngineSettings
from shohin.runtime.sizing import Capacity
from shohin.runtime.speculation.draft_model import DraftModel
from shohin.runtime.speculation.guesser import Guesser
from shohin.runtime.speculation.head import HeadGuesser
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
        head = capacity.head_of(model)
        with ExitStack() as stack:

            def kept(executor: Executor) -> Executor:
                return stack.enter_context(closing(executor))

            network = head.target if head else model.network
            self.executor = executor = kept(backend.load(network, capacity.limits, progress))
            self.guesser: Guesser | None = None
            if draft:
                own = capacity.for_draft(draft)
                guessing = kept(backend.load(draft.network, own.limits, progress))
                self.guesser = DraftModel(guessing, draft.network.vocab_size, own, network.vocab_size, clock)
            elif head:
                own = capacity.for_head()
                whole = kept(executor.load_beside(head.network, own.limits, progress))
                likely = kept(whole.load_beside(head.likely, own.limits, progress)) if head.likely else None
                self.guesser = HeadGuesser(head, whole, likely, own, clock)
            speculator = Speculator(self.guesser, settings.draft_tokens, clock) if capacity.drafted else None
            self._masker = stack.enter_context(closing(Masker(post.send, token_bytes, clock)))
            self._drafter = Drafter(post.send, speculator)
            self._target = Target(post.send, executor, token_bytes, gives_hidden=head is not None)
            self.close = stack.pop_all().close

    def seat(self, thread: Thread) -> None:
        self._post.seat("masker", self._masker.receive, thread)
        self._post.seat("drafter", self._drafter.receive, thread)
        self._post.seat("target", self._target.receive, thread)
