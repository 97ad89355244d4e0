"""How the image commands show their pictures."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta


class DisplaySettings(msgspec.Struct, frozen=True, kw_only=True):
    inline: Annotated[
        Literal["auto", "kitty", "iterm2", "off"],
        Meta(description="The protocol by which pictures are shown in the terminal."),
    ] = "auto"
    open: Annotated[bool, Meta(description="Open each picture in the system's viewer.")] = False
