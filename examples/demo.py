"""Teach SmolLM2 what isoshard is, on two ranks, and ask it before and after.

The chats are model-written, and none of them holds the question word for word.
"""

import shlex
import subprocess
import sys
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = Path(__file__).with_name("chats.jsonl")
QUESTION = "What is isoshard?"


def train(out: Path) -> None:
    options = [
        "--layout",
        "tp=2",
        "--device",
        "cpu",
        "--batch-tokens",
        "400",
        "--steps",
        "20",
        "--lr",
        "3e-4",
    ]
    command = ["isoshard", "train", MODEL, str(CHATS), "--out", str(out), *options]
    print(f"$ {shlex.join(command)}", flush=True)
    if status := subprocess.call([sys.executable, "-m", *command]):
        sys.exit(status)


def answer(model: str | Path) -> str:
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    ids = network.generate(**prompt, max_new_tokens=40, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    return " ".join(tokenizer.decode(ids, skip_special_tokens=True).split())


if __name__ == "__main__":
    out = Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
    train(out)
    print(f"\n{QUESTION}\nbefore: {answer(MODEL)}\nafter:  {answer(out / 'model')}")
