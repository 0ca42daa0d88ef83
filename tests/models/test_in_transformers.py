"""Against Hugging Face's own code, where the `benchmark` extra has installed it."""

import re
from pathlib import Path

import numpy as np
import pytest

import jaxbounds as jb
from tests.nets import lenient

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.mark.parametrize(
    ("family", "settings"), [("gpt2", {}), ("llama", {"num_key_value_heads": 2, "intermediate_size": 48})]
)
def test_the_manuals_example_runs_the_factors(tmp_path, family, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **SIZES, **settings)
    theirs, x = transformers.AutoModelForCausalLM.from_config(config).eval(), np.arange(24).reshape(2, 12)
    theirs.save_pretrained(tmp_path)
    page = (Path(__file__).parents[2] / "docs/truncation.md").read_text("utf-8")
    exec(re.search(r"```python\n(import torch.*?)```", page, re.DOTALL)[1], names := {})
    with lenient(), torch.no_grad():
        model, params = jb.models.from_pretrained(tmp_path)
        np.testing.assert_allclose(model.apply(params, x), theirs(torch.tensor(x)).logits, atol=1e-3)
        small = jb.factorize(jb.trace(model, params, x), params, rank=4, layers="*block*")
        small.save(tmp_path / "factors.safetensors")
        names["use_factors"](theirs, tmp_path / "factors.safetensors")
        np.testing.assert_allclose(small.apply(small.params, x), theirs(torch.tensor(x)).logits, atol=1e-3)
