"""Small networks: an MLP, one in AlexNet's style, and the two of Taheri, Thrampoulidis and Mazumdar (2025).

Each of the last two has one logit, for labels −1 and 1.
"""

import math
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp


class MLP(nn.Module):
    """A fully connected network, which flattens each example first.

    Attributes:
        hidden_sizes: The width of each hidden layer. With none, the model is linear.
        num_classes: The number of logits.
        activation: Applied after each hidden layer.
        use_bias: Whether the layers have biases.
        dropout_rate: The share of hidden units dropped when called with `train=True`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxbounds import models
        >>> model, x = models.MLP((32, 32), num_classes=10), jnp.ones((5, 8, 8, 1))
        >>> model.apply(model.init(jax.random.key(0), x), x).shape
        (5, 10)
    """

    hidden_sizes: Sequence[int] = (512, 512)
    num_classes: int = 10
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    use_bias: bool = True
    dropout_rate: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = x.reshape(x.shape[0], -1)
        for size in self.hidden_sizes:
            x = self.activation(nn.Dense(size, use_bias=self.use_bias)(x))
            x = nn.Dropout(self.dropout_rate, deterministic=not train)(x)
        return nn.Dense(self.num_classes, use_bias=self.use_bias)(x)


class SmallAlexNet(nn.Module):
    """Stages of 5×5 convolution, ReLU and overlapping 3×3 max-pooling, and then dense layers.

    It suits images of about 32×32, channels last. AlexNet's response normalization is left out.

    Attributes:
        channels: The output channels of each stage. A stage halves the image's sides.
        hidden_sizes: The width of each hidden dense layer.
        num_classes: The number of logits.
        use_bias: Whether the layers have biases.
        dropout_rate: The share of hidden dense units dropped when called with `train=True`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxbounds import models
        >>> model, x = models.SmallAlexNet(channels=(4, 4), hidden_sizes=(32,)), jnp.ones((5, 8, 8, 1))
        >>> model.apply(model.init(jax.random.key(0), x), x).shape
        (5, 10)
    """

    channels: Sequence[int] = (64, 64)
    hidden_sizes: Sequence[int] = (384, 192)
    num_classes: int = 10
    use_bias: bool = True
    dropout_rate: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        for channels in self.channels:
            x = nn.relu(nn.Conv(channels, (5, 5), use_bias=self.use_bias)(x))
            x = nn.max_pool(x, (3, 3), strides=(2, 2), padding="SAME")
        head = MLP(
            self.hidden_sizes, self.num_classes, use_bias=self.use_bias, dropout_rate=self.dropout_rate, name="head"
        )
        return head(x, train)


class NtkMLP(nn.Module):
    """h_l = σ(W_lᵀh_{l−1})/√m and Φ = W_{D+1}ᵀh_D, with no biases and weights that start N(0, 1).

    Attributes:
        width: m.
        depth: D, the number of hidden layers.
        activation: σ. The paper's runs use softplus, though its theorems ask for σ(0) = 0, as with tanh.
        output_scale: Multiplies Φ. The paper prints a further 1/√m, which `width ** -0.5` gives.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxbounds import models
        >>> model, x = models.NtkMLP(width=16), jnp.ones((5, 8, 8, 1))
        >>> model.apply(model.init(jax.random.key(0), x), x).shape
        (5, 1)
    """

    width: int = 250
    depth: int = 2
    activation: Callable[[jax.Array], jax.Array] = nn.softplus
    output_scale: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        if self.width < 1 or self.depth < 0:
            raise ValueError(f"width must be positive and depth from 0, not {self.width} and {self.depth}.")
        x, normal = x.reshape(x.shape[0], -1), nn.initializers.normal(1.0)
        for _ in range(self.depth):
            x = self.activation(nn.Dense(self.width, use_bias=False, kernel_init=normal)(x)) / math.sqrt(self.width)
        return nn.Dense(1, use_bias=False, kernel_init=normal)(x) * self.output_scale


class QuadraticNet(nn.Module):
    """Φ = (1/2m)·Σ_j a_j·⟨w_j, x⟩², with w_j starting N(0, I/d) and fixed signs: the first half 1, the rest −1.

    On the loss −y·Φ, with step size m and a fresh batch each step, it learns XOR in about log d steps.

    Attributes:
        width: m, an even number.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxbounds import models
        >>> model, x = models.QuadraticNet(), jnp.ones((5, 32))
        >>> model.apply(model.init(jax.random.key(0), x), x).shape
        (5, 1)
    """

    width: int = 20

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        if self.width < 2 or self.width % 2:
            raise ValueError(f"width must be even and positive, so that the signs sum to 0, not {self.width}.")
        x = x.reshape(x.shape[0], -1)
        x = nn.Dense(self.width, use_bias=False, kernel_init=nn.initializers.normal(x.shape[1] ** -0.5))(x)
        signs = jnp.repeat(jnp.array([[1], [-1]], x.dtype), self.width // 2, axis=0)
        return jnp.square(x) @ signs / (2 * self.width)
