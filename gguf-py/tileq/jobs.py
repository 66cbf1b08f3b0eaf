"""What the tileq command does with whole models, as functions.

Each takes the command's long flags as keyword options, with `_` for `-`: `--target-bpw 4.5` is
`target_bpw=4.5`, a flag is True or False, and an option that may be repeated takes a list. None
leaves the default. `tileq COMMAND --help` lists them, and a bad one raises UsageError. Those that
only say how to print are not offered.

`progress` is called on the calling thread. An exception from it, or Ctrl-C, stops the work and is
then raised, and `resume=True` goes on from there. Warnings are TileqWarning, and the command's log
goes to the logger "tileq", at the level INFO.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileq import _library as c
from tileq._job import Job, OnProgress, Option, call, from_record, to_settings
from tileq.files import PathLike


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    shape: tuple[int, ...]
    """With the row length last."""
    source_type: str
    type: str
    reason: str
    bytes: int
    error: float | None
    """The RMS error as a fraction of the RMS weight. None after a dry run."""


@dataclass(frozen=True)
class Quantized:
    """A model that was written, or that a dry run would have written."""

    files: list[str]
    bytes: int
    bits_per_weight: float
    engines: list[str]
    """Those that run it."""
    rules: str
    """What a budget chose, as `custom_q` takes it."""
    reused_tensors: int
    seconds: float
    warnings: list[str]
    tensors: list[PlannedTensor] = field(repr=False)
    recipe: str = ""
    """The words of `tileq quantize` that chose the types."""
    donated_tensors: int = 0


@dataclass(frozen=True)
class Imatrix:
    file: str
    entries: int
    chunks: int
    reused_chunks: int
    warnings: list[str]
    perplexity: float | None = None
    """Of the chunks that this call ran."""

    def __fspath__(self) -> str:
        return self.file


@dataclass(frozen=True)
class Perplexity:
    """Here and below, an error is the standard error of the mean."""

    perplexity: float
    perplexity_error: float
    scored_tokens: int
    chunks: int
    context: int
    warnings: list[str]


@dataclass(frozen=True, eq=False)
class Divergence(Perplexity):
    kld: float
    kld_error: float
    kld_p99: float
    same_top: float
    """The fraction of tokens for which the model and its base have the same likeliest one."""
    base_perplexity: float
    token_klds: NDArray[np.float64] = field(repr=False)
    token_probability_changes: NDArray[np.float64] = field(repr=False)
    """Of each true token."""


@dataclass(frozen=True)
class ComparedModel:
    """A row of `tileq compare`."""

    model: str
    bytes: int
    bits_per_weight: float
    scored_tokens: int
    perplexity: float
    perplexity_error: float
    kld: float
    kld_error: float
    kld_p99: float
    same_top: float
    maker: str = ""
    engines: list[str] = field(default_factory=list, hash=False)


@dataclass(frozen=True)
class Ladder:
    rungs: list[Quantized]
    models: list[ComparedModel]
    """The base, any others' files, and the rungs. Empty after a dry run."""


@dataclass(frozen=True)
class Estimate:
    memory_bytes: int
    disk_bytes: int
    seconds: float
    layer_by_layer: bool


def _run(command: str, progress: OnProgress, *options: Mapping[str, Option]) -> Job:
    name, settings = c.to_name(command), to_settings(*options)
    return call(lambda job: c.job_run(job, name, settings), progress)[0]


def _scored(command: str, progress: OnProgress, *options: Mapping[str, Option]) -> Job:
    if any(each.get("dry_run") for each in options):
        raise c.UsageError("a dry run has no results; tileq.estimate gives what it tells")
    return _run(command, progress, *options)


def _quantized(job: Job, record: dict[str, Any] | None = None, root: str = "") -> Quantized:
    record = job.record() if record is None else record
    files = [job.path(f"{root}/files/{index}") for index in range(len(record["files"]))]
    tensors = [
        from_record(PlannedTensor, each, shape=tuple(reversed(each["shape"])))
        for each in record["tensors"]
    ]
    return from_record(Quantized, record, files=files, tensors=tensors)


