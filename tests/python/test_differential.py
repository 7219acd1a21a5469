"""Programs that must do after `enable()` and `convert()` what they do on plain PyTorch.

A seeded generator crosses norms, layouts and types with what PyTorch's tools do to a model. A
failure prints its `Case`: add that to PAST_FAULTS to repeat it. To hunt for more, set
NORMKIT_TEST_CASES to a larger number of cases for each tool.
"""

import copy
import dataclasses
import inspect
import io
import itertools
import math
import os
import pickle
import random
from contextlib import nullcontext
from functools import partial

import accelerate
import pytest
import torch
import torch.distributed as dist
from differential import DEVICE, DTYPES, compare, dense, gradient_for, randomize
from loopback import use_loopback
from timm.layers import LayerNorm2d
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.nn.utils import parametrize
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

CASES = int(os.environ.get("NORMKIT_TEST_CASES", "36"))
ROUTES = "enable", "convert", "both"
STAGES = "tracing", "forward", "recomputation", "backward"

#: Large, so that ignoring it shows in 16 bits, and constant rows do not magnify rounding errors.
EPS = 0.1


@dataclasses.dataclass
class Case:
    norm: str
    shape: tuple[int, ...] = (2, 4, 3, 5)
    options: dict = dataclasses.field(default_factory=dict)
    training: bool = True
    layout: str = "contiguous"
    dy_layout: str = "contiguous"
    dtype: torch.dtype = torch.float32
    parameter_dtype: torch.dtype = torch.float32
    autocast: bool = False
    frozen: str | None = None  # "x" or "parameters"
    before_convert: str | None = None  # one of CHANGES
    after_convert: str | None = None
    reverted: bool = False
    switched: tuple[str, ...] = ()  # the STAGES in which enable() and disable() trade places
    tool: str = "backward"

    def __repr__(self):
        default = vars(Case(None))
        given = (
            f"{name}={value!r}" for name, value in vars(self).items() if value != default[name]
        )
        return f"Case({', '.join(given)})"


# Norms. Each is made from the input's shape and its options.


def batch_norm(shape, **options):
    return getattr(nn, f"BatchNorm{max(len(shape) - 2, 1)}d")(shape[1], EPS, **options)


def instance_norm(shape, batched=True, **options):
    shape = shape if batched else (1, *shape)
    return getattr(nn, f"InstanceNorm{len(shape) - 2}d")(shape[1], EPS, **options)


def hand_written(cls):
    """With 2 axes, the weight is one for each head. With none, it is a single number."""
    return lambda shape, axes=1: cls(shape[-axes:] if axes else 1, EPS)


EITHER = True, False
AFFINE = {"affine": EITHER, "bias": EITHER}
TRACKING = {"track_running_stats": EITHER, "momentum": (0.1, 0.0, 1.0, None)}
WEIGHT_AXES = {"axes": (1, 1, 1, 2, 0)}

#: How to make each norm, the ranks of its inputs, and the choices for its options.
NORMS = {
    "LayerNorm": (
        lambda shape, axes=1, eps=EPS, **options: nn.LayerNorm(shape[-axes:], eps, **options),
        (1, 2, 3, 4, 5),
        {"axes": (1, 1, 2, 3), "elementwise_affine": EITHER, "bias": EITHER},
    ),
    "RMSNorm": (
        lambda shape, axes=1, **options: nn.RMSNorm(shape[-axes:], **options),
        (1, 2, 3, 4, 5),
        {"axes": (1, 1, 2, 3), "elementwise_affine": EITHER, "eps": (EPS, None)},
    ),
    "GroupNorm": (
        lambda shape, groups=2, **options: nn.GroupNorm(
            groups if shape[1] % groups == 0 else shape[1], shape[1], EPS, **options
        ),
        (2, 3, 4, 5),
        {"groups": (1, 2, 4), **AFFINE},
    ),
    "BatchNorm": (batch_norm, (2, 3, 4, 5), AFFINE | TRACKING),
    "InstanceNorm": (instance_norm, (3, 4), {"batched": EITHER, **AFFINE, **TRACKING}),
    "LayerNorm2d": (
        lambda shape, **options: LayerNorm2d(shape[1], EPS, **options),
        (4,),
        {"affine": EITHER},
    ),
    "Llama": (hand_written(LlamaRMSNorm), (1, 2, 3, 4), WEIGHT_AXES),
    "Gemma": (hand_written(GemmaRMSNorm), (1, 2, 3, 4), WEIGHT_AXES),
    "T5": (hand_written(T5LayerNorm), (1, 2, 3, 4), WEIGHT_AXES),
}
HAND_WRITTEN = "Llama", "Gemma", "T5"

