"""Pairs and groups: rows that compare completions of one prompt."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from isoshard.data.documents import IGNORED, Document, Floats, Integers, integers
from isoshard.data.formats.dialects import Fields, string, to_messages
from isoshard.data.formats.fields import ALPACA_PROMPT, CHAT_FIELDS, CHAT_SETTINGS, OTHER_PROMPTS
from isoshard.data.formats.messages import Message, has_reasoning
from isoshard.errors import InputError

SIDES = ("chosen", "rejected")
_ROUNDING = 1e-3  # A sampler's log-probability may be this far above 0.

Form = TypeVar("Form")


class RatedRow(NamedTuple, Generic[Form]):
    """A rated row has completions, each with a rating: its reward, its pair's margin, or its class.

    A completion starts as the fields of a plain row or as tokens, and ends as a list of documents.
    """

    completions: list[Form]
    ratings: list[float]
    sampler_logprobs: list[Floats] | None = None  # Each completion has one for each of its tokens.
    closing_tokens: int = 0  # A cut keeps this many at the end, as BERT's [SEP].


def read_pair(fields: Fields, needs_prompt: bool) -> RatedRow[Fields | Document]:
    margin = _number(fields.get("margin", 0), "margin")
    completions: Sequence[Fields | Document]
    if fields.keys() & {"chosen_ids", "rejected_ids"}:
        completions = _token_pair(fields, needs_prompt)
    else:
        completions = _text_pair(fields, needs_prompt)
    return RatedRow(list(completions), [margin, margin])


def read_group(fields: Fields) -> RatedRow[Fields | Document]:
    name = "completion_ids" if "completion_ids" in fields else "completions"
    given, rewards = _required(fields, name), _required(fields, "rewards")
    if not isinstance(given, list) or len(given) < 2:
        raise InputError(f"{name} must be a list of two or more completions, but is {given!r:.60}")
    if not isinstance(rewards, list) or len(rewards) != len(given):
        raise InputError(
            f"rewards must be a list of a number for each of the {len(given)} completions, "
            f"but is {rewards!r:.60}"
        )
    ratings = [_number(reward, f"reward {number}") for number, reward in enumerate(rewards, start=1)]
    named = {f"completion {number}": one for number, one in enumerate(given, start=1)}
    if name == "completions":
        if fields.get("logprobs"):
            raise InputError(
                "logprobs belong to the sampler's own tokens; give prompt_ids and completion_ids"
            )
        if (prompt := _explicit_prompt(fields)) is None:
            raise InputError("the row has completions but no prompt; add it")
        return RatedRow(list(_plain_rows(fields, prompt, named)), ratings)
    prompt_ids = integers(_required(fields, "prompt_ids"), "prompt_ids")
    if not len(prompt_ids):
        raise InputError("prompt_ids is empty, so nothing would predict a completion's first token")
    documents = [_after(prompt_ids, integers(ids, f"{one} of {name}")) for one, ids in named.items()]
    return RatedRow(list(documents), ratings, _sampler_logprobs(fields.get("logprobs"), documents))


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return how many items the two begin with alike, but leave each of them at least one."""
    most = max(min(len(first), len(second)) - 1, 0)
    return next((index for index in range(most) if first[index] != second[index]), most)


def _token_pair(fields: Fields, needs_prompt: bool) -> list[Document]:
    sides = [integers(_required(fields, f"{side}_ids"), f"{side}_ids") for side in SIDES]
    for side, ids in zip(SIDES, sides, strict=True):
        _require_content(len(ids) > 0, f"{side}_ids")
    if "prompt_ids" in fields:
        prompt = integers(fields["prompt_ids"], "prompt_ids")
    else:
        shared = shared_length(sides[0].tolist(), sides[1].tolist())
        prompt, sides = sides[0][:shared], [ids[shared:] for ids in sides]
    if needs_prompt and not len(prompt):
        raise InputError("the pair has no prompt, so nothing would predict its first tokens; give prompt_ids")
    return [_after(prompt, ids) for ids in sides]


def _after(prompt: Integers, completion: Integers) -> Document:
    return Document(np.append(prompt, completion), np.append(np.full(len(prompt), IGNORED), completion))


def _text_pair(fields: Fields, needs_prompt: bool) -> list[Fields]:
    sides, prompt = {side: _required(fields, side) for side in SIDES}, _explicit_prompt(fields)
    if prompt is None and all(isinstance(text, str) for text in sides.values()):
        chosen, rejected = sides.values()
        shared = shared_length(chosen, rejected)
        shared -= chosen[:shared].endswith(" ")  # A space belongs to the token of the next word.
        rows = _plain_rows(
            fields, {"prompt": chosen[:shared]}, {side: sides[side][shared:] for side in SIDES}
        )
    else:
        chats = [to_messages(value, side, "assistant") for side, value in sides.items()]
        for side, chat in zip(SIDES, chats, strict=True):
            _require_content(any(map(_is_reply, chat)), side)
        if prompt is not None and not all(_repeats(chat, prompt) for chat in chats):
            return _plain_rows(fields, prompt, sides)
        shared = shared_length(*chats)
        rests = {side: chat[shared:] for side, chat in zip(SIDES, chats, strict=True)}
        for side, rest in rests.items():
            _require_content(any(map(_is_reply, rest)), side)
        rows = _plain_rows(fields, {"prompt": chats[0][:shared]}, rests)
    for side, value in sides.items():
        _require_content(not isinstance(value, str) or bool(value.strip()), side)
    if needs_prompt and not shared:
        raise InputError("chosen and rejected do not begin alike, and the row has no prompt; give it one")
    return rows


