"""The normalization cases that the onnx package ships."""

from pathlib import Path

import onnx
import pytest
from numpy.testing import assert_allclose
from onnx.backend.test.loader import load_model_tests

import normkit

PREFIXES = (
    "test_layer_normalization",
    "test_rms_normalization",
    "test_group_normalization",
    "test_instancenorm",
    "test_batchnorm",
)
CASES = [
    case
    for case in load_model_tests(kind="node")
    if case.name.startswith(PREFIXES) and "expanded" not in case.name
]


def run(
    operator, x, scale, *rest, axis=-1, epsilon=1e-5, momentum=0.9, training_mode=0, num_groups=0
):
    axes = tuple(range(axis % x.ndim, x.ndim))
    if operator == "LayerNormalization":
        y, *statistics = normkit.layer_norm(
            x, scale, *rest, axis=axes, eps=epsilon, return_stats=True
        )
        return [y, *(each.reshape(each.shape + (1,) * len(axes)) for each in statistics)]
    if operator == "RMSNormalization":
        return [normkit.rms_norm(x, scale, axis=axes, eps=epsilon)]
    if operator == "GroupNormalization":
        return [normkit.group_norm(x, num_groups, scale, *rest, eps=epsilon)]
    if operator == "InstanceNormalization":
        return [normkit.instance_norm(x, scale, *rest, eps=epsilon)]
    bias, mean, var = (each.copy() for each in rest)
    y = normkit.batch_norm(
        x,
        scale,
        bias,
        running_mean=mean,
        running_var=var,
        training=bool(training_mode),
        momentum=1 - momentum,
        unbiased=False,
        eps=epsilon,
    )
    return [y, mean, var] if training_mode else [y]


def load(case, kind):
    paths = sorted(Path(case.model_dir, "test_data_set_0").glob(f"{kind}_*.pb"))
    return [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]


def test_all_cases_are_found():
    assert len(CASES) == 46


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case):
    (node,) = onnx.load(Path(case.model_dir, "model.onnx")).graph.node
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    results = run(node.op_type, *load(case, "input"), **attributes)
    for actual, expected in zip(results, load(case, "output"), strict=True):
        assert_allclose(actual, expected, rtol=case.rtol, atol=case.atol, strict=True)
