import anyio
import pytest

from shohin.actors.mailbox import Mailbox, Reply

pytestmark = pytest.mark.anyio


async def test_a_mailbox_is_bounded_and_keeps_order():
    mailbox = Mailbox(2)
    mailbox.put("a")
    mailbox.put("b")
    with pytest.raises(anyio.WouldBlock):
        mailbox.put("c")
    await mailbox.wait()
    assert (mailbox.take_all(), len(mailbox)) == (["a", "b"], 0)


async def test_a_wake_up_is_kept_until_it_is_waited_for_and_then_spent():
    mailbox, wakes = Mailbox(1), []

    async def listen():
        while True:
            wakes.append(await mailbox.wait())

    mailbox.wake()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(listen)
        await anyio.wait_all_tasks_blocked()
        assert len(wakes) == 1
        mailbox.wake()
        await anyio.wait_all_tasks_blocked()
        assert len(wakes) == 2
        tasks.cancel_scope.cancel()


async def test_the_first_reply_stands():
    reply = Reply()
    reply.give(KeyError("first"))
    reply.give("second")
    with pytest.raises(KeyError, match="first"):
        await reply.wait()
