"""Finding a model, telling what a wrong file is, and keeping a model inside its folder."""

import gc
import gzip
import os
import shutil
import threading
import time
import zipfile

import numpy as np
import pytest
from google.protobuf import text_format

import repertory as rp
from repertory import errors
from repertory.formats.tf.functions import Functions
from repertory.formats.tf.schema import messages
from tests.models.cases import FIXTURES, Case
from tests.models.files import (
    INDEX,
    SHARD,
    STRING,
    const,
    copy_of,
    editing,
    fixture,
    node,
    signatures,
)

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def test_paths_that_lead_to_a_model(tmp_path):
    version = shutil.copytree(fixture("dense"), tmp_path / "mödel [v2]" / "0003")
    for path in (version, str(version), version / "saved_model.pb", version.parent):
        model = rp.load_saved_model(path)
        assert (model.path, model.tags) == (version, ("serve",))


def test_litter_beside_the_one_version_is_ignored(tmp_path):
    for name in ("12", "temp-13", "__MACOSX/12"):
        shutil.copytree(fixture("dense"), tmp_path / name)
    assert rp.load_saved_model(tmp_path).path == tmp_path / "12"


@pytest.mark.parametrize("load", ["load_saved_model", "load_graph_def"])
@pytest.mark.parametrize("name", [INDEX, SHARD, "keras_metadata.pb"])
def test_a_part_of_a_model_points_to_the_whole(tmp_path, load, name):
    (part := copy_of("dense", tmp_path) / name).touch()
    with pytest.raises(errors.InvalidArgumentError, match=r"only a part.*Load .*model$"):
        getattr(rp, load)(part)


def test_a_frozen_graph_may_be_named_saved_model(tmp_path):
    text = (FIXTURES / "frozen" / "model.pbtxt").read_text()
    message = text_format.Parse(text, messages().GraphDef(), allow_unknown_field=True)
    (file := tmp_path / "saved_model.pb").write_bytes(message.SerializeToString())
    graph = rp.load_graph_def(file, "hidden", "p")
    assert graph([[0, 0]])["p"].tolist() == [[0.5, 0.5]]
    with pytest.raises(errors.InvalidArgumentError, match="use load_graph_def"):
        rp.load_saved_model(tmp_path)


def test_a_model_whose_only_state_is_a_table_needs_its_checkpoint(tmp_path):
    nodes = [
        node("table", "MutableHashTableV2", key_dtype=STRING, value_dtype=STRING),
        node("prefix", "Placeholder", dtype=STRING),
        const("keys", "DT_STRING", 'string_val: ["table-keys", "table-values"]', 2),
        const("parts", "DT_STRING", "", 2),
        node(
            "saved", "RestoreV2", "prefix", "keys", "parts", dtypes=f"list {{ {STRING} {STRING} }}"
        ),
        node(
            "restore", "LookupTableImportV2", "table", "saved", "saved:1", Tin=STRING, Tout=STRING
        ),
    ]
    saver = 'saver_def { filename_tensor_name: "prefix:0" restore_op_name: "restore" }'
    text = f"meta_graphs {{ graph_def {{ {' '.join(nodes)} }} {saver} }}"
    (tmp_path / "saved_model.pbtxt").write_text(text)
    with pytest.raises(errors.NotFoundError, match=r"variables\.index is missing"):
        rp.load_saved_model(tmp_path)


def test_a_v1_checkpoint_is_named(tmp_path):
    index = copy_of("dense", tmp_path) / INDEX
    index.rename(index.with_suffix(""))
    with pytest.raises(errors.UnimplementedError, match="V1 checkpoint"):
        rp.load_saved_model(tmp_path / "model")


def test_a_text_model_may_spell_out_its_assets(tmp_path):
    binary = copy_of("tf1_text", tmp_path) / "saved_model.pb"
    message = messages(for_text=True).SavedModel.FromString(binary.read_bytes())
    graph = message.meta_graphs[0]
    graph.ClearField("asset_file_def")
    for packed in graph.collection_def["saved_model_assets"].any_list.value:
        asset = messages().Asset.FromString(packed.value)
        packed.Clear()
        packed.asset.ParseFromString(asset.SerializeToString())
    text = text_format.MessageToString(message)
    assert " asset {" in text
    text = text.replace(" asset {", " [type.googleapis.com/tensorflow.AssetFileDef] {")
    binary.with_suffix(".pbtxt").write_text(text)
    binary.unlink()
    assert rp.load_saved_model(binary.parent).signatures["serving_default"](["sat"])["ids"] == [2]


def test_a_relative_path_finds_its_assets(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_of("tf1_text", tmp_path))
    model = rp.load_saved_model("saved_model.pb")
    assert model.signatures["serving_default"](["sat"])["ids"] == [2]


