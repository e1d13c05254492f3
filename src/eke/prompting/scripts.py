"""Builds the scripted conversations on which a chat template is tested."""

from eke.chats import Document, tool_call, tool_result

TURNS = 20
_ROOMS = ("kitchen", "cellar", "study", "attic", "garage", "hall", "nursery")
_SYSTEM = (
    "You look after a house. Read a sensor before you report on it, and change nothing unless you "
    "are asked to. Give figures with their units. When a reading is unusual, say what it might "
    "mean and what you would check next. Keep each answer to a few sentences."
)
_THOUGHT = (
    "The owner is away and cannot look, so a guess would be worse than useless. Damp matters more "
    "than cold in this house, and a slow rise over several days would matter most."
)


def _tool(name: str, description: str, **parameters: str) -> Document:
    properties = {key: {"type": "string", "description": text} for key, text in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


TOOLS = [
    _tool("read_sensor", "Read a room's temperature and humidity.", room="The room's name."),
    _tool("write_log", "Add a line to the log of the house.", line="What happened, in brief."),
]


def conversation(turns: int, *, tools: bool, thinking: bool) -> list[Document]:
    """With tools, a turn calls one, two or none of them, in rotation."""
    messages: list[Document] = [{"role": "system", "content": _SYSTEM}]

    def reply(plan: str, text: str, *calls: Document) -> None:
        message: Document = {"role": "assistant", "content": text}
        message |= {"tool_calls": list(calls)} if calls else {}
        messages.append(message | ({"reasoning_content": f"{plan} {_THOUGHT}"} if thinking else {}))

    for turn in range(turns):
        room, degrees, damp = _ROOMS[turn % len(_ROOMS)], 14 + turn % 9, 41 + turn
        asked = f"It is day {turn + 1} of my trip. How is the {room}? Note anything odd."
        messages.append({"role": "user", "content": asked})
        reading = f"The {room} is at {degrees} degrees, with {damp} percent humidity."
        steps = [
            ("read_sensor", {"room": room}, f"{reading} The sensor's battery is good."),
            ("write_log", {"line": reading}, f"The log now has {turn + 100} lines."),
        ]
        for step, (name, arguments, result) in enumerate(steps[: (turn + 1) % 3 * tools]):
            call = tool_call(f"call{turn:03}{step:02}", name, arguments)
            reply(f"On day {turn + 1}, the next step for the {room} is {name}.", "", call)
            messages.append(tool_result(call["id"], result))
        answer = (
            f"{reading} That is usual for the season, so nothing needs doing on day {turn + 1}."
        )
        reply(f"I know enough about the {room} to answer on day {turn + 1}.", answer)
    return messages
