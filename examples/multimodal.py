"""A model with a text head and a dearer image-token head, on two ranks that split each sequence.

Image tokens come in runs, so one rank gets most of them and the other would wait for it.
``isoshard.balance`` evens them out before the heads. The gradients are then checked against one device's.

    python examples/multimodal.py
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import isoshard
from isoshard import collectives

TEXT, IMAGE = 0, 1
WORDS, CODES, HIDDEN, HEADS = 500, 4000, 64, 4
SEQUENCES = [[(TEXT, 70), (IMAGE, 256), (TEXT, 75)], [(TEXT, 20), (IMAGE, 64), (TEXT, 15)]]  # runs of a kind


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS + CODES, HIDDEN)
        self.qkv = nn.Linear(HIDDEN, 3 * HIDDEN)
        image_head = nn.Sequential(nn.Linear(HIDDEN, 4 * HIDDEN), nn.GELU(), nn.Linear(4 * HIDDEN, CODES))
        self.heads = nn.ModuleList([nn.Linear(HIDDEN, WORDS), image_head])

    def forward(self, ids, answers, kinds, context, axis):
        """The summed loss of this rank's share, and how many image tokens were in it."""
        x = self.embedding(ids)
        x = x + context.attend(*self.qkv(x).unflatten(1, (3, HEADS, -1)).unbind(1)).flatten(1)

        plan = isoshard.balance(kinds, axis)
        x, answers = plan.apply(x), plan.apply(answers)
        losses = [
            cross_entropy(head(x[plan.kinds == kind]), answers[plan.kinds == kind], reduction="sum")
            for kind, head in enumerate(self.heads)
        ]
        return sum(losses), int((plan.kinds == IMAGE).sum())


def make_batch():
    """The lengths, and for each token its id, the next token's number within its kind, and that kind."""
    batch = []
    for runs in SEQUENCES:
        kinds = torch.cat([torch.full((length,), kind) for kind, length in runs])
        numbers = torch.where(
            kinds == TEXT, torch.randint(WORDS, kinds.shape), torch.randint(CODES, kinds.shape)
        )
        batch.append(torch.stack([(numbers + WORDS * kinds)[:-1], numbers[1:], kinds[1:]], dim=1))
    return [len(sequence) for sequence in batch], torch.cat(batch)


def step(mesh):
    torch.manual_seed(0)
    model, (lengths, batch) = Model().double(), make_batch()
    context = isoshard.Context(lengths, mesh)
    ids, answers, kinds = context.split(batch).unbind(1)
    loss, images = model(ids, answers, kinds, context, mesh.cp)
    loss = collectives.all_reduce(loss, mesh.cp) / len(batch)
    loss.backward()
    gradients = {
        name: collectives.all_reduce(weight.grad, mesh.cp) for name, weight in model.named_parameters()
    }
    return loss.item(), gradients, (int((kinds == IMAGE).sum()), images)


if __name__ == "__main__":
    ((expected_loss, expected, _),) = isoshard.run(step, "cp=1", device="cpu")
    for rank, (loss, gradients, (before, after)) in enumerate(isoshard.run(step, "cp=2", device="cpu")):
        torch.testing.assert_close((loss, gradients), (expected_loss, expected), rtol=1e-9, atol=1e-12)
        print(f"rank {rank}: {before} image tokens before balancing, {after} after")
    print(f"the loss, {expected_loss:.6f}, and all {len(expected)} gradients equal one device's")
