"""One model drafts and a second rewrites the drafts. Then the first makes way for a third, which embeds."""

import math

from dpmesh import LLM, SamplingParams

# Small enough to share one GPU, or to run on a CPU.
SMALL = {"gpu_memory_utilization": 0.3, "kv_cache_memory_bytes": 1 << 29, "dtype": "float32"}
GREEDY = SamplingParams(temperature=0, max_tokens=24)

drafter = LLM("distilbert/distilgpt2", enforce_eager=True, **SMALL)
editor = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=2048, enforce_eager=True, **SMALL)

drafts = drafter.generate(["The capital of France is", "A GPU is a chip that"], GREEDY)
sentences = [draft.prompt + draft.outputs[0].text for draft in drafts]
edits = editor.chat([[{"role": "user", "content": f"Shorten this: {text}"}] for text in sentences], GREEDY)

drafter.close()  # its memory is free when this returns
embedder = LLM("sentence-transformers/all-MiniLM-L6-v2", enforce_eager=True, **SMALL)

for sentence, edit in zip(sentences, edits, strict=True):
    before, after = embedder.embed([sentence, edit.outputs[0].text])
    distance = math.dist(before.outputs.embedding, after.outputs.embedding)
    print(f"draft: {sentence!r}\n edit: {edit.outputs[0].text!r}\n distance: {distance:.2f}")
