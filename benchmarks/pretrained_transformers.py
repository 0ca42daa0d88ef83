"""Pretrained transformers from Hugging Face: margins against PyTorch's, the speed of `observe`, and its memory.

    pip install '.[benchmark]'
    python benchmarks/pretrained_transformers.py {margins,speed,memory,compilation}

The text is Python's language reference, which ships with Python. The images are those of resnet18.py.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from pydoc_data.topics import topics

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from _timing import best_times, hardware, print_table
from huggingface_hub import snapshot_download
from resnet18 import photographs
from tokenizers import Tokenizer

import jaxbounds as jb

MODELS = {
    "GPT-2": ("openai-community/gpt2", "AutoModelForCausalLM"),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "SmolLM2-135M": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    "DistilBERT": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "AutoModelForSequenceClassification"),
    "ViT-B/16": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
}
TEXT = " ".join(" ".join(topics.values()).split())
REVIEWS = ["A wonderful film.", "Dull, and far too long for the little that it has to say.", "I loved it", "Awful."]


def load(name):
    folder = snapshot_download(MODELS[name][0], allow_patterns=["config.json", "model.safetensors"])
    return jb.models.from_pretrained(folder)


def data(name, examples, length):
    """Inputs by Hugging Face's names, and labels."""
    if name == "ViT-B/16":
        return {"input_ids": np.resize(photographs(), (examples, 224, 224, 3))}, np.arange(examples)
    if name == "DistilBERT":
        tokenizer = Tokenizer.from_pretrained("distilbert/distilbert-base-uncased")
        tokenizer.enable_padding(length=length)
        texts = tokenizer.encode_batch(REVIEWS * (examples // 4))
        x = {
            "input_ids": np.array([t.ids for t in texts]),
            "attention_mask": np.array([t.attention_mask for t in texts]),
        }
        return x, np.resize([1, 0], examples)
    tokens = Tokenizer.from_pretrained(MODELS[name][0]).encode(TEXT).ids
    rows = np.reshape(tokens[: examples * (length + 1)], (examples, -1))
    return {"input_ids": rows[:, :-1]}, rows[:, 1:]


def pytorch_margins(name, x, y):
    import torch
    import transformers

    model = getattr(transformers, MODELS[name][1]).from_pretrained(MODELS[name][0], dtype=torch.float32).eval()
    inputs = {key: torch.from_numpy(array) for key, array in x.items()}
    with torch.no_grad():
        output = model(inputs["input_ids"].permute(0, 3, 1, 2)) if name == "ViT-B/16" else model(**inputs)
    logits = output.logits.numpy()
    own = np.take_along_axis(logits, y[..., None], -1)[..., 0]
    np.put_along_axis(logits, y[..., None], -np.inf, -1)
    return own - logits.max(-1)


def margins(name):
    (model, params), (x, y) = load(name), data(name, 4, 32)
    start = time.perf_counter()
    net = jb.trace(model, params, x)
    seconds = time.perf_counter() - start
    found, expected = np.asarray(jb.observe(net, params, x, y).check().margins), pytorch_margins(name, x, y)
    np.testing.assert_allclose(found, expected, atol=2e-3)
    sizes = f"{np.abs(expected).max():.1f}", f"{np.abs(found - expected).max():.0e}"
    return name, len(net.layer_names), len(str(net).splitlines()), f"{seconds:.1f}", *sizes


def by_hand(model):
    """Jitted passes as a user would write them: forward to the margins, and back to each layer's output."""

    def forward(params, x, y, probes=None):
        remaining, shapes = iter(probes or ()), []

        def probed(method, args, kwargs, context):
            output = method(*args, **kwargs)
            is_layer = isinstance(context.module, nn.Dense | nn.DenseGeneral | nn.Conv | nn.LayerNorm | nn.Embed)
            if is_layer and context.method_name != "setup":
                shapes.append(output)
                return output + next(remaining) if probes else output
            return output

        with nn.intercept_methods(probed), jax.default_matmul_precision("highest"):
            logits = model.apply(params, **x)
        own = jax.nn.one_hot(y, logits.shape[-1], dtype=bool)
        return jnp.take_along_axis(logits, y[..., None], -1)[..., 0] - jnp.where(own, -jnp.inf, logits).max(-1), shapes

    def backward(params, x, y):
        zeros = [jnp.zeros(kind.shape) for kind in jax.eval_shape(forward, params, x, y)[1]]
        gradients = jax.grad(lambda probes: forward(params, x, y, probes)[0].sum())(zeros)
        return [jnp.linalg.norm(gradient.reshape(len(y), -1), axis=1) for gradient in gradients]

    return jax.jit(lambda *arguments: forward(*arguments)[0]), jax.jit(backward)


def speed(name, examples, length):
    (model, params), (x, y) = load(name), jax.device_put(data(name, examples, length))
    net, (forward, backward) = jb.trace(model, params, x), by_hand(model)
    parts = [
        jax.tree.map(lambda array, start=start: array[start : start + 8], (x, y)) for start in range(0, examples, 8)
    ]
    times = best_times(
        {
            "forward": lambda: [forward(params, *part) for part in parts],
            "observe": lambda: jb.observe(net, params, x, y),
            "backward": lambda: [backward(params, *part) for part in parts],
            "gains": lambda: jb.observe(net, params, x, y, gains=True),
        },
        rounds=4,
        budget=30,
    )
    pairs = [(times["forward"], times["observe"]), (times["backward"], times["gains"])]
    cells = [cell for theirs, ours in pairs for cell in (f"{theirs:.2f}", f"{ours / theirs:.2f}×")]
    return f"{name}, {examples} × {length} positions", *cells


def memory(examples, gains):
    (model, params), (x, y) = load("GPT-2"), data("GPT-2", examples, 1024)
    sample = jb.observe(jb.trace(model, params, x), params, x, y, gains=gains).check()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"GPT-2, {examples} × 1,024 tokens{', with gains' * gains}", f"{sample.loss:.3f}", f"{peak / 1e9:.2f}"


def first_call(depth, width, work):
    """Seconds for the first call on 2 × 32 tokens. The weights are random, which compilation does not see."""
    model = (
        jb.models.GPT2(depth=depth)
        if width == 768
        else jb.models.Transformer(width, depth, 4, vocabulary=100, length=32)
    )
    rng = np.random.default_rng(0)
    x, y = rng.integers(100, size=(2, 2, 32), dtype=np.int32)
    kinds = jax.eval_shape(model.init, jax.random.key(0), x)
    params = jax.device_put(jax.tree.map(lambda kind: rng.standard_normal(kind.shape, np.float32) / 50, kinds))
    net, start = jb.trace(model, params, x), time.perf_counter()
    own = work == "model"
    jax.block_until_ready(
        jax.jit(model.apply)(params, x) if own else jb.observe(net, params, x, y, gains=work == "gains")
    )
    return time.perf_counter() - start


def in_new_processes(function, cases):
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return pool.starmap(function, cases, 1)


def compilation(depth, width):
    cases = [(depth, width, work) for work in ("model", "observe", "gains")]
    times = np.min([in_new_processes(first_call, cases) for _ in range(2)], 0)
    return f"{depth} blocks of width {width}", *(f"{seconds:.1f}" for seconds in times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["margins", "speed", "memory", "compilation"])
    table = parser.parse_args().table
    print(hardware())
    if table == "margins":
        header = ["model", "layers", "lines printed", "trace, s", "largest margin", "largest difference"]
        print_table(header, map(margins, MODELS))
    elif table == "speed":
        header = ["model and data", "forward, s", "`observe`", "forward and back, s", "`gains=True`"]
        print_table(
            header, (speed(*case) for case in (("distilgpt2", 48, 32), ("distilgpt2", 160, 32), ("DistilBERT", 64, 32)))
        )
    elif table == "memory":
        print_table(["work", "loss", "peak GB"], in_new_processes(memory, [(2, False), (6, False), (2, True)]))
    else:
        header = ["first call, s", "the jitted model", "`observe`", "`gains=True`"]
        print_table(header, (compilation(*size) for size in ((2, 64), (12, 64), (12, 768))))


if __name__ == "__main__":
    main()
