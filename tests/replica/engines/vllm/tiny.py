"""Makes a LoRA adapter and a mixture-of-experts model, both tiny and random, with no tensor library."""

import json
import math
import random
import struct
from array import array


def write_tensors(path, shapes, seed, spread):
    """A safetensors file. A norm's weights are ones."""
    rng, header, data = random.Random(seed), {}, array("f")
    for name, shape in shapes.items():
        start = len(data) * data.itemsize
        data.extend(1 if "norm" in name else rng.gauss(0, spread) for _ in range(math.prod(shape)))
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data) * data.itemsize]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data.tobytes())


def adapter(folder, seed, width=576, rank=8, spread=1):
    """For SmolLM2-135M, whose answers it changes beyond recognition."""
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    shapes = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{part}.weight": shape
        for layer in range(4)
        for part, shape in {"A": [rank, width], "B": [width, rank]}.items()
    }
    write_tensors(folder / "adapter_model.safetensors", shapes, seed, spread)
    return str(folder)


def model(folder, experts=4):
    """A Mixtral of two layers, or with no experts a Llama's config. Its words are w0 to w511."""
    width, vocabulary = 128, 512
    config = {
        "architectures": ["MixtralForCausalLM" if experts else "LlamaForCausalLM"],
        "model_type": "mixtral" if experts else "llama",
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "vocab_size": vocabulary,
        "max_position_embeddings": 2048,
        "sliding_window": None,
        "torch_dtype": "bfloat16",
        **({"num_local_experts": experts, "num_experts_per_tok": 2} if experts else {}),
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {
        "model.embed_tokens": [vocabulary, width],
        "lm_head": [vocabulary, width],
        "model.norm": [width],
    }
    for layer in ("model.layers.0", "model.layers.1"):
        shapes |= {f"{layer}.{name}_layernorm": [width] for name in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.{name}_proj": [width, width] for name in "qkvo"}
        shapes[f"{layer}.block_sparse_moe.gate"] = [experts, width]
        for expert in range(experts):
            shapes |= {f"{layer}.block_sparse_moe.experts.{expert}.w{n}": [width, width] for n in "123"}
    if experts:
        write_tensors(folder / "model.safetensors", {f"{n}.weight": s for n, s in shapes.items()}, 0, 0.1)
    vocab = {f"w{number}": number for number in range(vocabulary)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "w0"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return str(folder)


def salted(folder, salt):
    """Weights for the timed executor, which reads only their salt."""
    folder.mkdir(exist_ok=True)
    write_tensors(folder / "model.safetensors", {"weight": [16]}, salt, 1)
    (folder / "salt").write_text(str(salt))
    return str(folder)
