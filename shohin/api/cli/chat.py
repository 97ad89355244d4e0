"""`shohin chat`."""

from collections.abc import Sequence

from shohin.api.cli.chat_settings import ChatSettings
from shohin.api.cli.flags import SoloOptions, SoloSettings


def chat(manner: ChatSettings, settings: SoloSettings, options: SoloOptions) -> None:
    """Talk with a model in the terminal.

    /help lists the commands, Ctrl-C stops an answer, and Ctrl-D or /bye leaves.
    """
    hold_chat(manner, settings, options)


def hold_chat(
    manner: ChatSettings, settings: SoloSettings, options: SoloOptions, pictures: Sequence[bytes] = ()
) -> None:
    from shohin.api.cli.chat_input import converse
    from shohin.api.cli.chat_turns import Chat
    from shohin.api.cli.session import open_sync

    with open_sync(settings, solo=True) as engine:
        turns = Chat(engine, manner, options)
        turns.attach(pictures)
        converse(turns)
