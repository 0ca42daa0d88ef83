"""A pretrained ResNet-18 at 224×224: its logits against PyTorch's, the time for its norms, and its bound's terms.

    pip install '.[benchmark]'
    python benchmarks/resnet18.py

It downloads timm/resnet18.a1_in1k (47 MB). The inputs are crops of the two photographs that ship with scikit-learn,
labelled by the model. They are not independent examples, so the bound shows its size and guarantees nothing. They enter
its gap only through their number and their root mean square norm, which standardization keeps near √(224·224·3). The
margin is 1. The reference is zero, since the file does not hold the initial weights.

In the table of layers, batch norm is folded into the convolution before it. Norm, b and Q depend on the weights alone.

- norm: the layer's operator norm on its input grid, estimated from below to 1e-3.
- b: its (2,1) norm, as the bound rounds it.
- c ÷ measured: the bound's radius c for the layer's inputs, over their measured Frobenius norm. It is the slack that
  the layers before have built up.
- Q: the gain from the layer's output to the logits.
- share: the layer's part of the sum Σ (Q·z)^{2/3}, where z is b·c plus a term for the bias.

In the table of rates, `rank_sparse` is the same with both kinds of gain: at this n its least value is the count of
parameters, which uses none.
"""

import argparse
import math
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from _timing import hardware, print_table
from huggingface_hub import hf_hub_download

import jaxbounds as jb

SIDE = 224
IMAGENET_SIZE = 1_281_167
IMAGENET_MEAN, IMAGENET_DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def timed(title: str, function: Callable[[], Any]) -> Any:
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"| {title} | {seconds:.1f} | {peak / 1e9:.2f} |", flush=True)
    return result


def photographs() -> np.ndarray:
    """Twelve standardized crops: two rows of three from each 427×640 photograph."""
    from sklearn.datasets import load_sample_images

    corners = [(top, left) for top in (0, 203) for left in (0, 208, 416)]
    images = load_sample_images().images
    crops = np.float32([image[top : top + SIDE, left : left + SIDE] for image in images for top, left in corners])
    return (crops / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION


def pytorch_logits(path: str, x: np.ndarray) -> np.ndarray:
    import _torch_resnet
    import safetensors.torch
    import torch

    return _torch_resnet.forward(safetensors.torch.load_file(path), torch.from_numpy(x).permute(0, 3, 1, 2)).numpy()


def print_layers(bound: jb.Bound, sample: jb.Sample, norms: np.ndarray, uppers: np.ndarray) -> None:
    terms = {name: np.exp(np.float64(term)) for name, term in bound.terms.items() if name.startswith("log_")}
    shares = terms["log_contribution"] ** (2 / 3) / np.sum(terms["log_contribution"] ** (2 / 3))
    columns = {
        "layer": bound.layer_names,
        "norm": [f"{norm:.2f}" for norm in norms],
        "upper ÷ norm": [f"{ratio:.3f}" for ratio in uppers / norms],
        "b": [f"{distance:,.0f}" for distance in terms["log_distance"]],
        "c ÷ measured": [f"{ratio:.1e}" for ratio in terms["log_input_radius"] / sample.activation_norms],
        "Q": [f"{gain:.1e}" for gain in terms["log_gain_after"]],
        "share": [f"{share:.1%}" for share in shares],
    }
    print_table(list(columns), zip(*columns.values(), strict=True))


def print_bound(bound: jb.Bound, size: int) -> None:
    print(f"\nn = {size}, γ = {bound.margin:.3g}: the bound is {bound.value:.2e}")
    # With the inputs' mean square and γ held fixed, K grows as √n, so the term 24K/n falls as 1/√n.
    at_one_example = math.exp(bound.terms["log_capacity_term"]) * math.sqrt(size)
    print(f"At n = {IMAGENET_SIZE:,} and the same γ it would be {at_one_example / math.sqrt(IMAGENET_SIZE):.1e}")
    print(f"It would stay vacuous up to n = {at_one_example**2:.0e} at least")


def rates(net: jb.Net, variables: Any, sample: jb.Sample) -> list[list[str]]:
    def row(name: str) -> list[str]:
        found = (getattr(jb.rates, name)(net, variables, sample, margin=1.0, measured=flag) for flag in (False, True))
        return [f"`{name}`", *(f"{rate.check().value:.1e}" for rate in found)]

    return [row(name) for name in ("spectral_margin", "pac_bayes_spectral", "rank_sparse")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--timing-only", action="store_true", help="stop after timing the trace and the norms")
    parser.add_argument("--depth", type=int, choices=[18, 50], default=18, help="50 times timm/resnet50.a1_in1k")
    options = parser.parse_args()

    print(hardware())
    path = hf_hub_download(f"timm/resnet{options.depth}.a1_in1k", "model.safetensors")
    model = jb.models.ResNet18() if options.depth == 18 else jb.models.ResNet50()
    variables = jb.models.load_resnet(model, path)

    # These come before PyTorch and scikit-learn are imported, so that the peak memory is the analysis's own.
    print_table(["step", "seconds", "peak GB of the process so far"], [])
    net = timed("trace", lambda: jb.trace(model, variables, np.zeros((1, SIDE, SIDE, 3), np.float32)))
    norms = timed(f"{len(net.layer_names)} norms", lambda: jb.spectral_norms(net, variables))
    uppers = timed("their upper bounds", lambda: jb.spectral_norms(net, variables, upper=True))
    if options.timing_only or options.depth != 18:
        return

    x = photographs()
    expected = pytorch_logits(path, x)
    for name, logits in [("Flax", jax.jit(model.apply)(variables, x)), ("traced", net.apply(variables, x))]:
        np.testing.assert_allclose(logits, expected, atol=1e-3)
        print(f"{name} logits differ from PyTorch's by at most {np.abs(logits - expected).max():.1e}")

    # The photographs have no ImageNet labels. The model's own predictions give it the largest margins that it can get.
    sample = jb.observe(net, variables, x, expected.argmax(axis=1), gains=True).check()
    bound = jb.bounds.spectral_margin(net, variables, sample, margin=1.0).check()
    print(f"Median margin {np.median(sample.margins):.2f}, largest {sample.margins.max():.2f}\n")
    print_layers(bound, sample, np.asarray(norms), np.asarray(uppers))
    print_bound(bound, sample.size)
    print()
    print_table(["rate at γ = 1", "worst-case gains", "measured gains"], rates(net, variables, sample))


if __name__ == "__main__":
    main()
