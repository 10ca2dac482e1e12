"""The list of ops in docs/ops.md. `python -m tests.ops.manual` brings it up to date."""

import collections
import pathlib
import textwrap

import repertory.formats  # noqa: F401 (it registers some ops)
from repertory.graph.op import OPS

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "ops.md"
HEADING = "## Supported ops\n"
FAMILIES = {
    "Arithmetic": "arithmetic division bitwise comparisons casts broadcasting",
    "Mathematical functions": "transcendental special scientific",
    "Reductions, scans, sorting and counting": "reductions scans sorting counting segments sets",
    "Linear algebra": "matmul einsum linalg decompositions matrix_functions diagonals",
    "Shapes and constants": "shapes filling structure",
    "Slicing, joining and rearranging": "slicing joining padding reordering gathering scattering",
    "Neural networks": "activations convolution pooling patches normalization recurrent ctc "
    "alignments fused",
    "Quantisation": "fake_quantization quantization eight_bit",
    "Images": "images colours boxes outlines warping glimpses image_files",
    "Signals and audio": "fft audio",
    "Random numbers": "random sampling",
    "Strings": "strings tokens regexes scripts hashing text_formats",
    "TensorFlow Text": "text_splitting subwords",
    "Records, features and lookup tables": "examples sequence_examples tensor_ops features tables",
    "Ragged and sparse tensors": "ragged ragged_variants sparse sparse_math sparse_rows",
    "Lists and optionals": "lists optionals",
    "Variables and optimisers": "variables variable_parts optimizers",
    "Calls, control flow and diagnostics": "calls stablehlo control_flow diagnostics",
    "Old and special-purpose names": "aliases",
}


def listing():
    family_of = {module: name for name, modules in FAMILIES.items() for module in modules.split()}
    names = collections.defaultdict(list)
    for name in sorted(OPS):
        module = OPS[name].kind.__module__
        is_public = name.startswith("_Fused") or (name[0] != "_" and name != "FindDeviceOp")
        if is_public and module.startswith("repertory."):
            names[family_of[module.rpartition(".")[2]]].append(f"`{name}`")
    sections = [
        f"### {title}\n\n{textwrap.fill(', '.join(names[title]), 100)}\n" for title in FAMILIES
    ]
    return "\n".join([HEADING, *sections])


def current_page():
    return PAGE.read_text().partition(HEADING)[0] + listing()


if __name__ == "__main__":
    PAGE.write_text(current_page())
