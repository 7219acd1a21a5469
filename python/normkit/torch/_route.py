"""The one way from a call to the kernels: directly, through a compiled graph, or not at all."""

from functools import partial
from typing import Any, NoReturn, TypeVar

from torch import is_autocast_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from .._core import torch_signature
from . import _fallbacks
from ._autograd import runner_of
from ._block import hand_over, is_in_block
from ._call import Operands, Refusal, Results, Settings, eps_of, wanted_of
from ._compile import serve_compiled
from ._fallbacks import count_fallback, find_observer, find_obstacle
from ._formula import fall_back
from ._passes import Run, check_storage
from ._plan import Original, Plan, ask_pytorch, make_plan, require_servable, usual_output
from ._private import has_saved_tensors_hooks
from ._recovery import LARGEST_RATIO, least_size, reaches_size

Kept = TypeVar("Kept")

MOST_RUNNERS = 1024
#: Maps a kind of PyTorch call (its tensors' layouts, its settings and PyTorch's modes) to the
#: function that serves or refuses it, or for Apex's backward to its Plan. So it holds what only
#: PyTorch's rules decide: the results' types and strides, and what autograd saves. The library's
#: own planning is in each pass's prepared call.
runners: dict[object, Any] = {}


def serve(
    settings: tuple[Any, ...], operands: tuple[Any, ...], original: Original | None = None
) -> Results:
    """Takes leading fields of Settings and Operands. A drop-in may bring its own fallback."""
    if is_dynamo_compiling():
        if is_in_block():
            return hand_over(partial(serve, original=original), settings, operands)
        results = serve_compiled(Settings(*settings), Operands(*operands))
    else:
        results = try_kernels(settings, operands, original)
    if results is not None:
        return results
    if original is not None:
        return (original(operands[0]),)
    return fall_back(Settings(*settings), Operands(*operands))


def try_kernels(
    settings: tuple[Any, ...], operands: tuple[Any, ...], original: Original | None = None
) -> Results | None:
    """If they cannot serve, this counts why."""
    observer = find_observer()
    if observer == "padding":
        return hand_over(partial(serve, original=original), settings, operands)
    if observer and is_compiling():  # without Dynamo, as in `torch.export`
        return serve_compiled(Settings(*settings), Operands(*operands))
    # A checkpoint runs forward twice, perhaps once under a mode, and both must save the same.
    if observer is None or (observer == "mode" and has_saved_tensors_hooks()):
        autocasts = _fallbacks.wants_cuda and is_autocast_enabled()
        key = torch_signature(operands), settings, observer, autocasts
        try:
            run = runners[key]
        except KeyError:
            run = None
        except TypeError:  # an unhashable setting, which is for PyTorch to judge
            run = refuse
        if run is None:
            run = refuse if key[0] is None else prepare(key, Operands(*operands), original)
        try:
            results: Results = run(*operands)
        except Refusal:
            pass
        else:
            return results
    check_storage(operands)
    count_fallback(observer or find_obstacle(*operands) or "arguments")
    return None


def refuse(*operands: object) -> NoReturn:
    raise Refusal


def remember(key: object, run: Kept) -> Kept:
    if len(runners) >= MOST_RUNNERS:
        runners.clear()
    runners[key] = run
    return run


def prepare(key: Any, given: Operands, original: Original | None) -> Run:
    _, settings, observer, _ = key
    how = Settings(*settings)
    check_storage(given)
    try:
        if find_obstacle(*given) in ("device", "dtype"):
            raise Refusal
        require_servable(how, given)
    except Exception as error:
        if how.drop_in or isinstance(error, Refusal):  # any error is for PyTorch to raise
            return remember(key, refuse)
        raise
    try:
        y = usual_output(how, given) or ask_pytorch(how, given, original)
    except Exception:  # not remembered, since it may pass, as a lack of memory does
        return refuse

    def plan(memory_efficient: bool) -> Plan:
        chosen = how._replace(memory_efficient=memory_efficient)
        return make_plan(chosen, given, y, wanted_of(given), observed=observer is not None)

    run = runner_of(plan(False))
    if how.memory_efficient and wanted_of(given):
        run = partial(keep_output_if_safe, how, y.dtype, run, runner_of(plan(True)))
    return remember(key, run)


def keep_output_if_safe(
    how: Settings, dtype: Any, keep_input: Run, keep_output: Run, *operands: Any
) -> Any:
    """Only forward's rstd shows a variance that is too small, so such a call runs twice."""
    given = Operands(*operands)
    check_storage(given)
    if (size := least_size(how, given, dtype, LARGEST_RATIO)) <= 1:
        *_, rstd = results = keep_output(*operands)
        if reaches_size(size, eps_of(how, given.x), rstd):
            return results
    return keep_input(*operands)
