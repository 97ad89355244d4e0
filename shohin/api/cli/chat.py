"""`shohin chat`."""

import msgspec

from shohin.api.cli.flags import SoloOptions, SoloSettings
from shohin.api.cli.run import ReasoningEffort, System, opening_messages


def chat(
    settings: SoloSettings,
    options: SoloOptions,
    system: System = None,
    reasoning_effort: ReasoningEffort = None,
) -> None:
    """Talk with a model in the terminal.

    Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D or /exit leaves.
    """
    from shohin.api.cli.conversation import Conversation
    from shohin.api.cli.session import open_solo, run_session

    values = msgspec.structs.asdict(options) | {"reasoning_effort": reasoning_effort}

    async def talk() -> None:
        async with open_solo(settings) as engine:
            await Conversation(engine, values, opening_messages(system)).run()

    run_session(talk)
