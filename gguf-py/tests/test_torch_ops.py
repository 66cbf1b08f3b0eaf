"""The custom ops under tileq.torch.Linear: gradients, compiling, state, and the CUDA path."""

import contextlib
import copy
import gc
import pickle
import shutil
import subprocess
import sys
import tempfile
import weakref
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import numpy as np
import pytest

import tileq
from tileq import _library as c

torch = pytest.importorskip("torch")

from tileq._torch import ops, prepared  # noqa: E402
from tileq._torch.packed import Packed  # noqa: E402
from tileq.torch import Linear  # noqa: E402


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= 1e-5 * expected.norm()


@pytest.fixture
def floats(noise):
    return lambda *shape: torch.from_numpy(noise(*shape))


def test_importing_tileq_does_not_import_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, tileq; assert 'torch' not in sys.modules"], check=True
    )


@pytest.mark.parametrize("type", ["IQ4_K", "IQ4_K_R4", "IQ2_KT", "F16"])
def test_the_gradient_is_that_of_the_decoded_weights_a_piece_at_a_time(floats, monkeypatch, type):
    tensor = tileq.quantize(floats(40, 256), type)
    weights, x, upstream = torch.from_numpy(tensor.decode()), floats(2, 3, 256), floats(2, 3, 40)
    pieces, decode = [], c.decode
    monkeypatch.setattr(ops, "PIECE_WEIGHTS", 15 * 256)
    monkeypatch.setattr(c, "decode", lambda *given: pieces.append(given[2]) or decode(*given))
    Linear(tensor)(x.requires_grad_()).backward(upstream)
    assert_close(x.grad, upstream @ weights)
    assert pieces == [15, 15, 10]


def test_a_forward_derivative_is_refused_and_not_zero(floats):
    layer, x = Linear(tileq.quantize(floats(8, 256), "Q8_0")), floats(1, 256)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(layer, (x,), (x,))


@pytest.mark.filterwarnings("ignore")
def test_whatever_records_a_layer_sees_the_op(floats):
    from torch.fx.experimental.proxy_tensor import make_fx

    layer = Linear(tileq.quantize(floats(8, 32), "Q8_0"), exact=True)
    first, second = floats(3, 32), floats(3, 32)
    traced = torch.jit.trace(lambda x: layer(x), first)
    for recorded in (traced, make_fx(layer)(first), torch.vmap(layer)):
        assert_close(recorded(second), layer(second))
    with torch.autograd.profiler.profile() as profile:
        layer(first)
    assert "tileq::matmul" in [event.name for event in profile.function_events]


def test_each_row_meets_its_expert(floats):
    tensor = tileq.quantize(floats(4, 8, 256), "IQ4_K")
    x, experts = floats(5, 256).requires_grad_(), torch.tensor([3, 0, 3, 1, 0])
    out = Packed.copy(tensor).multiply(x, True, experts)
    expected = torch.einsum("trc,tc->tr", torch.from_numpy(tensor.decode())[experts], x)
    assert_close(out, expected)
    upstream = floats(5, 8)
    assert_close(*(torch.autograd.grad(each, x, upstream)[0] for each in (out, expected)))
    for wrong in (-1, 4):
        with pytest.raises(IndexError, match=f"no expert {wrong} among 4"):
            Packed.copy(tensor).multiply(x, True, experts.where(experts != 1, wrong))


def test_each_expert_may_have_its_own_column_order(data, floats, tmp_path):
    shutil.copytree(data / "quantized" / "gptq-4-act-order", tmp_path / "source")
    shutil.copy(data / "checkpoints" / "llama" / "tokenizer.json", tmp_path / "source")
    tileq.convert(tmp_path / "source", tmp_path / "model.gguf")
    tensors = tileq.read(tmp_path / "model.gguf").tensors.values()
    one = next(tensor for tensor in tensors if tensor.column_order is not None)
    orders = np.stack([one.column_order, one.column_order[::-1]])
    stack = tileq.Tensor(one.type, (2, *one.shape), np.stack([one.data] * 2), orders)
    restored = Packed.restore(stack.shape, *Packed.copy(stack).state("").values())
    x, experts = floats(2, one.shape[1]), torch.tensor([1, 0])
    expected = torch.einsum("trc,tc->tr", torch.from_numpy(stack.decode())[experts], x)
    assert_close(restored.multiply(x, True, experts), expected)


def test_the_ops_pass_opcheck(floats):
    matrix, stack = (
        Packed.copy(tileq.quantize(floats(*shape, 256), "IQ4_K")).stored()
        for shape in ([8], [3, 8])
    )
    experts = torch.tensor([2, 0, 2])
    for op, arguments in (
        (torch.ops.tileq.matmul, (floats(2, 3, 256).requires_grad_(), None, *matrix, False)),
        (torch.ops.tileq.matmul, (floats(3, 256).requires_grad_(), experts, *stack, False)),
        (torch.ops.tileq.matmul_transposed, (floats(3, 8).requires_grad_(), None, *matrix, True)),
        (torch.ops.tileq.decode_rows, (experts[None], *matrix)),
    ):
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def test_state_carries_the_type_and_copies_carry_everything(floats):
    # These two types have rows of the same size.
    first, second = (
        Linear(tileq.quantize(floats(8, 256), t), floats(8)) for t in ("IQ4_K", "Q4_K")
    )
    x = floats(3, 256)
    kept = copy.deepcopy(second)
    before = second(x)
    second.load_state_dict(first.state_dict())
    assert second.matrix.type == "IQ4_K"
    assert torch.equal(second(x), first(x))
    assert torch.equal(kept(x), before)
    assert torch.equal(pickle.loads(pickle.dumps(first))(x), first(x))
    for state, message in (
        (torch.nn.Linear(256, 8).state_dict(), "packed bytes or their layout are missing"),
        (Linear(tileq.quantize(floats(4, 256), "Q4_K"), floats(8)).state_dict(), "the shape"),
        (first.state_dict() | {"weight_layout": torch.tensor([12, 9, 0, 0]).int()}, "damaged"),
        ({"bias": floats(8)}, "Missing key"),
    ):
        with pytest.raises(RuntimeError, match=message):
            second.load_state_dict(state)


