import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tileq


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("type", "bits"), [("iq4_k", 4.5), ("IQ5_K", 5.5), ("Q8_0", 8.5)])
def test_quantizing_keeps_what_its_bits_allow(noise, type, bits):
    weights = noise(2, 9, 512)
    tensor = tileq.quantize(weights, type)
    assert (tensor.type, tensor.shape) == (type.upper(), weights.shape)
    assert tensor.data.shape == (2, 9, 512 * bits / 8)
    assert 2**-bits < relative_error(tensor.decode(), weights) < 2 ** (1 - bits)


def test_layout_type_and_threads_change_no_byte(noise):
    weights = noise(300, 256)
    expected = tileq.quantize(weights, "IQ4_K", threads=1).data
    for same in (np.asfortranarray(weights), weights.astype(">f8"), weights.tolist()):
        assert np.array_equal(tileq.quantize(same, "IQ4_K", threads=3).data, expected)


def test_an_interleaved_type_holds_its_plain_ones_weights(noise):
    weights, x = noise(2, 12, 256), noise(3, 256)
    mixed, plain = (tileq.quantize(weights, type) for type in ("iq4_k_r4", "iq4_k"))
    assert (mixed.type, mixed.data.shape) == ("IQ4_K_R4", plain.data.shape)
    assert not np.array_equal(mixed.data, plain.data)
    assert np.array_equal(mixed.decode(), plain.decode())
    matrices = (tileq.Tensor(each.type, (12, 256), each.data[1]) for each in (mixed, plain))
    assert np.array_equal(*(tileq.Matrix(each, borrow=True).multiply(x) for each in matrices))
    with pytest.raises(ValueError, match="6 rows, but IQ4_K_R4 needs a multiple of 4"):
        tileq.quantize(noise(2, 6, 256), "IQ4_K_R4")


def test_important_columns_are_fitted_more_closely(noise):
    weights = noise(64, 256)
    important = np.arange(256) % 16 == 0
    plain = tileq.quantize(weights, "IQ3_K").decode()
    guided = tileq.quantize(weights, "IQ3_K", importance=1 + 99 * important).decode()
    errors = [relative_error(each[:, important], weights[:, important]) for each in (guided, plain)]
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize("shape", [(512,), (3, 512), (2, 70, 512)])
def test_a_product_is_that_of_the_decoded_weights(noise, shape):
    tensor = tileq.quantize(noise(1000, 512), "IQ4_K", effort=0)
    x = noise(*shape)
    expected = x.astype(np.float64) @ tensor.decode().T
    fast = tileq.Matrix(tensor).multiply(x)
    assert fast.shape == expected.shape
    assert relative_error(fast, expected) < 0.012
    assert relative_error(tileq.Matrix(tensor, exact=True).multiply(x), expected) < 1e-5
    assert np.array_equal(tileq.Matrix(tensor, borrow=True).multiply(x, threads=3), fast)


def test_threads_share_a_matrix(noise):
    matrix = tileq.Matrix(tileq.quantize(noise(200, 256), "Q4_0"))
    inputs = [noise(1 + i, 256) for i in range(32)]
    with ThreadPoolExecutor(4) as pool:
        for x, product in zip(inputs, pool.map(matrix.multiply, inputs), strict=True):
            assert np.array_equal(product, matrix.multiply(x))
    assert matrix.multiply(np.empty((0, 256))).shape == (0, 200)


def test_python_runs_during_a_product(noise, monkeypatch):
    matrix = tileq.Matrix(tileq.Tensor.from_array(noise(2048, 2048)))
    x = noise(2048, 2048)
    out = np.zeros((2048, 2048), np.float32)
    monkeypatch.setattr(np, "empty", lambda *_: out)
    worker = threading.Thread(target=matrix.multiply, args=(x,), kwargs={"threads": 1})
    seen_half_done = False
    worker.start()
    while worker.is_alive():
        seen_half_done |= bool(out[0, 0] != 0 and out[-1, -1] == 0)
    assert seen_half_done


def test_bad_input_is_an_exception_that_names_the_cause(noise):
    weights = noise(4, 256)
    spoiled = weights.copy()
    spoiled[2, 5] = np.nan
    good = tileq.quantize(weights, "Q4_0")
    for error, cause, call in [
        (tileq.Error, "unknown type 'Q9'", lambda: tileq.quantize(weights, "Q9")),
        (tileq.Error, "cannot encode IQ2_BN", lambda: tileq.quantize(weights, "IQ2_BN")),
        (tileq.Error, "multiple of 256", lambda: tileq.quantize(weights[:, :96], "IQ4_K")),
        (tileq.Error, "row 2 holds a NaN", lambda: tileq.quantize(spoiled, "IQ4_K")),
        (tileq.Error, "row 2", lambda: tileq.Matrix(tileq.Tensor.from_array(spoiled))),
        (
            tileq.Error,
            "needs 720 bytes",
            lambda: tileq.Tensor("Q4_0", (5, 256), good.data).decode(),
        ),
        (ValueError, "importance", lambda: tileq.quantize(weights, "Q4_0", importance=[1])),
        (ValueError, "256 long", lambda: tileq.Matrix(good).multiply(noise(255))),
        (TypeError, "complex", lambda: tileq.quantize(weights * 1j, "Q4_0")),
        (TypeError, "contiguous", lambda: tileq.Tensor("Q4_0", (2, 256), good.data[::2])),
        (TypeError, "from_array", lambda: tileq.Matrix(weights)),
        (TypeError, "tensor w must be", lambda: tileq.write(tileq.Model({}, {"w": weights}), "")),
        (TypeError, "decode", lambda: good.array),
    ]:
        with pytest.raises(error, match=cause):
            call()


def quantized_bytes(weights):
    return tileq.quantize(weights, "IQ4_K", threads=2).data.tobytes()


def test_a_forked_child_can_use_threads(noise):
    weights = noise(1024, 1024)
    expected = quantized_bytes(weights)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(quantized_bytes, (weights,)).get(timeout=60) == expected
