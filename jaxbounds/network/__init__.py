"""The graph of a network, its effective weights and its gains."""

from jaxbounds.network._access import arrays_of, layers_of, leaves_of, paths_of, tree_of, with_arrays
from jaxbounds.network._alike import figures, known_call
from jaxbounds.network._arithmetic import Activation, Add, Bias, Mask, Scale, Shift
from jaxbounds.network._fingerprint import hashes_by_example
from jaxbounds.network._gains import gains, log_radii
from jaxbounds.network._graph import Graph, Masks, Node, Original
from jaxbounds.network._inputs import Examples, Inputs, as_rows, entries_of, input_tree, named_inputs
from jaxbounds.network._kernels import IDENTITY, Kernels, bind, match_reference
from jaxbounds.network._layer import GraphLayer
from jaxbounds.network._layout import Layout, Leaves
from jaxbounds.network._matrices import Axes, matrices, may_hold_matrices, of_stacks, stack_of
from jaxbounds.network._monitor import monitor
from jaxbounds.network._names import GENERIC_LEAF_NAMES, chosen_layers, layer_name, per_layer
from jaxbounds.network._net import Net, check_net, is_connected
from jaxbounds.network._operations import (
    Affine,
    Concat,
    Identity,
    Opaque,
    Operation,
    Part,
    Reshape,
    Shape,
    Sort,
    Take,
    Transpose,
)
from jaxbounds.network._operators import (
    Conv,
    Dense,
    Diagonal,
    Embedding,
    Kind,
    Operator,
    filter_matrix,
    matrix_norm,
    singular_values,
)
from jaxbounds.network._paths import log_path_norms
from jaxbounds.network._pooling import MaxPool, SumPool, Windows
from jaxbounds.network._program import Step, Value, compute, constant, derive, rearranged, steps_behind
from jaxbounds.network._stacks import Stack, Stored, each_once, plain_leaves, stored_matrices
from jaxbounds.network._ties import leaves_on, route, tied_layers
from jaxbounds.network._walk import walk