def test_a_layer_can_be_sent_to_another_process(floats):
    layer, x = Linear(tileq.quantize(floats(8, 256), "Q8_0")), floats(1, 256)
    expected, matrix = layer(x), layer.matrix
    sent = bytes(ForkingPickler.dumps(layer))
    assert layer.matrix is matrix
    assert torch.equal(pickle.loads(sent)(x), expected)


def test_a_matrix_follows_its_bytes_and_is_freed_with_them(floats):
    tensors = [tileq.quantize(floats(8, 256), "Q8_0") for _ in range(2)]
    layer, x = Linear(tensors[0]), floats(1, 256)
    assert layer.matrix is layer.matrix
    layer.state_dict()["weight"].copy_(torch.from_numpy(tensors[1].data))
    assert torch.equal(layer(x), Linear(tensors[1])(x))
    matrix = weakref.ref(layer.matrix)
    del layer
    gc.collect()
    assert matrix() is None


def test_a_layer_needs_no_temporary_folder_and_leaves_nothing_in_one(floats, monkeypatch, tmp_path):
    tensor, x = tileq.quantize(floats(8, 256), "Q8_0"), floats(1, 256)
    for folder in (tmp_path, tmp_path / "absent"):
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
        with torch.inference_mode():
            layer = Linear(tensor)
            assert np.array_equal(layer(x), tileq.Matrix(tensor).multiply(x))
        assert not list(tmp_path.iterdir())


def test_the_cuda_path_uses_the_tensors_device_and_the_current_stream(floats, monkeypatch):
    """The CPU's kernels stand in for the GPU's, and compute from what those would be given."""
    events, create = [], c.matrix_create

    @contextlib.contextmanager
    def device(which):
        events.append(("enter", which))
        yield
        events.append("leave")

    def upload(view, flags, *rest):
        events.append(("upload", flags))
        create(view, flags & ~c.CUDA, *rest)

    def multiply(product, stream):
        events.append(("multiply", stream))
        assert product.workspace and product.workspace_bytes > 0
        c.multiply(product)

    streams = (SimpleNamespace(cuda_stream=number) for number in (71, 72))
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _device: next(streams))
    monkeypatch.setattr(c, "matrix_create", upload)
    monkeypatch.setattr(c, "multiply_cuda", multiply)
    monkeypatch.setattr(c, "cuda_warnings", lambda: b"a self-check failed\n")
    tensor, x = tileq.quantize(floats(8, 256), "IQ4_K"), floats(256, 3).T
    arguments = (prepared.multiply_on_gpu, False, x, None, *Packed.copy(tensor).stored(), True)
    with pytest.warns(tileq.TileqWarning, match="a self-check failed"):
        outs = [ops.product(*arguments) for _ in range(2)]
    for out in outs:
        assert_close(out, x @ torch.from_numpy(tensor.decode()).T)
    enter = ("enter", x.device)
    first = [enter, ("upload", c.CUDA | c.EXACT), ("multiply", 71), "leave"]
    assert events == [*first, enter, ("multiply", 72), "leave"]


def test_cuda_inputs_have_kernels_and_give_cuda_results(floats):
    for name in ("matmul", "matmul_transposed", "decode_rows"):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(f"tileq::{name}", "CUDA")
    weights = Packed.copy(tileq.quantize(floats(8, 256), "IQ4_K"))
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        out = weights.multiply(torch.empty(3, 256, device="cuda:0"), False)
    assert (out.device, out.shape) == (torch.device("cuda:0"), (3, 8))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_agrees_with_the_decoded_weights_on_another_stream(floats):
    tensor, bias = tileq.quantize(floats(64, 256), "IQ4_K"), floats(64)
    weights, x, upstream = torch.from_numpy(tensor.decode()), floats(33, 256), floats(33, 64)
    with torch.cuda.stream(torch.cuda.Stream()):
        given = x.cuda().requires_grad_()
        out = Linear(tensor, bias, exact=True).cuda()(given)
        out.backward(upstream.cuda())
        assert_close(out.cpu(), x @ weights.T + bias)
        assert_close(given.grad.cpu(), upstream @ weights)


def test_it_shares_pytorchs_threads_even_if_it_is_imported_first():
    program = """
import os, tileq, torch
torch.set_num_threads(2)
weights = torch.rand(1024, 256).add(1).numpy()
before = len(os.listdir("/proc/self/task"))
tileq.Matrix(tileq.quantize(weights, "Q8_0", threads=1), threads=1).multiply(weights, threads=2)
print(len(os.listdir("/proc/self/task")) - before)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "0\n"