def test_a_loaded_model_needs_its_files_no_more(tmp_path):
    loaded = rp.load_saved_model(model := copy_of("tf1_state", tmp_path))
    shutil.rmtree(model)
    assert loaded.signatures["read"]()["count"] == 10


def test_a_text_model_with_functions(tmp_path):
    binary = copy_of("dense", tmp_path) / "saved_model.pb"
    message = messages(for_text=True).SavedModel.FromString(binary.read_bytes())
    binary.with_suffix(".pbtxt").write_text(text_format.MessageToString(message))
    binary.unlink()
    loaded = [rp.load_saved_model(path) for path in (binary.parent, fixture("dense"))]
    np.testing.assert_equal(*(m.signatures["serving_default"]([[1, 2, 3, 4]]) for m in loaded))


@pytest.mark.parametrize("name", ["dense", "frozen", "tf1_control_flow", "tf1_text"])
def test_the_parsed_file_is_freed_as_soon_as_the_model_is_loaded(name):
    gc.collect()
    gc.disable()
    try:
        before = sum(type(item) is Functions for item in gc.get_objects())
        loaded = Case(FIXTURES / name).load()
        assert loaded and sum(type(item) is Functions for item in gc.get_objects()) == before
    finally:
        gc.enable()


def test_several_versions_are_not_guessed_among(tmp_path):
    for version in ("1", "2"):
        shutil.copytree(fixture("dense"), tmp_path / version)
    with pytest.raises(errors.InvalidArgumentError, match=r"Choose among .*1, .*2"):
        rp.load_saved_model(tmp_path)


def test_tags_choose_a_graph():
    def answer(tags):
        return rp.load_saved_model(fixture("tf1_module"), tags).signatures["default"](["a"])["y"]

    assert (answer(None) == answer([])).all()
    assert (answer("train") == -answer([])).all()
    with pytest.raises(errors.NotFoundError, match=r"Pass tags=\['train'\] or tags=\[\]"):
        answer(["serve", "gpu"])
    with pytest.raises(errors.InvalidArgumentError, match="tags should be"):
        answer(3)


@pytest.mark.parametrize("load", ["load_saved_model", "load_graph_def"])
@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("model.h5", b"\x89HDF\r\n\x1a\n", "HDF5.*model.export"),
        ("renamed.pb", b"\x89HDF\r\n\x1a\n", "HDF5"),
        ("model.keras", b"PK\x03\x04", "Keras archive.*model.export"),
        ("model.tflite", b"\x1c\0\0\0TFL3", "TensorFlow Lite.*rp.kernel"),
        ("renamed.pb", b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        ("model.onnx", b"\x08\x07\x12\x07pytorch", "ONNX.*rp.kernel"),
        ("renamed.pb", b"\x08\x07\x12\x07pytorch", "ONNX"),
        ("model.tar.gz", gzip.compress(b"", mtime=0), "Unpack it"),
        ("model.ckpt.meta", b"", "checkpoint"),
        ("download.pb", b"\n<!DOCTYPE html>", "web page"),
    ],
)
def test_other_formats_are_named(tmp_path, load, name, content, advice):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(errors.InvalidArgumentError, match=advice):
        getattr(rp, load)(tmp_path / name)


def test_a_folder_with_another_format_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "best.keras", "w") as archive:
        archive.writestr("metadata.json", "{}")
    with pytest.raises(errors.InvalidArgumentError, match="Keras archive"):
        rp.load_saved_model(tmp_path)


def test_each_loader_points_to_the_other(tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match="use load_saved_model"):
        rp.load_graph_def(fixture("dense") / "saved_model.pb")
    with pytest.raises(errors.InvalidArgumentError, match="use load_graph_def"):
        rp.load_saved_model(FIXTURES / "frozen" / "model.pbtxt")
    shutil.copy(fixture("dense") / "saved_model.pb", tmp_path / "renamed.pb")
    with pytest.raises(errors.InvalidArgumentError, match="use load_saved_model"):
        rp.load_graph_def(tmp_path / "renamed.pb")


def test_paths_that_lead_nowhere(tmp_path):
    with pytest.raises(errors.NotFoundError, match=r"no saved_model\.pb"):
        rp.load_saved_model(tmp_path)
    with pytest.raises(errors.NotFoundError, match="does not exist"):
        rp.load_saved_model(tmp_path / "absent")
    with pytest.raises(errors.InvalidArgumentError, match="Expected the path"):
        rp.load_saved_model(None)