#: The name of `forward`'s argument, where it is not "input".
KEYWORDS = {
    "RMSNorm": "x",
    "LayerNorm2d": "x",
    "Gemma": "x",
    "Llama": "hidden_states",
    "T5": "hidden_states",
}


# Layouts. Each takes a contiguous tensor, and gives one of the same shape.


def stored_last(x, axis):
    return dense(x.movedim(axis, -1)).movedim(-1, axis) if x.dim() > 1 else x


def every_other_channel(x):
    return stored_last(x.repeat_interleave(2, 1), 1)[:, ::2] if x.dim() > 1 else x


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": partial(stored_last, axis=1),
    "transposed": partial(stored_last, axis=-2),
    "batch last": partial(stored_last, axis=0),
    "every other channel": every_other_channel,
    "every other element": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "second half of each row": lambda x: torch.cat([x, x], -1)[..., x.shape[-1] :],
    "expanded batch": lambda x: x[:1].expand_as(x),
    "expanded row": lambda x: x[..., :1].expand_as(x),
}


# Changes to a model, before or after `convert`. Each returns the model to use from then on.


def copied(make_copy):
    def change(model):
        twin = nn.Sequential(make_copy(model[0]))
        # This spoils the results of a copy that still calls the original.
        model[0].eps = model[0].variance_epsilon = 100.0
        return twin

    return change


def replicate(norm):
    """As DataParallel does, whose own `replicate` needs GPUs."""
    replica = norm._replicate_for_data_parallel()
    for name, parameter in norm._parameters.items():
        setattr(replica, name, None if parameter is None else 2 * parameter)
    return replica


def parametrized(model):
    if model[0].weight is not None:
        parametrize.register_parametrization(model[0], "weight", nn.Hardtanh(0.75, 1.25))
    return model


def hooked(model):
    model[0].register_forward_pre_hook(lambda _, args: tuple(2 * x for x in args))
    model[0].register_forward_hook(lambda _, args, y: -y)
    return model


def with_accelerate_hook(model):
    accelerate.hooks.add_hook_to_module(model[0], accelerate.hooks.AlignDevicesHook(DEVICE))
    return model


CHANGES = {
    "copy": copied(copy.copy),
    "deepcopy": copied(copy.deepcopy),
    "pickle": copied(lambda norm: pickle.loads(pickle.dumps(norm))),
    "replica": copied(replicate),
    "parametrization": parametrized,
    "forward hooks": hooked,
    "accelerate hook": with_accelerate_hook,
    "cpu_offload": lambda model: accelerate.cpu_offload(model, torch.device(DEVICE)),
}


# Tools. Each takes a `Job`, and yields what it computes. The helper collects `.grad` and buffers.


class Job:
    """A case's model and input, in one run."""

    def __init__(self, case, run):
        self.case, self.run = case, run
        x = LAYOUTS[case.layout](torch.randn(case.shape).add(0.5).to(DEVICE, case.dtype))
        self.x = run.tensor("x", x.detach().requires_grad_(case.frozen != "x"))
        norm = NORMS[case.norm][0](case.shape, **case.options).to(DEVICE, case.parameter_dtype)
        norm.train(case.training).requires_grad_(case.frozen != "parameters")
        model = run.module("original", nn.Sequential(randomize(norm)))
        if case.before_convert:
            model = CHANGES[case.before_convert](model)
        model = run.convert(model)
        if case.after_convert:
            model = CHANGES[case.after_convert](model)
        self.model = run.module("model", run.revert(model) if case.reverted else model)

    def reach(self, stage):
        self.run.switch(opposite=stage in self.case.switched)

    def dy(self, y):
        return self.run.tensor("dy", LAYOUTS[self.case.dy_layout](gradient_for(y)))


def backward(job, function=None):
    job.reach("forward")
    y = (function or job.model)(job.x)
    yield "y", y
    job.reach("backward")
    if y.requires_grad:
        y.backward(job.dy(y))


