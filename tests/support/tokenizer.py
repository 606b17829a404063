"""A byte-level tokenizer, and chat templates with the habits of real ones."""

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

VOCABULARY = 260

# Marks each turn, and adds the start token that the tokenizer adds too.
TURNS = (
    "<s>{% for m in messages %}<turn>{{ m.role }}\n{{ m.content | trim }}"
    "{% for call in m.tool_calls or [] %}[call {{ call.name }}]{% endfor %}<end>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant{{ '\\n' }}{% endif %}"
)
# Has no generation prompt, and moves the system prompt into the last user turn.
BRACKETS = (
    "<s>{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[Q] "
    "{% if messages[0].role == 'system' and loop.revindex <= 2 %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }} [A]{% else %}{{ m.content }} </s>{% endif %}{% endfor %}"
)
# Drops the reasoning of all replies but the last, and gives that one an empty block if it has none.
REASONING = (
    "{% for m in messages %}<turn>{{ m.role }}{{ '\\n' }}{% if m.role == 'assistant' and loop.last %}"
    "({{ m.content.split(')')[0][1:] if ')' in m.content }}){% endif %}"
    "{{ m.content.split(')')[-1] }}<end>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant{{ '\\n' }}{% endif %}"
)


def make_tokenizer(template=TURNS, special=(), merges=(), eos_token="</s>"):
    """Each byte is a token. ``special`` tokens and the results of ``merges`` come after the first 260."""
    first = ["<s>", "</s>", "<turn>", "<end>"]
    tokens = [*first, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, list(merges)))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens([*first, *special])
    backend.enable_truncation(5)  # as some published tokenizers have it
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token=eos_token,
        pad_token="</s>",
        chat_template=template,
    )


def add_tokenizer(folder, template=TURNS, **options):
    tokenizer = make_tokenizer(template, **options)
    tokenizer.save_pretrained(folder)
    return tokenizer


def target_runs(document):
    """Returns the start and the end of each run of targets."""
    is_target = np.concatenate([[False, False], document.labels[1:] != -100, [False]])
    return np.flatnonzero(np.diff(is_target)).reshape(-1, 2).tolist()


def simple_template(turn="{{ m.content }}", end="<end>", prefill="", before=""):
    """Returns a template of simple turns, in which any of the parts can be replaced."""
    return (
        before + "{% for m in messages %}<turn>{{ m.role }}:" + turn + end + "{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant:" + prefill + "{% endif %}"
    )


CALLS = simple_template(
    "{{ m.content }}{% for c in m.tool_calls or [] %}@{{ c.function.name }}"
    "{{ c.function.arguments | tojson }}{% endfor %}",
    before="{% for t in tools or [] %}{{ t | tojson }}{% endfor %}",
)
