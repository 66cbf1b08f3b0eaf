import gc
import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest

import tileq

STANDARD = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "BF16", "F16", "F32"]
# The gguf package decodes these, but does not encode them.
DECODED_ONLY = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]


def test_the_gguf_package_reads_ours(tmp_path, noise):
    model = tileq.Model(
        {"count": 7, "rate": 0.5, "on": True, "name": "naïve", "ids": [1, -2], "words": ["a", ""]},
        {name: tileq.quantize(noise(3, 512), name) for name in STANDARD + DECODED_ONLY},
    )
    tileq.write(model, tmp_path / "f")
    reader = gguf.GGUFReader(tmp_path / "f")
    assert {key: reader.fields[key].contents() for key in model.keys} == model.keys
    kinds = [reader.fields[key].types[-1].name for key in model.keys]
    assert kinds == ["UINT32", "FLOAT32", "BOOL", "STRING", "INT32", "STRING"]
    assert [tensor.tensor_type.name for tensor in reader.tensors] == list(model.tensors)
    for tensor in reader.tensors:
        theirs = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert np.array_equal(theirs, model.tensors[tensor.name].decode())


def test_we_read_the_gguf_package(tmp_path, noise):
    writer = gguf.GGUFWriter(tmp_path / "f", "llama")
    writer.add_custom_alignment(64)
    writer.add_uint16("small", 9)
    writer.add_float64("wide", 0.1)
    writer.add_array("nested", [[1, 2], [3]])
    expected = {}
    for name in STANDARD:
        kind = gguf.GGMLQuantizationType[name]
        stored = gguf.quantize(noise(2, 3, 64), kind)
        writer.add_tensor(name, stored, raw_dtype=kind)
        expected[name] = gguf.dequantize(stored, kind)
    writer.add_tensor("ids", np.arange(5, dtype=np.int32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    model = tileq.read(tmp_path / "f")
    assert (model.keys["small"], model.keys["small"].dtype) == (9, np.uint16)
    assert model.keys["wide"] == 0.1
    assert [part.tolist() for part in model.keys["nested"]] == [[1, 2], [3]]
    assert model.tensors["ids"].array.tolist() == [0, 1, 2, 3, 4]
    for name, weights in expected.items():
        assert model.tensors[name].type == name
        assert np.array_equal(model.tensors[name].decode(), weights)


@pytest.mark.parametrize("folder", ["checkpoints/mixtral", "quantized/gptq-4-act-order"])
def test_the_commands_files_come_back_byte_for_byte(tmp_path, data, folder):
    source = shutil.copytree(data / folder, tmp_path / "source")
    if not (source / "tokenizer.json").exists():
        tokenizer = {"model": {"vocab": {}, "merges": []}, "pre_tokenizer": {"type": "ByteLevel"}}
        (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    subprocess.run(["tileq", "convert", source, tmp_path / "a"], check=True)
    tileq.write(tileq.read(tmp_path / "a"), tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_tensors_are_views_that_outlive_their_model(tmp_path):
    path = tmp_path / "тест file"
    tileq.write(tileq.Model({}, {"w": tileq.Tensor.from_array(np.ones((2, 4), np.float32))}), path)
    view = tileq.read(path).tensors["w"].array
    gc.collect()
    assert not view.flags.writeable
    with path.open("r+b") as file:
        file.seek(-4, 2)
        file.write(np.float32(5).tobytes())
    assert view.tolist() == [[1, 1, 1, 1], [1, 1, 1, 5]]
    with pytest.raises(tileq.Error, match="checksum"):
        tileq.verify(path)


def test_keys_are_edited_in_place_and_keep_their_types(tmp_path, noise):
    path = tmp_path / "f"
    weights = noise(2, 32)
    keys = {"small": np.uint8(1), "real": np.float64(1), "gone": 1, "odd": "a\0\udcff", "none": []}
    tileq.write(tileq.Model(keys, {"w": tileq.Tensor.from_array(weights)}), path)
    model = tileq.read(path)
    model.keys.update(small=200, real=3, large=2**40, below=-1)
    del model.keys["gone"]
    tileq.write(model, path)

    edited = tileq.read(path)
    tileq.verify(path)
    assert "gone" not in edited.keys
    assert (edited.keys["odd"], edited.keys["none"]) == ("a\0\udcff", [])
    numbers = [edited.keys[key] for key in ("small", "real", "large", "below")]
    assert numbers == [200, 3, 2**40, -1]
    assert [number.dtype.name for number in numbers] == ["uint8", "float64", "int64", "int32"]
    assert np.array_equal(edited.tensors["w"].array, weights)


@pytest.mark.parametrize(
    ("key", "value", "error", "cause"),
    [
        ("small", 256, ValueError, "key small: it does not fit"),
        ("small", 1.5, ValueError, "key small: it does not fit"),
        ("new", 1e300, ValueError, "key new: it does not fit"),
        ("split.count", 2, tileq.Error, "layout"),
        ("new", None, TypeError, "key new"),
        ("new", ["a", 1], tileq.Error, "key new"),
        ("new", np.float16(1), TypeError, "float16"),
        ("", 1, tileq.Error, "empty name"),
        ("a\0b", 1, ValueError, "zero byte"),
        ("x" * 2000, 1, tileq.Error, "above the limit"),
        ("general.alignment", 3, tileq.Error, "power of two"),
    ],
)
def test_a_refused_write_loses_nothing(tmp_path, key, value, error, cause):
    path = tmp_path / "f"
    tileq.write(tileq.Model({"small": np.uint8(1)}), path)
    before = path.read_bytes()
    model = tileq.read(path)
    model.keys[key] = value
    with pytest.raises(error, match=cause):
        tileq.write(model, path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [before]


def test_a_broken_file_is_named(tmp_path, data):
    (tmp_path / "cut").write_bytes((data / "formats.gguf").read_bytes()[:-1000])
    for name, cause in (("cut", "cut short"), ("absent", "No such file")):
        with pytest.raises(tileq.Error, match=f"{name}: .*{cause}"):
            tileq.read(tmp_path / name)


def test_edits_with_plain_numbers_keep_the_types_that_engines_expect(tmp_path):
    path = tmp_path / "f"
    # llama-gguf-split leaves that count in a file that it has merged.
    keys = {"length": 8192, "kinds": [1], "scores": [0.5], "split.count": np.uint16(0)}
    tileq.write(tileq.Model(keys), path)
    model = tileq.read(path)
    model.keys["length"] = 8192 / 2
    model.keys["kinds"] = [*model.keys["kinds"], 3]
    model.keys["scores"] = [*model.keys["scores"], 0.1]
    tileq.write(model, path)
    edited = tileq.read(path).keys
    assert [edited[key].dtype.name for key in keys] == ["uint32", "int32", "float32", "uint16"]
    assert (edited["length"], edited["kinds"].tolist()) == (4096, [1, 3])


def test_a_shard_is_not_replaced_by_its_whole_model(tmp_path, data):
    split = ["--split-max-tensors", "12", data / "checkpoints/llama", tmp_path / "m", "COPY"]
    subprocess.run(["tileq", "quantize", *split], check=True)
    shard = min(tmp_path.iterdir())
    with pytest.raises(tileq.Error, match="shard's name"):
        tileq.write(tileq.read(shard), shard)
    tileq.verify(shard)


def test_a_name_that_c_would_cut_short_is_refused(tmp_path):
    path = tmp_path / "f"
    tileq.write(tileq.Model({"hidden": 1, "later": 2}), path)
    path.write_bytes(path.read_bytes().replace(b"hidden", b"\0idden"))
    with pytest.raises(tileq.Error, match="zero byte"):
        tileq.read(path)


def test_a_model_shows_as_one_short_line(data):
    assert len(repr(tileq.read(data / "written-by-0.1.gguf"))) < 100


def test_a_file_that_was_overwritten_in_place_is_refused(tmp_path, noise):
    tileq.write(tileq.Model({}, {"w": tileq.quantize(noise(64, 512), "Q8_0")}), tmp_path / "f")
    model = tileq.read(tmp_path / "f")
    (tmp_path / "f").write_bytes(b"cut short")
    with pytest.raises(tileq.Error, match="changed while"):
        model.tensors["w"].decode()
    with pytest.raises(tileq.Error, match="changed while"):
        tileq.write(model, tmp_path / "copy")


def test_each_matrix_of_a_stack_keeps_its_own_column_order(tmp_path, noise):
    plain = tileq.quantize(noise(3, 4, 64), "GPTQ4_G32")
    orders = np.argsort(noise(3, 64)).astype(np.int32)
    stack = tileq.Tensor(plain.type, plain.shape, plain.data, orders)
    tileq.write(tileq.Model({}, {"stack": stack}), tmp_path / "out")
    saved = tileq.read(tmp_path / "out").tensors["stack"]
    assert np.array_equal(saved.column_order, orders)
    assert np.array_equal(np.take_along_axis(saved.decode(), orders[:, None], -1), plain.decode())
