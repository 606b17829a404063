"""A model of our own from isoshard's layers: checked on a line, a grid and a ring, and then trained.

python examples/custom_model.py
"""

import torch
from torch import nn

import isoshard

VOCABULARY, HIDDEN, UNITS = 101, 48, 100
DOCUMENTS = [isoshard.Document(torch.arange(length) * 7 % VOCABULARY) for length in (61, 20, 9)]


class ParallelBlocks(nn.Module):
    """Attention and a squared-ReLU MLP side by side, which none of the built-in families has."""

    def __init__(self, layers: isoshard.Layers):
        super().__init__()
        self.embedding = layers.embedding("embedding")
        self.norm = layers.norm("norm")
        self.attention = layers.attention("attention", heads=6, head_size=8, kv_heads=2, prepare=by_position)
        self.up, self.down = layers.linear_in("up", UNITS), layers.linear_out("down", UNITS)
        self.dropout = layers.dropout("dropout", 0.1)
        self.head = layers.head("head", tied=self.embedding)

    def forward(self, tokens):
        x = self.embedding(tokens)
        normed = self.norm(x, tokens)
        mlp = self.down(self.up(normed, tokens).relu().square(), tokens)
        return self.head(x + self.dropout(self.attention(normed, tokens) + mlp, tokens), tokens)


def by_position(q, k, positions):
    return q * positions.add(2).log()[:, None, None], k


def make(mesh, precision="auto"):
    return isoshard.CustomModel(
        ParallelBlocks, mesh, vocabulary=VOCABULARY, hidden=HIDDEN, precision=precision
    )


def step(mesh):
    model = make(mesh, "fp64")
    return model.backward(DOCUMENTS), model.gradients()


def train(mesh):
    model = make(mesh)
    optimizer = isoshard.Optimizer(model, lr=0.01)
    for _ in range(40):
        model.backward(DOCUMENTS)
        optimizer.step()
    return model.evaluate(DOCUMENTS)


if __name__ == "__main__":
    for layout in ("tp=3", "tp=2x2", "cp=3"):
        verdict = isoshard.verify(step, layout, device="cpu")
        print(verdict)
        assert verdict.passed
    print(f"loss after training: {isoshard.run(train, 'dp=1', device='cpu')[0]:.3f}")
