"""The cut by the loss, beside our own implementation of SVD-LLM's cut; and what `factorize` costs.

    python benchmarks/factorize.py {quality,untuned,cost} VALID.txt TEST.txt

The texts are WikiText-2's. The first guides the cut, and the second measures it. It needs the `benchmark` extra.
"""

import argparse
import re
import resource
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from _timing import best_times, hardware, print_table
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import jaxbounds as jb

SMOL, VIT = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/vit-base-patch16-224"
# The examples that guide, those that measure, and the budgets.
TABLES = {
    "quality": {SMOL: (32, 12, [0.8, 0.6]), "distilbert/distilgpt2": (48, 16, [0.8, 0.6, 0.4])},
    "untuned": {"openai-community/gpt2": (32, 12, [0.8, 0.6]), VIT: (24, 24, [0.8, 0.6])},
}


def load(name):
    return jb.models.from_pretrained(snapshot_download(name, allow_patterns=["config.json", "model.safetensors"]))


def windows(name, path, count):
    """Of 256 tokens, spread evenly over the first 900,000 characters."""
    tokens = np.array(Tokenizer.from_pretrained(name).encode(Path(path).read_text("utf-8")[:900_000]).ids, np.int32)
    rows = tokens[np.linspace(0, len(tokens) - 257, count).astype(int)[:, None] + np.arange(257)]
    return rows[:, :-1], rows[:, 1:]


def clothes(model, params, counts):
    """Fashion-MNIST, enlarged. The guide has no labels, and the measure has the uncut model's predictions."""
    images = (2 * split.x[:count] - 1 for split, count in zip(jb.datasets.fashion_mnist(), counts, strict=True))
    guide, x = (np.asarray(jax.image.resize(part, (len(part), 224, 224, 3), "linear")) for part in images)
    return (guide, None), (x, np.asarray(jax.jit(model.apply)(params, x)).argmax(1))


def in_pytorch(name):
    import torch
    import transformers

    torch.set_grad_enabled(False)
    kind = transformers.AutoModelForImageClassification if name == VIT else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=torch.float32).eval()

    def run(module, x):
        return module(torch.tensor(x).permute(0, 3, 1, 2) if name == VIT else torch.tensor(x).long())

    def loss(x, y):
        each = (
            (run(model, a[None]).logits.flatten(0, -2), torch.tensor(b).long().ravel())
            for a, b in zip(x, y, strict=True)
        )
        return np.mean([torch.nn.functional.cross_entropy(*pair).item() for pair in each])

    return model, run, loss


def svd_llm(name, guide, measure, budgets):
    """The uncut loss, and that of each cut: whitened by the inputs' moments, in equal shares, with no training."""
    import torch

    model, run, loss = in_pytorch(name)
    layers = [
        m
        for path, m in model.named_modules()
        if re.search(r"\.\d+\.", path) and getattr(m, "weight", np.ones(1)).ndim == 2
    ]
    moments, losses = dict.fromkeys(layers, 0), [loss(*measure)]

    def gather(layer, _, outputs):
        # Whitening by the inputs and cutting is the same as keeping the outputs' principal directions.
        rows = (outputs if layer.bias is None else outputs - layer.bias).flatten(0, -2).double()
        rows = rows @ bases[layer] if layer in bases else rows
        moments[layer] += rows.T @ rows

    weights = {m: (m.weight.T if isinstance(m, torch.nn.Linear) else m.weight) for m in layers}
    bases = {m: torch.linalg.qr(w.T.double())[0] for m, w in weights.items() if w.shape[1] > w.shape[0]}
    hooks = [layer.register_forward_hook(gather) for layer in layers]
    for start in range(0, len(guide), 4):
        run(model.base_model, guide[start : start + 4])
    for hook in hooks:
        hook.remove()
    axes = {m: torch.linalg.eigh(moments.pop(m))[1].flip(1) for m in layers}
    axes, whole = (
        {m: (bases[m] @ a if m in bases else a).float() for m, a in axes.items()},
        {m: w.clone() for m, w in weights.items()},
    )
    for budget in budgets:
        for layer, w in whole.items():
            kept = axes[layer][:, : int(budget * w.numel() / sum(w.shape))]
            weights[layer].copy_(w @ kept @ kept.T)
        losses.append(loss(*measure))
    return losses


def quality(cases, texts):
    for name, (*counts, budgets) in cases.items():
        model, params = load(name)
        (guide, labels), measure = (
            clothes(model, params, counts) if name == VIT else map(windows, [name] * 2, texts, counts)
        )
        options = {"budgets": budgets, "layers": "*block*", "inputs": guide, "labels": labels, "progress": False}
        ours = jb.truncation_curve(jb.trace(model, params, guide[:1]), params, *measure, **options)["loss"]
        uncut, *theirs = svd_llm(name, guide, measure, budgets)
        for budget, our, their in zip(budgets, ours, theirs, strict=True):
            losses = (f"{loss:.3f}" for loss in (uncut, their, our))
            yield name.split("/")[1], budget, *losses, f"{(our - uncut) / (their - uncut):.2f}"


def cost(texts):
    (model, params), (guide, labels), (x, _) = load(SMOL), *map(windows, [SMOL] * 2, texts, (32, 4))
    start = time.perf_counter()
    net = jb.trace(model, params, guide[:1])
    small = jb.factorize(net, params, budget=0.6, layers="*block*", inputs=guide, labels=labels)
    yield "`trace` and `factorize`", f"{time.perf_counter() - start:.0f} s"
    yield "peak memory", f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB"
    whole, thin = jax.jit(model.apply), jax.jit(small.apply)
    table, hidden = params["params"]["tokens"]["embedding"], np.ones((*x.shape, model.width), np.float32)
    head = jax.jit(lambda hidden, table: hidden @ table.T)
    calls = {
        "whole": lambda: whole(params, x),
        "thin": lambda: thin(small.params, x),
        "head": lambda: head(hidden, table),
    }
    times = best_times(calls, rounds=4)
    yield "time of the model on 1,024 tokens", f"{times['thin'] / times['whole']:.2f}×"
    yield (
        "the same, less the time of its head",
        f"{(times['thin'] - times['head']) / (times['whole'] - times['head']):.2f}×",
    )
    with tempfile.TemporaryDirectory() as folder:
        small.save(path := Path(folder, "factors.safetensors"))
        before = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
        yield "the file, in float32", f"{path.stat().st_size / 1e6:.0f} MB, from {before / 1e6:.0f}"
        theirs, run, _ = in_pytorch(SMOL)
        yield (
            "largest difference from the logits of `transformers`, uncut",
            f"{abs(run(theirs, x).logits.numpy() - whole(params, x)).max():.0e}",
        )
        page = (Path(__file__).parents[1] / "docs/truncation.md").read_text("utf-8")
        exec(re.search(r"```python\n(import torch.*?)```", page, re.DOTALL)[1], names := {})
        names["use_factors"](theirs, path)
        yield "and with the factors in both", f"{abs(run(theirs, x).logits.numpy() - thin(small.params, x)).max():.0e}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=[*TABLES, "cost"])
    parser.add_argument("texts", nargs=2)
    given = parser.parse_args()
    print(hardware())
    if given.table == "cost":
        print_table(["SmolLM2-135M at 0.6, with 8,192 guide tokens", ""], cost(given.texts))
    else:
        header = ["model", "budget", "uncut", "SVD-LLM's cut", "ours", "our rise, as a share of SVD-LLM's"]
        print_table(header, quality(TABLES[given.table], given.texts))
