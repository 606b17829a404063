"""Each objective's loss and figures, written plainly on Transformers' model, and rows to take them on."""

import json
import statistics

import numpy as np
import torch
from oracle import AtLeast, load_reference, reference_loss, step_with_loss

from isoshard.commands.task import Task, open_teacher
from isoshard.data.documents import Row
from isoshard.model.hf.folder import ModelFolder
from isoshard.options import JobOptions

LABELS = {"reward": 1, "classify": 3}  # These objectives' models have a scoring head of that many outputs.


def make_task(path, name, beta=None, teacher=None):
    folder, options = (
        ModelFolder.open(path),
        JobOptions(objective=name, beta=beta, teacher=teacher and str(teacher)),
    )
    return Task.of(folder, open_teacher(folder, options), options)


def make_rows(name, documents, vocabulary, seed=0):
    """Deal the documents into rows. Some completions are two documents, and some rewards are equal."""
    random, rows, left = np.random.default_rng(seed), [], list(documents)
    while left:
        size = {"dpo": random.integers(2, 4), "reward": 2, "grpo": random.integers(2, 5)}.get(name, 1)
        own, left = (left + list(documents) * 4)[:size], left[size:]
        completion_of = sorted([*range(min(size, 2)), *random.integers(0, 2, max(size - 2, 0)).tolist()])
        more = {"margin": random.random()} if name == "reward" else {}
        more |= {"label": int(random.integers(3))} if name == "classify" else {}
        if name == "grpo":
            completion_of = list(range(size))
            more["rewards"] = (
                (0.1,) * size if len(rows) % 3 == 1 else tuple(random.normal(size=size).tolist())
            )
            if len(rows) % 2 == 0:
                more["sampler_logprobs"] = [_near_uniform(x, vocabulary, random) for x in own]
        rows.append(Row(len(rows), own, completion_of, **more))
    return rows


def make_starting_logprobs(rows, vocabulary):
    random = np.random.default_rng(1)
    return [[torch.tensor(_near_uniform(x, vocabulary, random)) for x in row.documents] for row in rows]


def _near_uniform(document, vocabulary, random):
    return random.normal(-np.log(vocabulary), 0.3, document.targets)


def logits_of(model, document):
    with AtLeast(model.dtype):
        return model(torch.tensor(document.ids)[None]).logits[0]


def logprobs_of(model, document):
    labels = torch.tensor(document.labels[1:])
    return logits_of(model, document)[:-1].log_softmax(1)[labels != -100, labels[labels != -100]]


def reference_figures(name, model, rows, starting=None, beta=None, teacher=None):
    """Return the loss, with its graph, and the figures."""
    documents = [document for row in rows for document in row.documents]
    if name == "sft":
        return {"loss": reference_loss(model, documents)}
    if name == "distill":
        return {"loss": torch.cat([_divergences(model, teacher, x) for x in documents]).mean()}
    if name == "classify":
        logits, labels = torch.stack([logits_of(model, x) for x in documents]), [row.label for row in rows]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels))
        return {"loss": loss, "accuracy": np.mean(logits.argmax(1).numpy() == labels)}
    if name == "grpo":
        return _grpo(model, rows, starting, beta)
    rewards = torch.zeros(len(rows), 2, dtype=torch.float64)
    for number, row in enumerate(rows):
        for index, (document, side) in enumerate(zip(row.documents, row.completion_of, strict=True)):
            if name == "dpo":
                rewards[number, side] += beta * (logprobs_of(model, document) - starting[number][index]).sum()
            else:
                rewards[number, side] = logits_of(model, document)[0]
    leads, margins = (
        rewards[:, 0] - rewards[:, 1],
        torch.tensor([x.margin for x in rows], dtype=torch.float64),
    )
    loss = (margins - leads).exp().log1p().mean()
    return {"loss": loss, "accuracy": (leads > 0).double().mean().item(), "margin": leads.mean().item()}


def _divergences(model, teacher, document):
    shift = int(model.config.model_type != "bert")
    is_target = torch.tensor(document.labels[shift:]) != -100
    own, taught = (logits_of(x, document)[: len(is_target)][is_target].softmax(1) for x in (model, teacher))
    return (taught.detach() * (taught.detach() / own).log()).sum(1)


def _grpo(model, rows, starting, beta):
    losses, divergences = [], []
    for number, row in enumerate(rows):
        mean, deviation = statistics.mean(row.rewards), statistics.stdev(row.rewards)
        for index, (document, reward) in enumerate(zip(row.documents, row.rewards, strict=True)):
            own, advantage = logprobs_of(model, document), (reward - mean) / (deviation + 1e-4)
            sampled = torch.tensor(row.sampler_logprobs[index]) if row.sampler_logprobs else own.detach()
            q = own.exp() / sampled.exp()
            losses.append(-advantage * (q.clamp(max=1.2) if advantage > 0 else q.clamp(min=0.8)))
            if beta:
                odds = starting[number][index].exp() / own.exp()
                divergences.append(q * (odds - odds.log() - 1))
    figures = {
        "loss": torch.cat(losses).mean(),
        "reward": statistics.mean(sum((x.rewards for x in rows), ())),
    }
    if beta:
        divergence = torch.cat(divergences).mean()
        figures |= {"loss": figures["loss"] + beta * divergence, "kl": divergence.item()}
    return figures


def reference_objective_step(name, path, rows, starting=None, beta=None, teacher=None):
    """As ``ranks.objective_step``: the loss, the gradient norm, every gradient, and the other figures."""
    model = load_reference(path)
    figures = reference_figures(name, model, rows, starting, beta, teacher and load_reference(teacher))
    return *step_with_loss(model, figures.pop("loss")), figures


def write_rows(path, name, count=7, seed=0):
    """Write rows of token ids for an objective. The second group's rewards are equal."""
    random = np.random.default_rng(seed)

    def ids():
        return random.integers(3, 97, random.integers(2, 9)).tolist()

    def row(number):
        if name in ("dpo", "reward"):
            return {"prompt_ids": ids(), "chosen_ids": ids(), "rejected_ids": ids()}
        if name == "grpo":
            rewards = [1, 1, 1] if number == 1 else random.normal(size=3).tolist()
            return {"prompt_ids": ids(), "completion_ids": [ids(), ids(), ids()], "rewards": rewards}
        return {"input_ids": ids()} | ({"label": number % 3} if name == "classify" else {})

    path.write_text("".join(json.dumps(row(number)) + "\n" for number in range(count)))
    return path
