"""ONNX Runtime as a contestant. It has only forward, in f32 and f16, on channels-first tensors."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

from .contestants import Contestant, repeat
from .workloads import EPS, Case

TYPES = {torch.float32: TensorProto.FLOAT, torch.float16: TensorProto.FLOAT16}


def make_model(case: Case) -> bytes:
    work, dtype = case.workload, TYPES[case.dtype]
    constants, outputs = {"weight": case.weight, "bias": case.bias}, ["y"]
    options: dict[str, int] = {}
    if work.norm == "rms":
        del constants["bias"]
    elif work.norm == "group":
        options["num_groups"] = work.groups
    elif work.norm == "batch":
        mean, var = case.running_statistics()
        constants |= {"mean": mean.to(case.dtype), "var": var.to(case.dtype)}
        options["training_mode"] = int(not work.inference)
        outputs += [] if work.inference else ["new_mean", "new_var"]
    operator = ("RMS" if work.norm == "rms" else work.norm.title()) + "Normalization"
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *constants], outputs, epsilon=EPS, **options)],  # type: ignore[arg-type]
        operator,
        [helper.make_tensor_value_info("x", dtype, work.shape)],
        [helper.make_tensor_value_info("y", dtype, work.shape)],
        [numpy_helper.from_array(tensor.numpy(), name) for name, tensor in constants.items()],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 23)])
    return bytes(model.SerializeToString())


def contestant(case: Case) -> Contestant | None:
    work = case.workload
    if case.backward or case.dtype not in TYPES or work.channels_last or work.over_channels:
        return None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(make_model(case), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, TYPES[case.dtype], work.shape, case.x.data_ptr())
    binding.bind_output("y", "cpu", 0, TYPES[case.dtype], work.shape, case.out.data_ptr())

    def results() -> list[torch.Tensor]:
        case.out.fill_(torch.nan)
        session.run_with_iobinding(binding)
        return [case.out]

    return Contestant(repeat(lambda: session.run_with_iobinding(binding)), results)


@contextmanager
def alone() -> Iterator[None]:
    """It has threads of its own. They, and the others', spin for a while before they sleep."""
    time.sleep(0.02)
    yield
    time.sleep(0.06)
