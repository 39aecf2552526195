"""Whole models on the CPU in f32: PyTorch eager, torch.compile and ONNX Runtime.

Needs torch, transformers, timm, onnx and onnxruntime. Name the rows of one model, so that its
cold start is the first compilation of the process.
"""

import os
import tempfile
from functools import partial

import onnxruntime
import torch

from common import Call, arguments, median, once, report

ARGS = arguments(__doc__)


def session(path: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = ARGS.threads
    return onnxruntime.InferenceSession(path, options)


def compare(name: str, calls: dict[str, Call]) -> None:
    if name in ARGS.names:
        for peer, call in calls.items():
            report(name, peer, median(call))


def minilm() -> None:
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel

    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    compiled = torch.compile(model, dynamic=False)
    ort = session(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    for batch, tokens in [(1, 16), (8, 128)]:
        ids = torch.randint(1000, 20000, (batch, tokens))
        feed = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
        calls: dict[str, Call] = {
            "eager": partial(model, **feed),
            "torch.compile": partial(compiled, **feed),
            "onnxruntime": partial(ort.run, None, {name: tensor.numpy() for name, tensor in feed.items()}),
        }
        if batch == 1 and "minilm_cold_start" in ARGS.names:
            report("minilm_cold_start", "torch.compile", once(calls["torch.compile"]))
        compare(f"minilm_{batch}x{tokens}", calls)


def resnet18(folder: str) -> None:
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    image = torch.randn(1, 3, 224, 224)
    torch.onnx.export(model, (image,), f"{folder}/model.onnx", input_names=["image"], dynamo=False)
    calls: dict[str, Call] = {
        "eager": partial(model, image),
        "torch.compile": partial(torch.compile(model, dynamic=False, options={"freezing": True}), image),
        "onnxruntime": partial(session(f"{folder}/model.onnx").run, None, {"image": image.numpy()}),
    }
    if "resnet18_cold_start" in ARGS.names:
        report("resnet18_cold_start", "torch.compile", once(calls["torch.compile"]))
    compare("resnet18", calls)


def main() -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(ARGS.threads)
    with tempfile.TemporaryDirectory() as empty:
        if any(name.endswith("_cold_start") for name in ARGS.names):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
        if any(name.startswith("minilm") for name in ARGS.names):
            minilm()
        if any(name.startswith("resnet18") for name in ARGS.names):
            resnet18(empty)


if __name__ == "__main__":
    main()
