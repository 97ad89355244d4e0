"""`shohin chat`."""

from shohin.api.cli.chat_settings import ChatSettings
from shohin.api.cli.flags import SoloOptions, SoloSettings


def chat(manner: ChatSettings, settings: SoloSettings, options: SoloOptions) -> None:
    """Talk with a model in the terminal.

    /help lists the commands, Ctrl-C stops an answer, and Ctrl-D or /bye leaves.
    """
    from shohin.api.cli.chat_input import converse
    from shohin.api.cli.chat_turns import Chat
    from shohin.api.cli.session import open_sync

    with open_sync(settings, solo=True) as engine:
        converse(Chat(engine, manner, options))
