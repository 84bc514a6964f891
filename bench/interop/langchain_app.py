"""LangChain as its own guide uses it, against BASE_URL. Prints what it was answered, as JSON."""

import json
import sys
from typing import Literal

from langchain_openai import ChatOpenAI, OpenAI
from pydantic import BaseModel


class Capital(BaseModel):
    """Looks up a capital city."""

    city: Literal["Paris", "Rome", "Madrid"]


base_url, model = sys.argv[1:]
settings = {"base_url": base_url, "model": model, "api_key": "none", "temperature": 0, "max_retries": 0}
chat = ChatOpenAI(**settings, max_tokens=48, stream_usage=True)
question = "What is the capital of France?"

whole = chat.invoke(question)
chunks = list(chat.stream(question))
# A model this small needs an example of the format.
shown = [
    ("user", "What is the capital of Italy?"),
    ("assistant", '<tool_call>\n{"name": "Capital", "arguments": {"city": "Rome"}}\n</tool_call>'),
    ("user", "What is the capital of France?"),
]
answers = {
    "invoke": whole.content,
    "usage": whole.usage_metadata["total_tokens"],
    "stream": "".join(chunk.content for chunk in chunks),
    "batch": [reply.content for reply in chat.batch([question] * 2)],
    "schema": chat.with_structured_output(Capital).invoke(question).city,
    "tool": [call["args"] for call in chat.bind_tools([Capital], tool_choice="any").invoke(shown).tool_calls],
    "completion": OpenAI(**settings, max_tokens=8).invoke("The capital of France is"),
}
print(json.dumps(answers))
