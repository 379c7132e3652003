"""Hashes what a script has built, to name the variables that differ between its workers."""

import itertools
from pathlib import PurePath
from types import NoneType

import xxhash

from trialog._engine.state import finding
from trialog._engine.state.found import kinds, output_paths
from trialog._engine.state.found.graph import Node
from trialog._engine.state.found.names import name_of
from trialog._engine.state.found.tracker import Tracker

_PLAIN = (NoneType, bool, int, float, str, PurePath)
_MOST_FIELDS = 256
_MOST_VARIABLES = 1000


def fingerprint(tracker: Tracker, scopes: list[Node], began: tuple[float, ...]) -> dict[str, str]:
    """A hash for each variable, of its tensors and of the plain values at most one object deep.

    `began` has the clocks as the script began, since a reading of one is bound to differ.
    """
    # The processor's time is left out, since a learning rate could pass for it.
    spans = list(zip(began, finding.clocks(), strict=True))[:2]
    graph = tracker.graph
    tensors: dict[Node, list[bytes]] = {}
    for leaf in graph.nodes:
        if isinstance(leaf.kind, kinds.Array) and type(leaf.content) is bytes:
            for each in leaf.ancestors():
                tensors.setdefault(each, []).append(leaf.content)

    def text(value: object) -> str:
        is_steady = issubclass(type(value), _PLAIN) and not finding.is_time(value, spans)
        return output_paths.without_folder(repr(value)) if is_steady else ""

    hashes = {}
    for scope in scopes:
        for name, value in scope.kind.children(scope.built):
            if tracker.is_excluded(scope, name):
                continue
            node = graph.by_id.get(id(value))
            if node is None and issubclass(type(value), _PLAIN):
                hashes[name_of(scope, name)] = xxhash.xxh32_hexdigest(
                    text(value).encode(errors="replace")
                )
            elif node and node.is_watched and not isinstance(node.kind, kinds.Namespace):
                fields = (
                    () if isinstance(node.kind, kinds.Array) else node.kind.children(node.built)
                )
                parts = [text(it) for _, it in itertools.islice(fields, _MOST_FIELDS)]
                content = repr([parts, sorted(tensors.get(node, ()))])
                hashes[name_of(scope, name)] = xxhash.xxh32_hexdigest(
                    content.encode(errors="replace")
                )
    return dict(itertools.islice(hashes.items(), _MOST_VARIABLES))