def _imatrix(job: Job) -> Imatrix:
    return from_record(Imatrix, job.record(), file=job.path("/file"))


def run(command: str, *, progress: OnProgress = None, **options: Option) -> dict[str, Any]:
    """Any command but the benchmarks, with its results as the C API gives them.

    Its arguments are options too, named as in its help: `run("verify", model="a.gguf")`.
    """
    return _run(command, progress, options).record()


def estimate(command: str, **options: Option) -> Estimate:
    """What `--dry-run` tells of quantize, imatrix, perplexity or compare, with `run`'s options."""
    return from_record(Estimate, run(command, progress=None, dry_run=True, **options)["estimate"])


def quantize_model(
    source: PathLike,
    out: PathLike | None,
    type: str,
    *,
    progress: OnProgress = None,
    **options: Option,
) -> Quantized:
    """`tileq quantize`, of a GGUF file, a folder or a model on the hub, to the same bytes.

    If `out` is None, it is ggml-model-TYPE.gguf beside the source. For a model on the hub, it is
    NAME-TYPE.gguf in the current folder.
    """
    return _quantized(_run("quantize", progress, {"in": source, "out": out, "type": type}, options))


def make_ladder(
    model: PathLike,
    folder: PathLike,
    rungs: Sequence[PathLike],
    text_file: PathLike,
    *,
    progress: OnProgress = None,
    **options: Option,
) -> Ladder:
    """`tileq ladder`: the files and their scores. Only the command writes the card and the plot."""
    arguments: dict[str, Option] = {"model": model, "folder": folder, "rung": rungs}
    job = _run("ladder", progress, arguments, {"file": text_file}, options)
    record = job.record()
    return Ladder(
        [
            _quantized(job, {**rung, "warnings": record["warnings"]}, f"/rungs/{index}")
            for index, rung in enumerate(record["rungs"])
        ],
        [from_record(ComparedModel, each) for each in record["models"]],
    )


def convert(
    folder: PathLike, out: PathLike | None = None, *, progress: OnProgress = None, **options: Option
) -> Quantized:
    """`tileq convert`: a Hugging Face folder as GGUF, without loss."""
    return _quantized(_run("convert", progress, {"folder": folder, "out": out}, options))


def make_imatrix(
    model: PathLike,
    text_file: PathLike,
    out: PathLike,
    *,
    progress: OnProgress = None,
    **options: Option,
) -> Imatrix:
    """`tileq imatrix`: collects an importance matrix, for the `imatrix` of quantize_model."""
    arguments = {"model": model, "file": text_file, "output": out}
    return _imatrix(_scored("imatrix", progress, arguments, options))


def merge_imatrices(files: Sequence[PathLike], out: PathLike, **options: Option) -> Imatrix:
    """Each counts by its number of tokens."""
    return _imatrix(_scored("imatrix", None, {"in-file": files, "output": out}, options))


def perplexity(
    model: PathLike, text_file: PathLike, *, progress: OnProgress = None, **options: Option
) -> Perplexity:
    """`tileq perplexity`. With `kl_divergence_base=FILE`, it writes a base for kl_divergence."""
    job = _scored("perplexity", progress, {"model": model, "file": text_file}, options)
    return from_record(Perplexity, job.record())


def kl_divergence(
    model: PathLike, base_file: PathLike, *, progress: OnProgress = None, **options: Option
) -> Divergence:
    """From a base that perplexity, compare or llama-perplexity saved, on the same text."""
    arguments: dict[str, Option] = {"model": model, "kl-divergence-base": base_file}
    record = _scored("perplexity", progress, arguments, options, {"kl-divergence": True}).record()
    arrays = {name: np.array(record[name]) for name in ("token_klds", "token_probability_changes")}
    return from_record(Divergence, record, **arrays)


def compare(
    base: PathLike,
    quants: Sequence[PathLike],
    text_file: PathLike,
    *,
    progress: OnProgress = None,
    **options: Option,
) -> list[ComparedModel]:
    """`tileq compare`, which needs no base file. The first row is the base's."""
    job = _scored("compare", progress, {"base": base, "quant": quants, "file": text_file}, options)
    return [from_record(ComparedModel, each) for each in job.record()["models"]]
