"""The actor that keeps each constrained sequence's matcher in step with its tokens.

It runs on the device thread, straight after the target: the next step cannot start without its masks, so a
thread of its own would add two crossings and overlap nothing.
"""

from shohin.errors import EngineError, ShohinError
from shohin.kernels.batch import NO_TOKEN
from shohin.runtime.constraining import advance
from shohin.runtime.plan import Plan


def advance_matchers(plan: Plan) -> None:
    for index, matcher in plan.matchers.items():
        if NO_TOKEN in plan.drawn[index]:
            continue
        draft = plan.drafts.get(index)
        rejected = len(draft.tokens) - draft.accepted if draft else 0
        try:
            if draft and draft.fault:
                raise draft.fault
            plan.verdicts[index] = advance(matcher, rejected, plan.drawn[index][-1])
        except ShohinError as error:
            plan.verdicts[index] = error
        except BaseException as error:  # even a panic in native code ends that request alone
            plan.sequences[index].request.log.exception("masking failed")
            plan.verdicts[index] = EngineError(f"the constraint could not be applied: {error!r}")
