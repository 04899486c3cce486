"""Properties of the path from the root to each node, which the SHAP kernels share."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from swift_airflow.core.kernels import kernel
from swift_airflow.core.trees.forest import FEATURE, LEAF, RIGHT, Forest

# The columns of NodePaths.links, which describe the edge into a node. An edge has the index of the
# node that it enters. PREVIOUS_EDGE is the nearest ancestor edge on the same feature, or -1.
# FEATURE_SLOT is the index of that feature among the path's PATH_WIDTH distinct features.
PARENT, PREVIOUS_EDGE, FEATURE_SLOT, PATH_WIDTH = range(4)


@dataclass(eq=False)
class NodePaths:
    links: np.ndarray  # (nodes, 4)
    edge_fractions: np.ndarray  # (nodes,): the node's cover, as a fraction of its parent's
    path_fractions: np.ndarray  # (nodes,): the product of those on the incoming edge's feature
    max_widths: np.ndarray  # (trees,): the maximum PATH_WIDTH

    @classmethod
    def from_forest(cls, forest: Forest) -> Self:
        links = np.full((len(forest.nodes), 4), -1, np.int32)
        links[:, PATH_WIDTH] = 0
        edge_fractions, path_fractions = np.ones((2, len(links)))
        _trace_paths(forest.nodes, forest.cover, links, edge_fractions, path_fractions)
        max_widths = np.maximum.reduceat(links[:, PATH_WIDTH], forest.roots[:-1])
        return cls(links, edge_fractions, path_fractions, max_widths)

    def compute_quadrature(self) -> tuple[np.ndarray, np.ndarray]:
        """Compute Gauss-Legendre points and weights on [0, 1]. Row q holds the q-point rule.

        A Shapley weight is the integral of a polynomial of degree PATH_WIDTH - 1, so the rule with
        ceil(PATH_WIDTH / 2) points is exact.
        """
        max_points = (int(self.max_widths.max()) + 1) // 2
        points, weights = np.zeros((2, max_points + 1, max_points + 1))
        for count in range(1, max_points + 1):
            x, w = np.polynomial.legendre.leggauss(count)
            points[count, :count], weights[count, :count] = (x + 1) / 2, w / 2
        return points, weights


@kernel
def _trace_paths(
    nodes: np.ndarray,
    cover: np.ndarray,
    links: np.ndarray,
    edge_fractions: np.ndarray,
    path_fractions: np.ndarray,
) -> None:
    for node in range(len(nodes)):
        feature = nodes[node, FEATURE]
        if feature == LEAF:
            continue
        previous = node
        while links[previous, PARENT] >= 0 and nodes[links[previous, PARENT], FEATURE] != feature:
            previous = links[previous, PARENT]
        is_repeated = links[previous, PARENT] >= 0
        width = links[node, PATH_WIDTH]
        total_cover = cover[node + 1] + cover[nodes[node, RIGHT]]
        for child in (node + 1, np.int64(nodes[node, RIGHT])):
            links[child, PARENT] = node
            links[child, PREVIOUS_EDGE] = previous if is_repeated else -1
            links[child, FEATURE_SLOT] = links[previous, FEATURE_SLOT] if is_repeated else width
            links[child, PATH_WIDTH] = width + (0 if is_repeated else 1)
            fraction = cover[child] / total_cover if total_cover > 0 else 0.5
            edge_fractions[child] = fraction
            path_fractions[child] = fraction * (path_fractions[previous] if is_repeated else 1.0)
