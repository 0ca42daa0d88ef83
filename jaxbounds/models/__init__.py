"""Flax (linen) models.

Each runs in inference mode by default, so `trace(model, variables, x)` takes it as it is.
"""

from jaxbounds.models._pretrained import from_pretrained, load_resnet
from jaxbounds.models._resnet import ResNet, ResNet18, ResNet20, ResNet34, ResNet50
from jaxbounds.models._small import MLP, NtkMLP, QuadraticNet, SmallAlexNet
from jaxbounds.models._transformer import GPT2, DistilBERT, Transformer, ViT

__all__ = [
    "GPT2",
    "MLP",
    "DistilBERT",
    "NtkMLP",
    "QuadraticNet",
    "ResNet",
    "ResNet18",
    "ResNet20",
    "ResNet34",
    "ResNet50",
    "SmallAlexNet",
    "Transformer",
    "ViT",
    "from_pretrained",
    "load_resnet",
]
