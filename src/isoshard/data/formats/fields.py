"""Which of a row's fields holds what it teaches. One that would change that is used, or refused by name."""

from collections.abc import Sequence

from isoshard.data.formats.dialects import Fields
from isoshard.errors import InputError

KINDS = "text, messages, prompt and completion, instruction and output, or input_ids"
CHAT_FIELDS = ("messages", "conversations", "conversation")
TOKEN_MASKS = ("completion_mask", "assistant_masks", "assistant_tokens_mask", "loss_mask")
CHAT_SETTINGS = ("system", "tools", "functions", "documents", "chat_template_kwargs")
ALPACA_PROMPT = ("instruction", "input", "context", "history")
OTHER_PROMPTS = ("prompt", "question", "query", "instruction", "input", "context")
PAIR_FIELDS = ("chosen", "rejected", "chosen_ids", "rejected_ids")
GROUP_FIELDS = ("completions", "completion_ids")

_ALPACA = (*ALPACA_PROMPT, "output", "response")
_TEXTS = ("text", "prompt", "system", "instruction", "input", "output", "response")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_VERDICTS = ("label", "kto_tag")
_WEIGHTS = ("weight", "loss_weight", "sample_weight")

# A table's other columns are never read.
FIELDS = frozenset(
    (
        *(*CHAT_FIELDS, *TOKEN_MASKS, *_ALPACA, *_TEXTS, *_MEDIA, *_VERDICTS, *_WEIGHTS),
        *(*CHAT_SETTINGS, *OTHER_PROMPTS, *PAIR_FIELDS, *GROUP_FIELDS),
        *("completion", "prompt_ids", "margin", "rewards", "logprobs", "text_pair"),
        *("input_ids", "labels", "attention_mask", "token_type_ids", "position_ids", "seq_lengths"),
    )
)


def kind_of(fields: Fields) -> str:
    """Return the field that holds what the row teaches."""
    kind = "input_ids" if "input_ids" in fields else _text_kind(fields)
    if kind == "text":  # Labels, weights and images beside a corpus describe it, and do not change it.
        return kind
    for name in _VERDICTS:
        if fields.get(name) in (False, "false", "False"):  # A 0 counts too, as it does for TRL.
            raise InputError(
                f'the row has "{name}": false, which marks a reply to avoid, but it would be learnt; '
                f"keep only the rows whose {name} is true, pass --objective classify to learn the labels, "
                "or remove the field if it means something else"
            )
    require_only_text(fields)
    return kind


def require_only_text(fields: Fields) -> None:
    """Refuse a row that has a weight, images, audio or video."""
    for name in _WEIGHTS:
        if isinstance(fields.get(name), int | float) and fields[name] != 1:
            raise InputError(
                f"the row has a {name} of {fields[name]}, but rows cannot be weighted; "
                "remove the field, and repeat or drop rows instead"
            )
    for name in filter(fields.get, _MEDIA):
        raise InputError(
            f"the row has {name}, but only text can be learnt; remove the field if the text stands alone"
        )


def _text_kind(fields: Fields) -> str:
    for name in filter(fields.__contains__, TOKEN_MASKS):
        raise InputError(f"the row has {name} but no input_ids for it to mask; add them, or remove the field")
    kinds = [kind for kind in (*CHAT_FIELDS, "completion", "text") if kind in fields]
    if "instruction" in fields and (not kinds or fields.keys() & {"output", "response"}):
        kinds = ["instruction", *(kind for kind in kinds if kind != "text")]
    if len(kinds) > 1:
        raise InputError(f"the row has both {kinds[0]} and {kinds[1]}; keep the one to train on")
    if not kinds:
        raise InputError(f"a row needs {KINDS}, but this one has {list(fields)!r:.200}")
    return kinds[0]


def labelled_field(fields: Fields) -> str:
    """Return the field that holds what a row's label is about."""
    if "text_pair" in fields:
        raise InputError("the row has text_pair, but a second segment is not implemented; join it to text")
    require_only_text(fields)
    names = [name for name in ("input_ids", *CHAT_FIELDS, "text") if name in fields]
    if not names:
        raise InputError(
            f"a row needs text, messages or input_ids, and a label, but this one has {list(fields)!r:.200}"
        )
    if len(names) > 1 and names[0] != "input_ids":
        raise InputError(f"the row has both {names[0]} and {names[1]}; keep the one to train on")
    return names[0]


def require_nothing_unused(fields: Fields, kind: str, texts: Sequence[str], is_chat: bool) -> None:
    """Refuse a text field that a row of this ``kind`` does not use, unless it only repeats the ``texts``."""
    used = {kind, *{"completion": ("prompt",), "instruction": _ALPACA}.get(kind, ())}
    used |= {"system"} if is_chat else set()
    names = (*_TEXTS, "context") if kind == "completion" else _TEXTS
    for name in names:
        value = fields.get(name)
        if name in used or not isinstance(value, str) or any(value.strip() in text for text in texts):
            continue
        # Alpaca's own files repeat the row in its text, and its question in its prompt, in other words.
        repeated = {"text": (fields[kind], texts[-1]), "prompt": (fields[kind],)}.get(name)
        if kind == "instruction" and repeated and all(part.strip() in value for part in repeated):
            continue
        remedy = {
            "instruction": "rename it to input",
            "completion": "join it to the prompt",
            "text": "give a prompt and a completion",
        }.get(kind, "make it a message")
        raise InputError(
            f"the row has {name} beside {kind}, where it would go unused; {remedy}, or remove it"
        )
    if kind == "completion" and not is_chat:
        for name in filter(fields.get, ("tools", "functions", "history", "chat_template_kwargs")):
            raise InputError(
                f"the row has {name}, but its prompt and completion are plain text, not a chat; "
                "give messages, or remove the field"
            )
    elif kind != "instruction" and is_chat and isinstance(fields.get("history"), list) and fields["history"]:
        raise InputError(f"the row has history beside {kind}, where it would go unused; make it messages")