def two_steps(job):
    """The second forward moves the statistics again, and the second backward accumulates."""
    yield from backward(job)
    yield "second step", dict(backward(job))


def without_gradients(job, mode):
    job.reach("forward")
    with mode():
        y = job.model(job.x)
    yield "y", y


def by_keyword(job):
    keyword = KEYWORDS.get(job.case.norm, "input")
    return backward(job, lambda x: job.model[0](**{keyword: x}))


def introspection(job):
    norm = job.model[0]
    yield "class", parametrize.type_before_parametrizations(norm)
    yield "arguments", list(inspect.signature(norm.forward).parameters)
    yield "repr", repr(norm)
    yield "state", list(norm.state_dict())


def checkpointed(
    job, forward_mode=nullcontext, backward_mode=nullcontext, use_reentrant=False, **options
):
    def block(x):
        y = job.model(x)
        if y.requires_grad:
            y.register_hook(lambda _: job.reach("backward"))
        # The product's backward starts the recomputation, so the hook runs between the two.
        return y * torch.ones(())

    job.reach("forward")
    with forward_mode():
        y = checkpoint(block, job.x, use_reentrant=use_reentrant, **options)
    yield "y", y
    job.reach("recomputation")
    dy = job.dy(y)
    with backward_mode():
        y.backward(dy)


def saving_norms():
    def policy(_, operator, *args, **kwargs):
        return "norm" in str(operator) or "rsqrt" in str(operator)

    return create_selective_checkpoint_contexts(policy)


def double_backward(job):
    job.reach("forward")
    y = job.model(job.x)
    (dx,) = torch.autograd.grad(y, job.x, job.dy(y).requires_grad_(), create_graph=True)
    yield "dx", dense(dx)
    job.reach("backward")
    dx.backward(gradient_for(dx))


def vmap(job):
    return backward(job, lambda x: torch.func.vmap(job.model)(torch.stack([x, -x])))


def grad(job):
    def loss(parameters, buffers, x):
        buffers = {name: buffer.clone() for name, buffer in buffers.items()}
        y = torch.func.functional_call(job.model, (parameters, buffers), x)
        return (y * gradient_for(y)).sum(), buffers

    state = dict(job.model.named_parameters()), dict(job.model.named_buffers())
    (gradients, dx), buffers = torch.func.grad(loss, (0, 2), has_aux=True)(*state, job.x)
    yield "gradients", [dense(gradient) for gradient in (dx, *gradients.values())]
    yield "buffers", buffers


def jvp(job):
    y, tangent = torch.func.jvp(job.model, (job.x,), (job.dy(job.x),))
    yield "y", y
    yield "tangent", dense(tangent)


def hessian(job, of):
    def loss(x):
        y = job.model(x)
        return (y.square() * gradient_for(y)).sum()

    # PyTorch's vectorized Hessian of GroupNorm is wrong, and so is no reference.
    of = torch.autograd.functional.hessian if job.run.route == "reference" else of
    yield "hessian", dense(of(loss, job.x))


def transformed(job, transform):
    """Runs what `transform` makes of the model and its input."""
    job.reach("tracing")
    function = transform(job.model, job.x)
    if isinstance(function, nn.Module):
        job.run.module("transformed", function)
    if isinstance(function, torch.fx.GraphModule) and job.case.norm not in HAND_WRITTEN:
        yield "operators", [str(node.target) for node in function.graph.nodes]
    yield from introspection(job)  # the model itself must be left as it was
    yield from backward(job, function)


def exported(model, x):
    return torch.export.export(model, (x,)).module()


def decomposed(model, x):
    return torch.export.export(model, (x,)).run_decompositions().module()


def scripted(model, x):
    return torch.jit.script(model)


def fx_scripted(model, x):
    return torch.jit.script(torch.fx.symbolic_trace(model))


def traced(model, x):
    """Saving fails if the trace holds a call into Python."""
    trace = torch.jit.trace(model, x, check_trace=False)
    torch.jit.save(trace, io.BytesIO())
    return trace


def compiled(model, x):
    torch.compiler.reset()
    function = torch.compile(model, backend="aot_eager", fullgraph=True)
    function(x)
    return function


