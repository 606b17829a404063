"""What isoshard's commands do, with Transformers in one process. ``commands/whole.py`` starts it.

It syncs and checksums nothing, and takes a chat's last reply for its targets.
"""

import json
import sys
from pathlib import Path

import torch
import transformers


def tokenise(name, file):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chats = [json.loads(line)["messages"] for line in Path(file).read_text().splitlines()]
    wholes = tokenizer.apply_chat_template(chats)["input_ids"]
    prompts = tokenizer.apply_chat_template([chat[:-1] for chat in chats], add_generation_prompt=True)
    return [(ids, len(prompt)) for ids, prompt in zip(wholes, prompts["input_ids"], strict=True)]


def _losses(model, documents):
    """One chat at a time, which on a CPU is faster than padding them."""
    targets = sum(len(ids) - start for ids, start in documents)
    for ids, start in documents:
        labels = torch.tensor([[-100] * start + ids[start:]])
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(torch.tensor([ids]), labels=labels, num_items_in_batch=targets, use_cache=False).loss
        yield loss


@torch.inference_mode()
def evaluate(name, file):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    print(sum(_losses(model, tokenise(name, file))))


def train(name, file, out):
    checkpoint = Path(out) / "checkpoint"
    source = checkpoint if checkpoint.exists() else name
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, weight_decay=0, fused=True)
    if checkpoint.exists():
        optimizer.load_state_dict(torch.load(checkpoint / "optimizer.pt"))
    for loss in _losses(model, tokenise(name, file)):
        loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    model.save_pretrained(checkpoint)
    torch.save(optimizer.state_dict(), checkpoint / "optimizer.pt")
    model.bfloat16().save_pretrained(Path(out) / "model")


def export(run, out):
    model = transformers.AutoModelForCausalLM.from_pretrained(Path(run) / "checkpoint", dtype=torch.bfloat16)
    model.save_pretrained(out)


if __name__ == "__main__":
    {"tokenise": tokenise, "eval": evaluate, "train": train, "export": export}[sys.argv[1]](*sys.argv[2:])
