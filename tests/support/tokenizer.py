"""A byte-level tokenizer, and chat templates with the habits of real ones."""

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


def add_tokenizer(folder, template=TURNS):
    special = ["<s>", "</s>", "<turn>", "<end>"]
    tokens = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(special)
    backend.enable_truncation(5)  # as some published tokenizers have it
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer
