"""Writes tiny-llama/: a sharded checkpoint that differs from SmolLM2 wherever a Llama may, and transformers' logits."""

import json
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

FOLDER = Path(__file__).parent / "tiny-llama"
ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def main() -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    config = LlamaConfig(
        vocab_size=48,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=640,
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=False,
        rope_parameters=ROPE,
    )
    model = LlamaForCausalLM(config).eval()
    for name, weight in model.named_parameters():
        weight.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.half().save_pretrained(FOLDER, max_shard_size="40KB")
    (FOLDER / "generation_config.json").unlink()

    tokens = torch.randint(config.vocab_size, (1, 600))
    logits = LlamaForCausalLM.from_pretrained(FOLDER, dtype=torch.float32)(tokens).logits[0]
    after = {count: [round(logit, 5) for logit in logits[count - 1].tolist()] for count in (1, 7, 8, 9, 40, 599, 600)}
    (FOLDER / "logits.json").write_text(json.dumps({"tokens": tokens[0].tolist(), "after": after}) + "\n")


if __name__ == "__main__":
    main()
