"""Online reinforcement learning on two CPU ranks: DistilGPT-2 learns to finish reviews with praise.

Each rank samples some of the prompts with Transformers, and all of them take the GRPO step together.
"""

import re

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import isoshard

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The food was", "The movie was", "Our hotel is", "This book is"]
PRAISE = {"good", "great", "amazing", "wonderful", "excellent", "beautiful", "delicious", "perfect", "best"}
PRAISE |= {"fantastic", "awesome", "nice", "fun", "lovely", "brilliant", "incredible", "interesting"}
GROUP_SIZE, NEW_TOKENS = 8, 6


def praise(text):
    return len(PRAISE & set(re.findall(r"[a-z]+", text.lower())))


def sample(sampler, tokenizer, prompt):
    """Return a group of documents, whose targets are what the sampler wrote, through any end token."""
    asked, end = tokenizer(prompt, return_tensors="pt"), tokenizer.eos_token_id
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": NEW_TOKENS, "pad_token_id": end}
    start, group = asked["input_ids"].shape[1], []
    for ids in sampler.generate(**asked, **settings, num_return_sequences=GROUP_SIZE).tolist():
        ids = ids[: ids.index(end, start) + 1] if end in ids[start:] else ids
        group.append(isoshard.Document(ids, [-100] * start + ids[start:]))
    return group


def grpo_loss(rewards, targets):
    """``rewards`` is (groups, completions), and ``targets`` counts the step's sampled tokens.

    The samples come from the very weights that are trained, so each ratio is 1 and needs no clipping.
    """
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)

    def loss(number, logprobs):
        return -sum(a * x.sum() for a, x in zip(advantages[number], logprobs, strict=True)) / targets

    return loss


def train(mesh, name=MODEL, score=praise, steps=20, lr=5e-5):
    """Return each step's mean reward."""
    model = isoshard.Model(name, mesh, precision="fp32")
    optimizer = isoshard.Optimizer(model, lr=lr)
    tokenizer = AutoTokenizer.from_pretrained(name)
    sampler = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    torch.manual_seed(mesh.rank)
    history = []
    for step in range(1, steps + 1):
        own = [sample(sampler, tokenizer, prompt) for prompt in PROMPTS[mesh.rank :: mesh.size]]
        groups = [group for share in mesh.job.gather_objects(own) for group in share]
        written = [[tokenizer.decode(x.labels[x.labels != -100]) for x in group] for group in groups]
        rewards = torch.tensor([[float(score(text)) for text in texts] for texts in written])
        targets = sum(document.targets for group in groups for document in group)

        model.backward(groups, loss=grpo_loss(rewards, targets), dropout=False)
        optimizer.step()
        for weight_name, weight in model.weights():
            sampler.get_parameter(weight_name).data.copy_(weight)

        history.append(rewards.mean().item())
        if mesh.rank == 0:
            print(f"step {step:2}  reward {history[-1]:.2f}  {PROMPTS[0] + written[0][0]!r}", flush=True)
    return history


if __name__ == "__main__":
    isoshard.run(train, "dp=2", device="cpu")
