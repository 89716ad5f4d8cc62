"""What may be done with a sum over the batch, so that each term still depends on one example."""

from .. import indexing
from ..axes import TOTAL, Lost
from ..call import Call, operands
from .functions import Result
from .table import CASTS, rule_for

# The functions that keep a sum of the examples' terms such a sum, for any constants.
_LINEAR = {"sum", "mean", "add", "sub", "neg", "rsub", "radd", "iadd", "isub", "stack", "cat"}
PRODUCTS = {"mul", "rmul", "imul", "multiply"}
QUOTIENTS = {"div", "truediv", "itruediv", "true_divide", "divide"}
_VIEWS = indexing.view, indexing.get_item
OVER_THE_BATCH = Lost(
    "uses a sum or a mean over the whole batch, so one example changes every other's gradient; "
    "take such statistics within each example"
)
IN_USE = Lost(
    "asks what any example of the whole batch uses, as of a set of experts; go through all of "
    "them, also those that get no rows"
)


def of_totals(call: Call) -> Result:
    """For operands of which some are sums over the batch."""
    name, sums = call.name.strip("_"), [call.tag(tensor) is TOTAL for tensor in call.tensors]
    settings = call.kwargs.get("alpha"), call.args[1:] if name == "getitem" else ()
    is_plain = not (call.kwargs.get("rounding_mode") or any(map(call.tag, operands(settings, {}))))
    if is_plain and not any(map(call.axis, call.tensors)):
        if name in _LINEAR or name in CASTS or rule_for(call.func) in _VIEWS:
            return TOTAL
        is_dividend = call.tag(call.argument(0, ("input", "self"))) is TOTAL
        if sum(sums) == 1 and (name in PRODUCTS or (is_dividend and name in QUOTIENTS)):
            return TOTAL
        if name in ("gt", "greater") and len(call.tensors) == 1 and call.args[1:] == (0,):
            return IN_USE
    return OVER_THE_BATCH
