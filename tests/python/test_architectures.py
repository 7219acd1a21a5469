"""After convert, the norms of today's architectures reach normkit, with the same results."""

import copy
import re
from collections import Counter

import pytest
import torch
from architectures import ARCHITECTURES
from differential import gradient_for

from normkit.torch import call_counts, convert

#: Norms that are none of normkit's formulas.
OTHER_FORMULAS = {"GlobalResponseNorm"}


def is_norm(module):
    """By its name, of which normkit knows nothing. One that holds another counts as that one."""
    pattern = r"(Norm|_norm)(Gated|Act|Activation|1P|1)?(\dd)?$"
    named = [each for each in module.modules() if re.search(pattern, type(each).__name__)]
    return named == [module]


def watch(model):
    """Counts the calls of each class of norm, by whether they reach normkit."""

    def before(*_):
        starts.append(sum(call_counts().values()))

    def after(module, *_):
        calls[type(module).__name__, sum(call_counts().values()) > starts.pop()] += 1

    calls, starts = Counter(), []
    for module in filter(is_norm, model.modules()):
        module.register_forward_pre_hook(before)
        module.register_forward_hook(after)
    return calls


def results_of(model, inputs, dtype):
    """The output, and all the gradients as one vector."""
    torch.manual_seed(1)
    y = model(**{name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()})
    y = y if torch.is_tensor(y) else y[0]
    y.backward(gradient_for(y))
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return y.detach(), torch.cat(gradients)


def distance(a, b):
    return ((a.double() - b.double()).norm() / b.double().norm()).item()


def cast(model, dtype):
    return torch.nn.Module.to(copy.deepcopy(model), dtype)


def test_there_are_enough():
    assert len(ARCHITECTURES) >= 40


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_its_norms_are_served_with_the_same_results(name):
    torch.manual_seed(0)
    model, inputs = ARCHITECTURES[name]()
    for norm in filter(is_norm, model.eval().modules()):  # new weights of 1 would hide a mistake
        for tensor in filter(torch.is_floating_point, norm.state_dict().values()):
            tensor.add_(torch.rand_like(tensor) / 4)
    wide = results_of(copy.deepcopy(model), inputs, torch.float32)
    narrow = results_of(cast(model, torch.bfloat16), inputs, torch.bfloat16)
    for dtype, originals in ((torch.float32, wide), (torch.bfloat16, narrow)):
        calls = watch(converted := convert(cast(model, dtype)))
        results = results_of(converted, inputs, dtype)
        assert calls
        assert {cls for cls, is_served in calls if not is_served} <= OTHER_FORMULAS
        for ours, theirs, exact in zip(results, originals, wide, strict=True):
            assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
            # In 16 bits most of either error is from the other layers, and so is partly chance.
            assert distance(ours, exact) <= max(1e-5, 2 * distance(theirs, exact))
