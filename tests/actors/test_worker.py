import threading

import anyio
import pytest

from shohin.actors.worker import Worker

pytestmark = pytest.mark.anyio


async def test_jobs_run_on_one_thread_that_outlives_their_errors():
    worker = Worker("test")
    thread = await worker.run(threading.current_thread)
    with pytest.raises(ZeroDivisionError):
        await worker.run(divmod, 1, 0)
    assert await worker.run(threading.current_thread) is thread is not threading.current_thread()
    await worker.close()
    assert not thread.is_alive()


async def test_closing_finishes_the_jobs_even_when_cancelled():
    worker, done = Worker("test"), []
    with anyio.CancelScope() as scope:
        scope.cancel()
        worker.submit(done.append, "job")
        await worker.close()
    assert (done, worker.is_alive) == (["job"], False)