def compiled_autograd(job):
    torch.compiler.reset()
    job.reach("forward")
    y = job.model(job.x)
    yield "y", y
    job.reach("backward")
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda y, dy: y.backward(dy), backend="aot_eager")(y, job.dy(y))


def fx(job):
    job.reach("tracing")
    graph_module = torch.fx.symbolic_trace(job.model)
    yield "nodes", [f"{node.op} {node.name}" for node in graph_module.graph.nodes]
    yield from backward(job, graph_module)


def mesh():
    if not dist.is_initialized():
        use_loopback()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return dist.init_device_mesh(DEVICE, (1,))


def dtensor(job, placement):
    distribute_module(job.model, mesh())
    return backward(
        job, lambda x: job.model(DTensor.from_local(x, mesh(), [placement])).full_tensor()
    )


def fsdp(job):
    fully_shard(job.model, mesh=mesh())
    return backward(job)


flop_counter = partial(FlopCounterMode, display=False)

TOOLS = {
    "backward": backward,
    "two steps": two_steps,
    "no_grad": partial(without_gradients, mode=torch.no_grad),
    "inference_mode": partial(without_gradients, mode=torch.inference_mode),
    "output changed in place": lambda job: backward(job, lambda x: job.model(x).neg_()),
    "keyword": by_keyword,
    "introspection": introspection,
    "checkpoint": checkpointed,
    "reentrant checkpoint": partial(checkpointed, use_reentrant=True),
    "selective checkpoint": partial(checkpointed, context_fn=saving_norms),
    "checkpoint, function mode forward": partial(checkpointed, forward_mode=BaseTorchFunctionMode),
    "checkpoint, function mode backward": partial(
        checkpointed, backward_mode=BaseTorchFunctionMode
    ),
    "checkpoint, dispatch mode forward": partial(checkpointed, forward_mode=flop_counter),
    "checkpoint, dispatch mode backward": partial(checkpointed, backward_mode=flop_counter),
    "double backward": double_backward,
    "vmap": vmap,
    "grad": grad,
    "jvp": jvp,
    "hessian": partial(hessian, of=lambda loss, x: torch.func.hessian(loss)(x)),
    "vectorized hessian": partial(
        hessian, of=partial(torch.autograd.functional.hessian, vectorize=True)
    ),
    "jit.trace": partial(transformed, transform=traced),
    "jit.script": partial(transformed, transform=scripted),
    "fx": fx,
    "script of fx": partial(transformed, transform=fx_scripted),
    "replicated DTensor": partial(dtensor, placement=Replicate()),
    "sharded DTensor": partial(dtensor, placement=Shard(0)),
    "fully_shard": fsdp,
    "export": partial(transformed, transform=exported),
    "run_decompositions": partial(transformed, transform=decomposed),
    "compile": partial(transformed, transform=compiled),
    "compiled autograd": compiled_autograd,
}

#: The slow tools get this share of the cases.
SHARES = {
    "jit.trace": 1 / 4,
    "jit.script": 1 / 4,
    "script of fx": 1 / 8,
    "replicated DTensor": 1 / 4,
    "sharded DTensor": 1 / 8,
    "fully_shard": 1 / 4,
    "export": 1 / 4,
    "run_decompositions": 1 / 36,
    "compile": 1 / 8,
    "compiled autograd": 1 / 18,
}


@pytest.fixture(scope="module", autouse=True)
def _end_process_group():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def check(case, **options):
    def program(run):
        job = Job(case, run)
        with torch.autocast(DEVICE, enabled=case.autocast):
            yield from TOOLS[case.tool](job)

    # The hand-written norms compute in f32 whatever they are given, and round before the weight.
    rounds_to = (
        (torch.float32, case.dtype, case.parameter_dtype) if case.norm in HAND_WRITTEN else ()
    )
    return compare(program, ROUTES, case, rounds_to=rounds_to, **options)