@pytest.mark.parametrize("name", ["saved_model.pb", INDEX, SHARD])
@pytest.mark.parametrize(
    ("damage", "advice"),
    [
        (lambda data: LFS_POINTER.encode(), "git lfs pull"),
        (lambda data: data[: len(data) // 2], "truncated.*again"),
        (lambda data: b"", "truncated.*again"),
    ],
    ids=["pointer", "half", "empty"],
)
def test_a_damaged_file_is_named(tmp_path, name, damage, advice):
    file = copy_of("dense", tmp_path) / name
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(errors.DataLossError, match=f"{file.name}.*{advice}"):
        rp.load_saved_model(tmp_path / "model")


@pytest.mark.parametrize(
    ("model", "name"),
    [("dense", INDEX), ("tf2_sharded", "variables/*-00001-of-*"), ("tf1_text", "assets/words.txt")],
)
def test_a_missing_file_is_named(tmp_path, model, name):
    (file,) = copy_of(model, tmp_path).glob(name)
    file.unlink()
    with pytest.raises(errors.NotFoundError, match=f"{file.name} is missing.*again"):
        rp.load_saved_model(tmp_path / "model")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_waited_for(tmp_path):
    (shard := copy_of("dense", tmp_path) / SHARD).unlink()
    os.mkfifo(shard)
    with pytest.raises(errors.InvalidArgumentError, match="not a regular file"):
        rp.load_saved_model(tmp_path / "model")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"cat\t0.5\n\nsat\t1", "Line 2 .* is empty"),
        (b"cat 0.5", "Line 1 .* column 1"),
        (b"cat\t0.5\rsat\t1", "CR alone"),
        ("cat\t0.5".encode("utf-16"), "UTF-16"),
        (b"", "weights.tsv is empty"),
    ],
)
def test_a_bad_vocabulary_is_named(tmp_path, content, reason):
    (copy_of("tf1_text", tmp_path) / "assets/weights.tsv").write_bytes(content)
    with pytest.raises(errors.Error, match=reason):
        rp.load_saved_model(tmp_path / "model")


@pytest.mark.parametrize("content", [b"the\ncat\nsat", b"the\r\ncat\r\nsat\r\n\r\n"])
def test_line_endings_of_a_vocabulary_do_not_matter(tmp_path, content):
    (copy_of("tf1_text", tmp_path) / "assets/words.txt").write_bytes(content)
    serve = rp.load_saved_model(tmp_path / "model").signatures["serving_default"]
    expected = signatures("tf1_text")["serving_default"](["sat", "dog"])["ids"].tolist()
    assert serve(["sat", "dog"])["ids"].tolist() == expected == [2, expected[1]]


@pytest.mark.parametrize("is_absolute", [False, True])
def test_an_asset_cannot_be_outside_the_folder(tmp_path, is_absolute):
    (outside := tmp_path / "outside.txt").write_text("private\n")
    with editing(model := copy_of("tf1_text", tmp_path)) as graph:
        graph.asset_file_def.add(filename=str(outside) if is_absolute else "../../outside.txt")
    with pytest.raises(errors.PermissionDeniedError, match="outside the model's folder"):
        rp.load_saved_model(model)


def test_a_path_in_a_constant_cannot_be_outside_the_folder(tmp_path):
    (outside := tmp_path / "outside.txt").write_text("private\t1\n")
    with editing(model := copy_of("tf1_text", tmp_path)) as graph:
        del graph.collection_def["saved_model_assets"]
        for attr in (attr for item in graph.graph_def.node for attr in item.attr):
            if attr.value.tensor.string_val == [b"words.txt"]:
                attr.value.tensor.string_val[0] = bytes(outside)
    with pytest.raises(errors.PermissionDeniedError, match="outside the model's folder"):
        rp.load_saved_model(model)


@pytest.mark.parametrize("name", ["saved_model.pb", SHARD, "variables"])
def test_a_link_out_of_the_folder_needs_permission(tmp_path, name):
    link, store = copy_of("dense", tmp_path) / name, tmp_path / "store"
    store.mkdir()
    link.symlink_to(link.rename(store / "moved"))
    with pytest.raises(errors.PermissionDeniedError, match="allow_links_to"):
        rp.load_saved_model(tmp_path / "model")
    assert rp.load_saved_model(tmp_path / "model", allow_links_to=store).signatures


def test_a_hugging_face_cache_may_link_to_its_own_blobs(tmp_path):
    repository = tmp_path / "models--someone--dense"
    shard = copy_of("dense", repository / "snapshots") / SHARD
    (repository / "blobs").mkdir()
    shard.symlink_to(shard.rename(repository / "blobs" / "0a1b"))
    assert rp.load_saved_model(repository / "snapshots" / "model").signatures


def test_a_model_that_prints_to_a_file_writes_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert signatures("tf2_signatures")["mixed"](count=[2], text="a", weight=3)["scaled"] == [6]
    assert not list(tmp_path.iterdir())


def test_loading_beside_another_thread_gives_up_the_gil(monkeypatch):
    sleepers = []
    monkeypatch.setattr("repertory.mailbox.breathing.BREATH_INTERVAL", 0)
    monkeypatch.setattr(time, "sleep", lambda seconds: sleepers.append(threading.current_thread()))
    loader = threading.Thread(target=signatures, args=["dense"])
    loader.start()
    loader.join()
    assert sleepers.count(loader) > 100
