"""Runs a program with and without normkit, and compares all that its user could see.

A program is a function of a `Run`. It takes its tensors and modules through the run, and yields
pairs of a name and a result. It runs once on PyTorch, once on each of normkit's routes, and once
on PyTorch with contiguous f64 copies of the same values, which is the reference for accuracy.
"""

import copy
import math
import os
import warnings

import torch
from torch.distributed.tensor import DTensor
from torch.utils._pytree import keystr, tree_leaves_with_path

import normkit.torch

#: With "cuda", the programs' tensors and modules lie on a GPU.
DEVICE = os.environ.get("NORMKIT_TEST_DEVICE", "cpu")
DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.float16

#: The error that is always allowed, as a fraction of the largest value, or of 1 if that is more.
#: Wide types get the 32 roundings of docs/numerics.md. 16-bit types compute in f32, and get two.
BOUNDS = {
    torch.float64: 2 * 32 * 2.0**-53,  # twice, as the reference is no better than the result
    torch.float32: 32 * 2.0**-24,
    torch.bfloat16: 2 * 2.0**-8,
    torch.float16: 2 * 2.0**-11,
}

#: Equally good methods round differently, so one's error can be a few times the other's.
TIMES_PYTORCHS_ERROR = 3


class Run:
    """One run of a program.

    `route` is "reference", "pytorch", "enable", "convert", "both" (of those two), or "own", for
    which the program calls normkit's modules or functions by name.
    """

    def __init__(self, program, route):
        self.route = route
        self.results = {}
        self.error = None
        self._watched = {}
        calls_before = sum(normkit.torch.call_counts().values())
        torch.manual_seed(0)
        try:
            self.switch(opposite=False)
            with warnings.catch_warnings(action="ignore"):
                for name, result in program(self):
                    self._record(name, result)
        except Exception as error:
            self.error = error
        finally:
            normkit.torch.disable()
        self.calls = sum(normkit.torch.call_counts().values()) - calls_before
        for name, watched in self._watched.items():
            self._record(name, state_of(watched))

    def switch(self, opposite):
        """Enables or disables normkit as the route says, or the other way round."""
        if self.route in ("reference", "pytorch"):
            return
        if (self.route in ("enable", "both")) != opposite:
            normkit.torch.enable()
        else:
            normkit.torch.disable()

    def convert(self, model):
        return normkit.torch.convert(model) if self.route in ("convert", "both") else model

    def revert(self, model):
        return normkit.torch.revert(model) if self.route in ("convert", "both") else model

    def tensor(self, name, tensor):
        """This run's copy of a tensor. Its values and gradient are compared at the end."""
        if self.route == "reference":
            own = dense(tensor).double().requires_grad_(tensor.requires_grad)
        else:
            own = copy.deepcopy(tensor)  # unlike clone, it keeps gaps and overlaps
        self._watched[name] = own
        return own

    def module(self, name, module):
        """Adopts a new module. Its buffers and gradients are compared at the end."""
        self._watched[name] = module.double() if self.route == "reference" else module
        return module

    def _record(self, name, result):
        for path, leaf in tree_leaves_with_path(result):
            key = name + keystr(path)
            if isinstance(leaf, torch.Tensor):
                self.results[key] = describe(leaf), values_of(leaf)
            else:
                self.results[key] = leaf, None


def dense(tensor):
    """A copy without a layout of its own, for results whose strides are not promised."""
    if tensor is None:
        return None
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def state_of(watched):
    if isinstance(watched, torch.Tensor):
        return {"value": watched, "grad": dense(watched.grad)}
    gradients = {f"{name}.grad": dense(p.grad) for name, p in watched.named_parameters()}
    return gradients | dict(watched.named_buffers())


def describe(tensor):
    return {
        "class": type(tensor),
        "shape": tuple(tensor.shape),
        "strides": tensor.stride() if tensor.numel() else "of no element",
        "dtype": tensor.dtype,
        "requires_grad": tensor.requires_grad,
    }


def values_of(tensor):
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return whole.detach().to("cpu", torch.float64, copy=True)


def gradient_for(y):
    """Scattered values that every type holds exactly, so that all runs get the same dy."""
    integers = torch.arange(3, 3 + y.numel(), device=y.device) ** 2 * 37 % 251 - 125
    return (integers / 64).to(y.dtype).view(y.shape)


def randomize(module):
    """Moves parameters and statistics off 0 and 1, which would hide a missing term."""
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return module


def distance(a, b):
    """Elementwise. A NaN is at no distance from another, and infinitely far from any number."""
    same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def largest_finite(tensor):
    return max(tensor[tensor.isfinite()].abs().tolist(), default=0.0)


def check_values(name, ours, theirs, exact, bound):
    """`theirs` is PyTorch's result, or None if that is no excuse."""
    errors = distance(ours, exact)
    errors[exact.isnan() & ours.isfinite()] = 0  # PyTorch makes NaN of a statistic of no values
    allowed = bound * max(largest_finite(exact), 1.0)
    if theirs is not None:
        allowed = max(allowed, TIMES_PYTORCHS_ERROR * largest_finite(distance(theirs, exact)))
        errors[distance(ours, theirs) == 0] = 0  # an overflow or a NaN that PyTorch has too
    assert (errors <= allowed).all(), f"{name} is off by {errors.max():.3g}, over {allowed:.3g}"


def check_run(ours, theirs, reference, rounds_to=(), rstd=1, pytorch_is_wrong=False):
    if type(ours.error) is not type(theirs.error):
        message = f"normkit raised {ours.error!r}, and PyTorch {theirs.error!r}"
        raise AssertionError(message) from ours.error
    if ours.error and ours.route == "own":
        return  # normkit's own modules refuse a batch before they count it
    names, expected_names = list(ours.results), list(theirs.results)
    assert names == expected_names, f"the results are {names}, not {expected_names}"
    for name, (facts, values) in ours.results.items():
        expected_facts, expected_values = theirs.results[name]
        assert facts == expected_facts, f"{name} is {facts}, not {expected_facts}"
        if values is None:
            continue
        # An f64 run may get further than one whose types PyTorch refuses, or less far.
        comparable = type(reference.error) is type(theirs.error) and name in reference.results
        exact = reference.results[name][1] if comparable else expected_values
        bound = max(BOUNDS.get(dtype, 0) for dtype in (facts["dtype"], *rounds_to))
        bound *= max(rstd, 1) if name.endswith("['grad']") else 1
        check_values(name, values, None if pytorch_is_wrong else expected_values, exact, bound)


def compare(program, routes, description, **allowances):
    """Asserts that each route does what PyTorch does, and returns the runs by route.

    Exception types, classes, shapes, strides and dtypes must be equal. Values must be within the
    bound of their type or, unless `pytorch_is_wrong`, about as near the reference as PyTorch's.
    `rounds_to` has the types that the program itself rounds to on the way to a wider result.
    The bound on an argument's gradient grows with the largest `rstd`: that is so for any dx, and
    for PyTorch's dweight, which is the reference.
    """
    runs = {route: Run(program, route) for route in ("reference", "pytorch", *routes)}
    for route in routes:
        try:
            check_run(runs[route], runs["pytorch"], runs["reference"], **allowances)
        except AssertionError as failure:
            failure.add_note(f"by the route {route!r}, in {description}")
            raise
    return runs
