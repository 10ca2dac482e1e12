"""How `inspect` and `run` are told which model to load."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from typing import TYPE_CHECKING

from repertory.errors import InvalidArgumentError

if TYPE_CHECKING:
    from repertory.formats.tf.signature import ModelSignature


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a SavedModel's folder, or a frozen graph (.pb, .pbtxt)"
    )
    parser.add_argument("--tags", metavar="A,B", help="which of a SavedModel's graphs to load")
    for option, verb in (("--feed", "input"), ("--fetch", "output")):
        parser.add_argument(
            option,
            action="append",
            metavar="TENSOR",
            help=f"a frozen graph's {verb}, such as x:0; may be repeated (default: guessed)",
        )
    parser.add_argument(
        "--allow-links-to", metavar="FOLDER", help="let the model's symbolic links lead here"
    )


def load_signatures(arguments: argparse.Namespace) -> Mapping[str, ModelSignature]:
    from repertory.formats.graph_def import load_graph_def
    from repertory.formats.saved_model import load_saved_model
    from repertory.formats.tf.folder import as_path, is_saved_model

    path, links = as_path(arguments.model), arguments.allow_links_to
    if is_saved_model(path):
        if arguments.feed or arguments.fetch:
            raise InvalidArgumentError("--feed and --fetch are for frozen graphs, not SavedModels")
        return load_saved_model(path, arguments.tags, allow_links_to=links).signatures
    if arguments.tags:
        raise InvalidArgumentError("--tags is for SavedModels, not frozen graphs")
    graph = load_graph_def(path, arguments.feed, arguments.fetch, allow_links_to=links)
    return {graph.name: graph}
