"""A network's parameters as a short string of bytes, which `bounds.compression` turns into a guarantee.

Weights are rounded to multiples of a step, and a matrix may first be cut to a lower rank. The bound is about the
decoded network. It decodes to the same weights on every machine, but errors are counted in float32 on your device.
Leaves that the net does not read decode to zeros. Only floating-point leaves can be coded, at about 4 µs a weight.

**The byte format, version 1,** is one arithmetic-coded message and then a check byte, (1 + the sum of the others) mod
256. The net supplies paths and shapes. Leaves come in the order of their paths, without linen's `params/`.

- The version comes once, in Elias's gamma code.
- A leaf's step is (4 + i mod 4)·2^(⌊i/4⌋ − 2), for −240 ≤ i < 240. What is sent is i less the previous leaf's, or less
  0: the gamma code of 1 + its magnitude, and a sign.
- If the leaf can have a lower rank, one bit says whether it is sent as factors, and a fixed number give the rank.
- Whether each integer is zero is sent in row-major order, at the array's odds so far, times a learned factor for each
  row, column or other slice that it lies in.
- Its sign is one bit. Its magnitude, below 2²⁰, has its binary length in unary and its second digit, both adaptive,
  and its other digits plain.

A weight is reference + step × integer, where the integer may be an entry of the factors' product. Probabilities and
products are integer arithmetic, the multiple of the step is exact in float64, and IEEE 754 fixes the rounding to
float32. Store the reference too, since random initializers can differ between platforms and versions.

Missing bytes, further bytes and any one changed byte always raise `ValueError`. Heavier damage can pass as another
network, whose certificate is then valid for that one. Time and memory are bounded by the net's shapes.
"""

from jaxbounds._codec import decode
from jaxbounds.compression._encode import encode
from jaxbounds.compression._search import Compressed, compress

__all__ = ["Compressed", "compress", "decode", "encode"]