def _explicit_prompt(fields: Fields) -> Fields | None:
    """Return the fields that hold the prompt, as a plain row would have them."""
    chat = next(filter(fields.__contains__, CHAT_FIELDS), None)
    if chat and not isinstance(fields.get("prompt"), list):
        messages = to_messages(fields[chat], chat, "user")
        # Many sets of pairs also have the whole chosen chat, for supervised training.
        return {"prompt": messages[:-1] if messages[-1]["role"] == "assistant" else messages}
    if "prompt" in fields:
        return {"prompt": fields["prompt"]}
    return _picked(fields, ALPACA_PROMPT) if "instruction" in fields else None


def _repeats(chat: list[Message], prompt: Fields) -> bool:
    """Tell whether a side is a whole chat, with the prompt in it."""
    asked = prompt.get("prompt", prompt.get("instruction"))
    if isinstance(asked, str):
        is_asked = any(one["role"] == "user" and asked.strip() in one["content"] for one in chat)
        return is_asked and chat[0]["role"] != "assistant"
    messages = to_messages(asked, "prompt", "user")
    return len(chat) > len(messages) and chat[: len(messages)] == messages


def _plain_rows(fields: Fields, prompt: Fields, completions: Fields) -> list[Fields]:
    """Return a plain row for each of the named ``completions``. If any is a chat, all are."""
    values = list(completions.values())
    chats = [to_messages(value, name, "assistant") for name, value in completions.items()]
    settings = _picked(fields, CHAT_SETTINGS)
    if "instruction" in prompt:
        texts = [string(value, f"{name}, beside an instruction,") for name, value in completions.items()]
        return [settings | prompt | {"output": text} for text in texts]
    asked = to_messages(prompt["prompt"], "prompt", "user") if prompt["prompt"] != [] else []
    _require_no_other_prompt(fields, [one["content"] for chat in (asked, *chats) for one in chat])
    if all(isinstance(value, str) for value in (prompt["prompt"], *values)):
        return [settings | prompt | {"completion": text} for text in values]
    if not asked:
        return [settings | {"messages": chat} for chat in chats]
    return [settings | {"prompt": asked, "completion": chat} for chat in chats]


def _require_no_other_prompt(fields: Fields, texts: list[str]) -> None:
    for name in OTHER_PROMPTS:
        value = fields.get(name)
        if isinstance(value, str) and not any(value.strip() in text for text in texts):
            raise InputError(f"the row has {name}, which would go unused; put it in prompt, or remove it")


def _sampler_logprobs(given: Any, documents: list[Document]) -> list[Floats] | None:
    if given is None or given == []:
        return None
    if not isinstance(given, list) or len(given) != len(documents):
        raise InputError(
            f"logprobs must have a list for each of the {len(documents)} completions, but is {given!r:.60}"
        )
    found = []
    for number, (values, document) in enumerate(zip(given, documents, strict=True), start=1):
        if not isinstance(values, list) or len(values) != document.targets:
            raise InputError(
                f"completion {number} has {document.targets} tokens, but its logprobs are "
                f"{len(values) if isinstance(values, list) else 'no list of'} numbers"
            )
        name = f"a log-probability of completion {number}"
        found.append(np.array([_number(value, name) for value in values], dtype=np.float64))
        if np.any(found[-1] > _ROUNDING):
            raise InputError(f"{name} is {found[-1].max()}, but none can be above 0")
    return found


def _is_reply(message: Message) -> bool:
    has_content = message["content"].strip() or "tool_calls" in message or has_reasoning(message)
    return message["role"] == "assistant" and bool(has_content)


def _require_content(has_content: bool, name: str) -> None:
    if not has_content:
        raise InputError(f"the reply in {name} is empty, so there is nothing to compare; drop the row")


def _required(fields: Fields, name: str) -> Any:
    if name not in fields:
        raise InputError(f"the row has no {name}, only {list(fields)!r:.200}")
    return fields[name]


def _picked(fields: Fields, names: Sequence[str]) -> Fields:
    return {name: fields[name] for name in names if name in fields}


def _number(value: Any, name: str) -> float:
    if isinstance(value, int | float) and abs(value) < 1e300:  # NaN fails this too.
        return float(value)
    raise InputError(f"{name} must be a finite number, but is {value!r:.60}")
