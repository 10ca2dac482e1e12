"""Whatever a checkpoint's bytes are, the answer is the saved value or one of our errors."""

import contextlib
import random
import shutil

import cramjam
import numpy as np
import pytest

import repertory as rp
from repertory import errors
from repertory.formats.tf.checkpoint import Checkpoint
from repertory.formats.tf.folder import Folder
from repertory.formats.tf.sorted_table import read_table
from tests.models.files import (
    INDEX,
    SHARD,
    allocating_little,
    block_of,
    copy_of,
    editing_index,
    fixture,
    table_of,
    varint,
)

W1 = b"w1/.ATTRIBUTES/VARIABLE_VALUE"


def mutated(data, choices):
    data, at = bytearray(data), choices.randrange(len(data))
    match choices.randrange(4):
        case 0:
            data[at] ^= 1 << choices.randrange(8)
        case 1:
            data[at] = choices.choice([0, 1, 7, 127, 128, 255])
        case 2:
            data[at : at + 1] = varint(2 ** choices.randrange(64) - choices.randrange(2))
        case 3:
            del data[at : at + choices.choice([1, 3, len(data)])]
    return bytes(data)


def read_everything(model, keys):
    with contextlib.ExitStack() as files:
        checkpoint = Checkpoint(Folder(model), "variables/variables", files)
        values = {key: checkpoint.read(key) for key in keys}
        checkpoint.verify_the_rest()
        return values


@pytest.mark.parametrize("position", [0, -1], ids=["needed", "not needed"])
def test_a_flipped_bit_fails_its_checksum(tmp_path, position):
    data = bytearray((shard := copy_of("dense", tmp_path) / SHARD).read_bytes())
    data[position] ^= 1
    shard.write_bytes(data)
    with pytest.raises(errors.DataLossError, match=f"{shard.name} is corrupt.*checksum.*again"):
        rp.load_saved_model(tmp_path / "model")


def test_another_models_checkpoint_is_refused(tmp_path):
    model = copy_of("dense", tmp_path)
    shutil.copytree(fixture("tf2_state") / "variables", model / "variables", dirs_exist_ok=True)
    with pytest.raises(errors.NotFoundError, match="belongs to another model"):
        rp.load_saved_model(model)


def test_a_variable_of_another_shape_is_refused(tmp_path):
    with editing_index(model := copy_of("dense", tmp_path)) as entries:
        entries[W1].shape.dim[0].size, entries[W1].shape.dim[1].size = 8, 4
    with pytest.raises(errors.InvalidArgumentError, match=r"is float32\[4,8\], but .*\[8,4\]"):
        rp.load_saved_model(model)


@pytest.mark.parametrize(
    "claim",
    [
        lambda entry: setattr(entry, "size", 2**40),
        lambda entry: setattr(entry, "size", -1),
        lambda entry: setattr(entry, "offset", 2**62),
        lambda entry: entry.shape.dim.add(size=2**28),
        lambda entry: entry.shape.dim.add(size=2**62),
        lambda entry: entry.shape.dim.add(size=-1),
        lambda entry: entry.slices.add(),
    ],
)
def test_claimed_sizes_are_checked_before_allocating(tmp_path, claim):
    with editing_index(model := copy_of("dense", tmp_path)) as entries:
        claim(entries[W1])
    with allocating_little(), pytest.raises(errors.DataLossError):
        rp.load_saved_model(model)


def test_a_compressed_index():
    pairs = [(b"a", b"1" * 300), (b"b", b"2")]
    block = bytes(cramjam.snappy.compress_raw(block_of(pairs)))
    assert read_table(table_of(block, b"\1")) == dict(pairs)
    with allocating_little(), pytest.raises(errors.DataLossError):
        read_table(table_of(varint(2**31) + block[2:], b"\1"))


@pytest.mark.parametrize("rounds", [150, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["tf1_state", "tf2_sharded"])
def test_fuzzed_checkpoints(tmp_path, name, rounds):
    """Half the rounds renew the index's checksums, so that the damage gets past them."""
    model, choices = copy_of(name, tmp_path), random.Random(rounds)
    originals = {file: file.read_bytes() for file in sorted((model / "variables").iterdir())}
    table = read_table(originals[model / INDEX])
    keys = [key for key in table if key and key[0]]
    expected, refusals = read_everything(model, keys), 0
    with allocating_little():
        for number in range(rounds):
            file = model / INDEX if number % 4 else choices.choice(list(originals))
            if number % 4 == 1:
                damaged = table_of(mutated(block_of(table.items()), choices))
            elif number % 4 == 3:
                key = choices.choice(list(table))
                damaged = table_of(block_of({**table, key: mutated(table[key], choices)}.items()))
            else:
                damaged = mutated(originals[file], choices)
            file.write_bytes(damaged)
            try:
                values = read_everything(model, keys)
            except errors.Error:
                refusals += 1
            else:
                if number % 2 == 0:
                    np.testing.assert_equal(values, expected)
            file.write_bytes(originals[file])
    assert refusals > rounds // 2


@pytest.mark.parametrize("rounds", [20, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["tf1_control_flow", "tf1_text", "tf2_state"])
def test_fuzzed_graphs_load_or_raise_our_errors(tmp_path, name, rounds):
    file, choices = copy_of(name, tmp_path) / "saved_model.pb", random.Random(rounds)
    original, loaded = file.read_bytes(), 0
    for _ in range(rounds):
        data = bytearray(original)
        for _ in range(3):
            data[choices.randrange(len(data))] ^= 1 << choices.randrange(3)
        file.write_bytes(data)
        with contextlib.suppress(errors.Error):
            loaded += bool(rp.load_saved_model(file).signatures)
    assert 0 < loaded < rounds
