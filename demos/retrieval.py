"""Answer a question from a few notes. The model searches them with a tool, which compares embeddings.

python demos/retrieval.py [MODEL]
"""

import sys

import gpuffn as gf

NOTES = [
    "The office printer is on the third floor, beside the kitchen.",
    "The guest Wi-Fi password is heron42.",
    "Bicycles may be left in the courtyard until eight in the evening.",
    "Expense reports are due on the fifth of each month.",
]
SEARCH = {
    "type": "function",
    "function": {
        "name": "search_notes",
        "description": "Search the office's notes",
        "parameters": {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
    },
}


def main(source: str = "ibm-granite/granite-3.1-1b-a400m-instruct") -> None:
    encoder, model = gf.load("sentence-transformers/all-MiniLM-L6-v2"), gf.load(source)
    assert isinstance(encoder, gf.Encoder) and isinstance(model, gf.Model)
    vectors = encoder.embed(NOTES)

    messages = [{"role": "user", "content": "What is the password of the guest network?"}]
    # A model this small often answers without looking, so the first turn must be a call.
    reply = model.chat(messages, tools=[SEARCH], tool_choice="required", parallel_tool_calls=False, max_tokens=60)
    messages.append(reply.message)
    for call in reply.tool_calls:
        note = NOTES[(vectors @ encoder.embed(call.arguments["query"])).argmax()]
        print(f"{call.name}({call.arguments}) found: {note}")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": note})
    print(model.chat(messages, tools=[SEARCH], max_tokens=60).text)


if __name__ == "__main__":
    main(*sys.argv[1:])
