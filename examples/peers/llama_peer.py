"""SmolLM2 decoding on llama.cpp: microseconds a token, over 64 tokens from an empty context.

Needs gguf, safetensors, huggingface_hub and torch, and `llama-bench` and `llama-quantize` on the PATH.
The GGUF files are for timing only: they have no tokenizer, and the rotary rows are not permuted.
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from common import arguments, report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TYPES = {"f32": "F32", "bf16": "BF16", "f16": "F16", "int8": "Q8_0", "int4": "Q4_0"}


def write_f32(path: str) -> None:
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        writer.add_tensor(str(names.get_name(name, try_suffixes=(".weight",))), weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(*command: str) -> bytes:
    return subprocess.run(command, check=True, capture_output=True).stdout


def main() -> None:
    args = arguments(__doc__)
    for program in ("llama-bench", "llama-quantize"):
        if not shutil.which(program):
            sys.exit(f"{program} is not on the PATH (conda-forge has llama.cpp)")
    with tempfile.TemporaryDirectory() as folder:
        write_f32(f"{folder}/F32.gguf")
        for name in args.names:
            kind = TYPES[name.removeprefix("smollm2_")]
            path = f"{folder}/{kind}.gguf"
            if kind != "F32":
                run("llama-quantize", f"{folder}/F32.gguf", path, kind)
            options = f"-p 0 -n 64 -r 3 -ngl 0 -t {args.threads} -o json".split()
            [result] = json.loads(run("llama-bench", "-m", path, *options))
            report(name, f"llama.cpp {kind}", statistics.median(result["samples_ns"]) / 64e3)


if __name__ == "__main__":
    main()
