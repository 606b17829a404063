"""Context parallelism for a Transformers decoder outside isoshard's families: a small random OLMo 2.

python examples/stock_model.py
"""

import torch
from transformers import AutoModelForCausalLM, Olmo2Config

import isoshard

CONFIG = Olmo2Config(
    vocab_size=101,
    hidden_size=48,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=6,
    eos_token_id=0,
)
DOCUMENTS = [isoshard.Document(torch.arange(length) * 7 % 101) for length in (300, 41)]


def step(mesh):
    torch.manual_seed(0)  # the same weights on every rank; a real model comes from from_pretrained
    model = AutoModelForCausalLM.from_config(CONFIG).to(mesh.device)
    loss = isoshard.ContextParallel(model, mesh).backward(DOCUMENTS)
    # A training loop would step any PyTorch optimizer here.
    return loss, {name: weight.grad for name, weight in model.named_parameters()}


if __name__ == "__main__":
    verdict = isoshard.verify(step, "cp=2", device="cpu")
    print(verdict)
    assert verdict.passed
