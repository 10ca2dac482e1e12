"""Writing graphs by hand, and changing copies of the fixtures."""

import contextlib
import shutil
import struct
import tracemalloc

import repertory as rp
from repertory.formats.tf.schema import messages
from repertory.formats.tf.sorted_table import extend_checksum, masked, read_table
from tests.models.cases import FIXTURES

INDEX = "variables/variables.index"
SHARD = "variables/variables.data-00000-of-00001"
FLOAT, STRING = "type: DT_FLOAT", "type: DT_STRING"


def fixture(name):
    return FIXTURES / name / "model"


def signatures(name):
    return rp.load_saved_model(fixture(name)).signatures


def copy_of(name, folder):
    return shutil.copytree(fixture(name), folder / "model")


@contextlib.contextmanager
def editing(model):
    """Yield the first graph of a SavedModel, and then save it."""
    file = model / "saved_model.pb"
    message = messages().SavedModel.FromString(file.read_bytes())
    yield message.meta_graphs[0]
    file.write_bytes(message.SerializeToString())


@contextlib.contextmanager
def allocating_little():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def node(name, op, *inputs, **attrs):
    """A node in the text format, with each attr's value in that format too."""
    fields = [f'name: "{name}" op: "{op}"', *(f'input: "{text}"' for text in inputs)]
    fields += [f'attr {{ key: "{key}" value {{ {value} }} }}' for key, value in attrs.items()]
    return f"node {{ {' '.join(fields)} }}"


def const(name, dtype, values, *shape):
    sizes = " ".join(f"dim {{ size: {size} }}" for size in shape)
    tensor = f"tensor {{ dtype: {dtype} tensor_shape {{ {sizes} }} {values} }}"
    return node(name, "Const", dtype=f"type: {dtype}", value=tensor)


def load_nodes(folder, *nodes, **options):
    (file := folder / "graph.pbtxt").write_text("\n".join(nodes))
    return rp.load_graph_def(file, **options)


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def block_of(pairs):
    entries = (b"\0" + varint(len(k)) + varint(len(v)) + k + v for k, v in pairs)
    return b"".join(entries) + struct.pack("<II", 0, 1)


def table_of(block, compression=b"\0"):
    """An index file around one block, with checksums that match whatever the block holds."""

    def sealed(data):
        return data + struct.pack("<I", masked(extend_checksum(0, data)))

    body = sealed(block + compression)
    index = block_of([(b"\xff", varint(0) + varint(len(block)))])
    footer = (b"\0\0" + varint(len(body)) + varint(len(index))).ljust(40, b"\0")
    return body + sealed(index + b"\0") + footer + struct.pack("<Q", 0xDB4775248B80FB57)


@contextlib.contextmanager
def editing_index(model):
    """Yield a checkpoint's entries by key, and then save them."""
    table = read_table((model / INDEX).read_bytes())
    header = table.pop(b"")
    entries = {key: messages().CheckpointEntry.FromString(data) for key, data in table.items()}
    yield entries
    pairs = [(key, entry.SerializeToString()) for key, entry in entries.items()]
    (model / INDEX).write_bytes(table_of(block_of([(b"", header), *pairs])))
