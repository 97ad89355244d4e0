"""What speculation remembers of one sequence from step to step."""

from dataclasses import dataclass, field
from typing import Literal

from shohin.runtime.speculation.draft_model import DraftKv
from shohin.runtime.speculation.lookahead import AdaptiveLookahead
from shohin.runtime.speculation.lookup import Lookup
from shohin.runtime.speculation.odds import Odds

Source = Literal["grammar", "lookup", "model"]


@dataclass(slots=True)
class History:
    lookup: Lookup
    lookahead: AdaptiveLookahead
    kv: DraftKv
    model_odds: Odds
    # The model often joins the end of forced text to what follows, in one token.
    forced_odds: Odds = field(default_factory=lambda: Odds(0.95))
    last_forced_odds: Odds = field(default_factory=lambda: Odds(0.7))
