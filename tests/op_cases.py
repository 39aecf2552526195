"""Writes data/op-cases.json: calls with seeded inputs, and PyTorch's results, for the test `torch_ops`.

Run it with PyTorch installed: `python tests/op_cases.py`.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

NAMES = {torch.float32: "f32", torch.int32: "i32", torch.int64: "i64", torch.bool: "bool"}

# Those whose name or arguments are not PyTorch's own.
SPECIAL: dict[str, Callable[..., Any]] = {
    "index": lambda x, indices: x[tuple(indices)],
    "norm": lambda x, axes: torch.linalg.vector_norm(x, dim=axes),
    "pad": F.pad,
    "slice": torch.ops.aten.slice,
    "unfold": torch.Tensor.unfold,
    "upsample_nearest2d": F.interpolate,
    "upsample_bilinear2d": lambda x, size, align: F.interpolate(x, size, mode="bilinear", align_corners=align),
}

LINES: list[str] = []


def encode(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        data = value.flatten().tolist()
        if value.is_floating_point():
            data = [float(f"{x:.9g}") if math.isfinite(x) else str(x) for x in data]
        return {"dtype": NAMES[value.dtype], "shape": list(value.shape), "data": data}
    if isinstance(value, (list, tuple)):
        return [encode(item) for item in value]
    return NAMES[value] if isinstance(value, torch.dtype) else value


def case(op: str, *args: Any, **kwargs: Any) -> None:
    call = {"op": op, "args": encode(args), "kwargs": {name: encode(value) for name, value in kwargs.items()}}
    function = SPECIAL.get(op) or getattr(F, op, None) or getattr(torch, op)
    LINES.append(json.dumps({**call, "result": encode(function(*args, **kwargs))}, separators=(",", ":")))


def floats(*shape: int) -> Any:
    return torch.randint(-48, 48, shape) / 16


def ints(below: int, *shape: int) -> Any:
    return torch.randint(0, below, shape)


def pointwise() -> None:
    for op in ["relu6", "hardsigmoid", "selu", "logsigmoid", "square", "log10", "asin", "acos", "atan"]:
        case(op, torch.tensor([-7.5, -1.0, -0.25, 0.0, 0.5, 1.0, 3.5, 40.0]))
    for decimals in [1, -1]:
        case("round", floats(6) * 11, decimals=decimals)
    for mode in ["floor", "trunc"]:
        case("div", ints(20, 6) - 10, -3, rounding_mode=mode)
        case("div", floats(6), 0.7, rounding_mode=mode)
    for op in ["bitwise_left_shift", "bitwise_right_shift"]:
        case(op, ints(99, 6).int() - 50, ints(8, 6).int())
    case("pow", 2.5, floats(5))
    case("lerp", floats(2, 3), floats(3), 0.3)
    case("glu", floats(2, 4), -1)


def rows() -> None:
    case("norm", floats(2, 3, 2), [0, 2])
    case("normalize", floats(2, 3), dim=1)
    case("sort", floats(3, 4), 0, True)
    case("var", floats(5), False)
    case("cumsum", ints(9, 2, 3), 1, dtype=torch.float32)
    case("group_norm", floats(2, 4, 3), 2, floats(4), floats(4))
    case("batch_norm", floats(2, 3, 2), floats(3), floats(3).abs(), floats(3), floats(3))
    case("batch_norm", floats(2, 3), floats(3), floats(3).abs())
    case("einsum", "bii,bj->ji", floats(2, 3, 3), floats(2, 2))
    q, k, v = floats(1, 4, 2, 2), floats(1, 2, 3, 2), floats(1, 2, 3, 2)
    for mask in [floats(2, 3), torch.tensor([[False] * 3, [True, False, True]])]:
        case("scaled_dot_product_attention", q, k, v, attn_mask=mask, scale=0.3, enable_gqa=True)


def movement() -> None:
    case("roll", floats(2, 5), -7, 1)
    case("movedim", floats(2, 3, 2), 0, -1)
    case("unflatten", floats(2, 6), 1, [-1, 2])
    case("unbind", floats(2, 3), 1)
    case("split", floats(2, 5), [1, 4], 1)
    case("slice", floats(9), 0, -8, 99, 3)
    case("unfold", floats(2, 6), 1, 3, 2)
    case("repeat_interleave", floats(2, 2), 3, 0)
    case("pad", floats(1, 2, 3), [2, 1], "circular")
    case("arange", 9, -2, -3)
    case("linspace", -1.0, 2.0, 7)


def indexing() -> None:
    case("one_hot", ints(4, 3), 4)
    case("index", floats(3, 4, 2), [ints(3, 2, 1), ints(4, 3) - 4])
    case("index_put", floats(3, 2), [torch.tensor([2, 0])], floats(2, 2), False)
    case("index_put", floats(2, 2), [ints(2, 6), ints(2, 6)], floats(6), True)
    case("index_copy", floats(2, 4), 1, torch.tensor([3, 1]), floats(2, 2))
    case("index_add", floats(3, 2), 0, ints(3, 5), floats(5, 2))
    case("scatter", floats(3, 3), 0, ints(3, 4, 2), floats(4, 3), reduce="multiply")
    case("embedding", ints(4, 5), floats(4, 3), max_norm=4.0, norm_type=1.0)


def windows() -> None:
    case("conv1d", floats(2, 5), floats(2, 2, 2), padding="same")
    case("conv2d", floats(1, 2, 4, 5), floats(2, 1, 2, 3), floats(2), stride=[1, 2], padding=1, groups=2)
    case("conv_transpose1d", floats(1, 2, 3), floats(2, 2, 3), floats(2), stride=2, padding=1, output_padding=1)
    case("conv_transpose2d", floats(2, 2, 2), floats(2, 1, 2, 2), stride=2, groups=2, dilation=[1, 2])
    case("max_pool1d", floats(2, 7), 2, stride=2, dilation=2, ceil_mode=True)
    case("max_pool2d", floats(2, 4, 5), 3, stride=2, padding=1, return_indices=True)
    case("avg_pool1d", floats(2, 6), 3, stride=2, padding=1, ceil_mode=True, count_include_pad=False)
    case("adaptive_max_pool2d", floats(1, 5, 4), [3, 2])
    for size in [[4, 10], [5, 3]]:
        case("upsample_nearest2d", floats(1, 1, 2, 5), size)
        for align in [False, True]:
            case("upsample_bilinear2d", floats(1, 1, 2, 5), size, align)


if __name__ == "__main__":
    torch.manual_seed(0)
    for family in [pointwise, rows, movement, indexing, windows]:
        family()
    (Path(__file__).parent / "data/op-cases.json").write_text("[\n" + ",\n".join(LINES) + "\n]\n")