def draw(rng, norm, tool):
    def sometimes(choices, otherwise=None):
        return rng.choice(list(choices)) if rng.random() < 0.2 else otherwise

    _, ranks, options = NORMS[norm]
    shape = [rng.choice((1, 2, 3, 4, 4, 6)) for _ in range(rng.choice(ranks))]
    if "hessian" in tool:
        shape = [min(size, 3) for size in shape]
    elif rng.random() < 0.2:
        shape[rng.randrange(len(shape))] = rng.choice((0, 35))
    dtype = rng.choice(DTYPES)
    return Case(
        norm=norm,
        shape=tuple(shape),
        options={name: rng.choice(choices) for name, choices in options.items()},
        training=rng.choice(EITHER),
        layout=rng.choice(list(LAYOUTS)),
        dy_layout=rng.choice(list(LAYOUTS)),
        dtype=dtype,
        parameter_dtype=sometimes((torch.float32, *DTYPES), dtype),
        autocast=sometimes([True], False),
        frozen=sometimes(("x", "parameters")),
        before_convert=sometimes(CHANGES),
        after_convert=sometimes(CHANGES),
        reverted=sometimes(EITHER, False),
        switched=tuple(stage for stage in STAGES if rng.random() < 0.2),
        tool=tool,
    )


@pytest.mark.parametrize("tool", TOOLS)
def test_generated_cases(tool):
    rng = random.Random(tool)
    # PyTorch raises for many a vectorized Hessian of GroupNorm, where a converted one has no need.
    known = [norm for norm in NORMS if (norm, tool) != ("GroupNorm", "vectorized hessian")]
    norms = itertools.islice(itertools.cycle(known), math.ceil(CASES * SHARES.get(tool, 1)))
    errors = [check(draw(rng, norm, tool))["pytorch"].error for norm in norms]
    assert None in errors, f"PyTorch refused every case, so no value was compared: {errors}"


PAST_FAULTS = [
    Case("InstanceNorm", layout="channels last"),
    Case("InstanceNorm", switched=("forward", "backward"), tool="compile"),
    Case("InstanceNorm", tool="replicated DTensor"),
    Case("InstanceNorm", (2, 2, 3), tool="vectorized hessian"),
    Case("BatchNorm", layout="every other channel"),
    Case("BatchNorm", options={"momentum": None}, tool="checkpoint"),
    Case("BatchNorm", (1, 6, 3, 3, 4), layout="channels last", tool="double backward"),
    Case("RMSNorm", tool="run_decompositions"),
    Case("InstanceNorm", tool="run_decompositions"),
    Case("RMSNorm", switched=("recomputation", "backward"), tool="checkpoint"),
    Case("RMSNorm", dtype=torch.bfloat16, parameter_dtype=torch.bfloat16, tool="jvp"),
    Case("Llama", options={"axes": 2}),
    Case("Llama", options={"axes": 0}),
    Case("Llama", layout="transposed"),
    Case("Gemma", tool="keyword"),
    Case("LayerNorm", after_convert="cpu_offload", reverted=True, tool="no_grad"),
    Case("LayerNorm", tool="checkpoint, function mode forward"),
    Case("LayerNorm", tool="checkpoint, dispatch mode backward"),
    Case("LayerNorm", tool="script of fx"),
]


@pytest.mark.parametrize("case", PAST_FAULTS, ids=repr)
def test_past_faults(case):
    assert check(case)["pytorch"].error is None


@pytest.mark.parametrize(
    "case",
    [
        # PyTorch's backward reads this dy as if it were contiguous.
        Case("InstanceNorm", (1, 4, 3, 5), layout="channels last", dy_layout="channels last"),
        Case("InstanceNorm", (1, 4, 3, 5), dy_layout="channels last"),
    ],
    ids=repr,
)
def test_right_where_pytorch_is_wrong(case):
    assert check(case, pytorch_is_wrong=True)["pytorch"].error is None


def assert_served(case):
    """Leaving every call to PyTorch would pass all the other tests."""
    runs = check(case)
    assert runs["pytorch"].error is None
    for route in ("convert", "both") if case.norm in HAND_WRITTEN else ROUTES:
        assert runs[route].calls, f"the route {route!r} never reached normkit in {case}"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("norm", NORMS)
def test_plain_calls_reach_normkit(norm, dtype):
    for training, tool in itertools.product(EITHER, ("backward", "no_grad", "inference_mode")):
        assert_served(Case(norm, training=training, dtype=dtype, parameter_dtype=dtype, tool=tool))


@pytest.mark.parametrize("when", ["before_convert", "after_convert"])
@pytest.mark.parametrize("change", CHANGES)
def test_changed_models_reach_normkit(change, when):
    for norm in NORMS:
        assert_served(Case(norm, **{when: change}))
