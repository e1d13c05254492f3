"""Proposes changes that may stop a chat template from rewriting earlier turns."""

import re

_SWITCH = re.compile(
    r"\b(?:(preserved?|keep|retain)|clear|drop|truncate|strip)_(?:[a-z]+_)*(?:thinking|reasoning)\b"
)
_PLACE = r"(?:loop\.index0|idx|index)"
_LAST = r"[\w.]*last_(?:query|user|assistant)\w*+(?:\.value)?+(?! *[-+] *\w)"
_NOT_THINKING = "(enable_thinking is defined and enable_thinking is false)"
# These conditions ask whether a message is among the latest. They are made to say that it is.
_POSITIONS = (
    (rf"\b{_PLACE} *(?:>=?|==) *{_LAST}", "true"),
    (rf"\b{_PLACE} *(?:<=?|!=) *{_LAST}", "false"),
    (r"\bnot future_final_message\.found", "true"),
)
# Mistral's templates put the tools or system prompt before the last question. Use the first one.
_MOVED = (
    (r"message == user_messages\[-1\]", "loop.first"),
    (r"loop\.last( and system_message is defined)", r"loop.first\1"),
)
# These remove the remaining differences between a reply and the way it is rendered later.
_FURTHER = (
    # Qwen3 writes empty thinking tags only in the last reply.
    (r"loop\.last or \(not loop\.last and (\w+)\)", rf"loop.last or \1 or {_NOT_THINKING}"),
    (  # Gemma 4 keeps thinking only before a call, and never the empty mark of its own prompt
        r"(if thinking_text and true) and message\.get\('tool_calls'\)( -%}\n.*\n)",
        r"\1\2{%- elif role == 'model' and not continue_same_model_turn and not enable_thinking -%}"
        r"{{- '<|channel>thought\\n<channel|>' -}}\n",
    ),
    (  # gpt-oss keeps no thinking before an answer
        r'{{- "(<\|start\|>assistant<\|channel\|>)final<\|message\|>"'
        r' \+ message\.content \+ "<\|end',
        r'{%- if message.thinking %}{{- "\1analysis<|message|>" + message.thinking + "<|end|>" }}'
        r"{%- endif %}\g<0>",
    ),
)


def switches(template: str) -> dict[str, bool]:
    """Finds the template's options that seem to keep past thinking, with the values that do."""
    return {match[0]: bool(match[1]) for match in _SWITCH.finditer(template)}


def corrections(template: str) -> list[str]:
    """Returns corrected templates to try, the least changed first."""
    found = [template]
    for rules in (_POSITIONS + _MOVED, _FURTHER):
        text = found[-1]
        for pattern, replacement in rules:
            text = re.sub(pattern, replacement, text)
        if text != found[-1]:
            found.append(text)
    return found[1:]
