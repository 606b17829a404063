"""The ways in which people write a chat, brought to the one that chat templates take."""

import json
from typing import Any

from isoshard.data.formats.messages import Chat, Message, function_of, reasoning_of
from isoshard.errors import InputError

Fields = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")

# Each of these is 1 on a reply that is learnt, and 0 on one that is not.
_WEIGHTS, _SWITCHES = ("weight", "loss_weight"), ("loss", "loss_mask", "train", "training")
_PARTIAL_MASKS = ("train_detail", "training_detail")

# These arguments of ``apply_chat_template`` decide how it renders, which the rule for chats fixes.
_RESERVED_ARGUMENTS = (
    *("conversation", "conversations", "messages", "chat_template", "tokenize", "add_generation_prompt"),
    *("continue_final_message", "return_assistant_tokens_mask"),
)


def present(fields: Fields) -> Fields:
    """Drop the nulls, with which a table fills the columns that a row lacks."""
    return {name: value for name, value in fields.items() if value is not None}


def string(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(
            f"{name} must be a string, but is {'missing' if value is None else repr(value)[:60]}"
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} holds half of a surrogate pair, {value[error.start]!a}") from None
    return value


def decoded(value: Any, name: str) -> Any:
    """Return ``value``, or what it holds if it is JSON inside a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None


def to_chat(fields: Fields, kind: str) -> Chat:
    """Return the chat of a row. ``kind`` is the field that holds it, or its last part."""
    prompt: list[Fields] = []
    if kind == "instruction":
        turns = _alpaca(fields)
    elif kind == "completion":
        prompt, turns = _turns_or_text(fields, "prompt", "user"), _turns_or_text(fields, kind, "assistant")
    else:
        turns = _objects(fields[kind], kind, "role and content")
    messages = [_message(present(turn), number) for number, turn in enumerate(prompt + turns, start=1)]
    if kind == "completion" and not any(one["role"] == "assistant" for one in messages[len(prompt) :]):
        raise InputError("the completion has no message of the assistant's, so nothing in it would be learnt")
    learnt = [at for at, one in enumerate(messages) if _is_learnt(one, at + 1) and at >= len(prompt)]
    if (system := fields.get("system")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": string(system, "system")})
        learnt = [at + 1 for at in learnt]
    elif system and system != messages[0]["content"]:
        raise InputError("the row has a system field and a different system message; keep one")
    return Chat(messages, learnt, _template_arguments(fields))


def to_messages(value: Any, name: str, role: str) -> list[Message]:
    """Return the messages of a field that holds several, or one, or only a text that ``role`` says."""
    if isinstance(value, list | dict):
        turns = _objects([value] if isinstance(value, dict) else value, name, "role and content")
    else:
        turns = [{"role": role, "content": string(value, name)}]
    try:
        return [_message(present(turn), number) for number, turn in enumerate(turns, start=1)]
    except InputError as error:
        raise InputError(f"in {name}, {error}") from None


def _template_arguments(fields: Fields) -> Fields:
    arguments = decoded(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs") or {}
    if not isinstance(arguments, dict):
        raise InputError(f"chat_template_kwargs must be an object, but is {arguments!r:.60}")
    for name in filter(arguments.__contains__, _RESERVED_ARGUMENTS):
        raise InputError(f"chat_template_kwargs cannot set {name}; remove it")
    arguments = present(arguments)
    tools = decoded(fields.get("tools") or arguments.pop("tools", None) or None, "tools")
    functions = decoded(fields.get("functions") or None, "functions")
    if tools:
        arguments["tools"] = _objects(tools, "tools", "a function's schema")
    elif functions:
        schemas = _objects(functions, "functions", "a function's schema")
        arguments["tools"] = [{"type": "function", "function": function_of(one)} for one in schemas]
    documents = fields.get("documents")
    if documents and isinstance(documents, list) and all(isinstance(one, dict) for one in documents):
        arguments["documents"] = documents
    return arguments


def _objects(value: Any, name: str, holding: str) -> list[Fields]:
    """Return a list of objects. The list, or each object, may be JSON inside a string."""

    def opened(item: Any) -> Any:
        return decoded(item, name) if isinstance(item, str) and item.lstrip().startswith(("[", "{")) else item

    items = opened(value)
    items = list(map(opened, items)) if isinstance(items, list) else None
    if not (items and all(isinstance(item, dict) for item in items)):
        raise InputError(f"{name} must be a list of objects with {holding}, but is {value!r:.60}")
    return items


def _turns_or_text(fields: Fields, name: str, role: str) -> list[Fields]:
    if isinstance(fields.get(name), list):
        return _objects(fields[name], name, "role and content")
    return [{"role": role, "content": string(fields.get(name), name)}]


def _alpaca(fields: Fields) -> list[Fields]:
    """The user's turn is the instruction, then a blank line and the input. Dolly calls that the context."""
    parts = [string(fields.get(name, ""), name) for name in ("instruction", "input", "context")]
    if "output" in fields and "response" in fields:
        raise InputError("the row has both output and response; keep the one to train on")
    answer = string(fields.get("output", fields.get("response")), "output")
    history = fields.get("history") or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise InputError(
            f"history must be a list of pairs of a question and an answer, but is {history!r:.60}"
        )
    pairs = [*history, ["\n\n".join(filter(None, parts)), answer]]
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _message(turn: Fields, number: int) -> Message:
    role = string(turn["role"] if "role" in turn else turn.pop("from", None), f"the role of message {number}")
    content = turn["content"] if "content" in turn else turn.pop("value", None)
    if role == "function_call":  # ShareGPT gives a call a turn of its own.
        role, content, turn["function_call"] = "assistant", "", content
    role = _OTHER_ROLES.get(role.lower(), role.lower())
    # A misspelt "assistant" would silently train on nothing.
    if role not in _ROLES:
        raise InputError(f"message {number} has the role {role!r}; use {', '.join(_ROLES)}")
    if calls := _tool_calls(turn.pop("tool_calls", None), turn.pop("function_call", None), number):
        turn["tool_calls"] = calls
    if calls or reasoning_of(turn):
        content = content or ""
    if role in ("tool", "ipython") and content is not None and not _is_text(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        content = "".join(_text_part(part, number) for part in content)
    return turn | {"role": role, "content": string(content, f"the content of message {number}")}


def _tool_calls(calls: Any, function_call: Any, number: int) -> list[Fields]:
    """Return a message's calls, whether it has ``tool_calls`` or the older ``function_call``."""
    name = f"the tool calls of message {number}"
    calls, functions = decoded(calls or None, name) or [], decoded(function_call or None, name) or []
    calls = _objects(calls, name, "a name and arguments") if calls else []
    for function in functions if isinstance(functions, list) else [functions]:
        calls.append({"type": "function", "function": function})
    for call in calls:
        string(function_of(call).get("name"), f"the name in {name}")
    return calls


def _is_text(content: Any) -> bool:
    """Tell text, or a list of content parts, from a tool's result that is data."""
    if not isinstance(content, list):
        return isinstance(content, str)
    kinds = (*_TEXT_PARTS, "image", "image_url", "input_image", "audio", "input_audio", "video")
    return bool(content) and all(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _text_part(part: Any, number: int) -> str:
    if isinstance(part, dict):
        if (kind := part.get("type", "text")) not in _TEXT_PARTS:
            raise InputError(f"message {number} has a part of type {kind!r:.40}, and only text can be learnt")
        for name in (*_WEIGHTS, *_SWITCHES):
            if part.get(name) not in (None, 1):
                raise InputError(f"a part of message {number} has {name}; put it on the whole message")
        part = next((part[name] for name in ("text", "value", "content") if part.get(name) is not None), None)
    return string(part, f"a part of message {number}")


def _is_learnt(message: Message, number: int) -> bool:
    for name in filter(message.get, _PARTIAL_MASKS):
        raise InputError(
            f"message {number} has {name}, but only whole replies are learnt; give input_ids and labels"
        )
    if message["role"] != "assistant":
        for name in filter(message.get, _SWITCHES):
            raise InputError(
                f"message {number} has {name} set, but only the assistant's replies are learnt; remove it"
            )
        return False
    flags = {name: message[name] for name in (*_WEIGHTS, *_SWITCHES, "masked") if name in message}
    for name, value in flags.items():
        if value not in (0, 1):
            raise InputError(f"the {name} of message {number} is {value!r:.60}, but must be 0 or 1")
    # Torchtune's "masked" says the opposite of the others.
    votes = {bool(value) != (name == "masked") for name, value in flags.items()}
    if len(votes) > 1:
        raise InputError(f"the {' and '.join(flags)} of message {number} disagree; keep one")
    return False not in votes
