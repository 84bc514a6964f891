"""Gives the test model's tokenizer a reasoning model's two tokens, and a template that uses them."""

import json
import sys
from pathlib import Path

from transformers import AutoTokenizer

model, folder = sys.argv[1], Path(sys.argv[2])
tokenizer = AutoTokenizer.from_pretrained(model)
tokenizer.chat_template += "{% if enable_thinking %}<think>{% endif %}"
tokenizer.save_pretrained(folder)
for path in folder.glob("*.json"):
    text = path.read_text().replace("<jupyter_start>", "<think>").replace("<jupyter_text>", "</think>")
    fields = json.loads(text)
    for token in fields.get("added_tokens", ()):
        token["special"] &= "think>" not in token["content"]
    for name in {"extra_special_tokens", "additional_special_tokens"} & fields.keys():
        fields[name] = [token for token in fields[name] if "think>" not in token]
    path.write_text(json.dumps(fields))
