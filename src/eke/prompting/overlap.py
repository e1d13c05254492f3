"""Measures how much of a request repeats an earlier one, even if parts of it were edited."""

import json
import re

from eke.chats import system_count, text_of
from eke.engine.client.prompts import Prompt, common_prefix
from eke.prompting.divergence import essence
from eke.prompting.times import is_time


def shared(old: Prompt, new: Prompt) -> int:
    """Counts the shared characters, or returns 0 if they are under half the smaller request."""
    if not (old.messages and new.messages):
        return common_prefix(old.body.get("prompt") or (), new.body.get("prompt") or ())
    (old_tools, before), (new_tools, now) = _parts(old), _parts(new)
    present = {*now, *new_tools}
    count = sum(len(part) for part in (*before, *old_tools) if part in present)
    count += sum(_alike(a, b) for a, b in zip(before, now, strict=False) if a not in present)
    sizes = (sum(map(len, parts)) for parts in (before + old_tools, now + new_tools))
    return count if 2 * count >= min(sizes) else 0


def known_opening(old: Prompt, new: Prompt) -> int:
    """Is like `known_messages`, but for a request that has had no reply yet.

    A question that only resembles an earlier one begins another conversation.
    """
    count, old_count = system_count(new.messages), system_count(old.messages)
    for was, now in zip(old.messages[old_count:], new.messages[count:], strict=False):
        before, after = essence(was), essence(now)
        similar = 2 * _alike(before, after) > len(after)
        if before != after and not (similar and is_time(before, after)):
            break
        count += 1
    return count


def known_messages(old: Prompt, new: Prompt) -> int:
    """Counts the new messages that are old ones, perhaps edited, or the reply to them."""
    before, now = [*map(essence, old.messages)], [*map(essence, new.messages)]
    count, rest = system_count(new.messages), before
    for index, part in enumerate(now):
        edited = index < len(before) and 2 * _alike(before[index], part) >= len(part) > 40
        if part in rest or edited:
            count = max(count, index + 1)
            rest = rest[rest.index(part) + 1 :] if part in rest else rest
    roles = [message.get("role") for message in new.messages]
    if not rest and roles[count : count + 1] == ["assistant"]:
        return count + 1
    longer = roles[len(before) : len(before) + 1] == ["assistant"]
    return max(count, (len(before) + 1) * longer)


def tokens_before(prompt: Prompt, index: int) -> int:
    """Counts the prompt's tokens before the text of the message at `index`."""
    text = prompt.text or ""
    end = len(text)
    for message in reversed(prompt.messages[index:]):
        own = text_of(message).strip()
        opening = re.search(r"\w[\w ]{0,60}", own)  # for a template that escapes it
        for sought in (own, opening[0] if opening else ""):
            if sought and (found := text.rfind(sought, 0, end)) >= 0:
                end = found
                break
    if end == len(text):
        return len(prompt.tokens)
    return len(prompt.server.tokenize(text[:end], first=True))


def _parts(prompt: Prompt) -> tuple[list[str], list[str]]:
    tools = [json.dumps(tool, sort_keys=True) for tool in prompt.body.get("tools") or ()]
    return tools, [*map(essence, prompt.messages)]


def _alike(a: str, b: str) -> int:
    """Counts the characters that two texts share at their beginnings and ends."""
    start = common_prefix(a, b)
    return start + common_prefix(a[start:][::-1], b[start:][::-1])
