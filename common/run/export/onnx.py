"""An ONNX export's parts: its graphs, checked against torch, and its predict.py."""

import ast
import inspect
import io
import logging
import re
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from common.core.errors import LockstepError, UserError, first_line, missing_extra
from common.core.shipped import PACKAGE, shipped
from common.models.portable import Graph, Portable

# Writing a module as an ONNX graph, checking it against torch, and quantising it.

MAX_TIMINGS = 30
OPSET = 18
MIN_INPUTS, MIN_WEIGHTS = 64, 1024
"""A smaller layer stays as it is: it would gain nothing from 8 bits, and may lose much."""


def require_onnx() -> None:
    """Refuse an export if the libraries for ONNX are not installed."""
    try:
        import onnx  # noqa: F401
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise missing_extra("lockstep export", error.name or "onnx", "export") from None


@contextmanager
def _without_chatter() -> Iterator[None]:
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stderr(io.StringIO()),
            redirect_stdout(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(logging.NOTSET)


def write_graph(graph: Graph, file: Path) -> None:
    """Write a module as an ONNX file."""
    graph.module.eval()
    try:
        with _without_chatter():
            (_trace if graph.is_traced else _export)(graph, file)
    except RuntimeError as error:
        parts = {type(part).__name__ for part in graph.module.modules() if hasattr(part, "config")}
        name = min(parts, key=len, default="This network")
        raise UserError(
            f"{name} cannot be exported: {first_line(error.__cause__ or error)}."
        ) from None


def _export(graph: Graph, file: Path) -> None:
    shapes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in graph.free_axes.values()]
    program = torch.onnx.export(
        graph.module,
        tuple(graph.samples[0]),
        input_names=list(graph.free_axes),
        output_names=[graph.output, *graph.further_outputs],
        dynamic_shapes=(tuple(shapes),) if _takes_any_number(graph.module) else tuple(shapes),
        verbose=False,
    )
    assert program
    model = program.model
    for value, axes in zip(model.graph.inputs, graph.free_axes.values(), strict=True):
        assert value.shape
        program.rename_axes({str(value.shape[axis]): name for axis, name in axes.items()})
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # which holds stack traces, with this machine's paths
    model.graph.metadata_props.clear()
    program.save(file)


def _takes_any_number(module: torch.nn.Module) -> bool:
    parameters = inspect.signature(module.forward).parameters.values()
    return any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)


def _trace(graph: Graph, file: Path) -> None:
    outputs = [graph.output, *graph.further_outputs]
    torch.onnx.export(
        graph.module,
        tuple(graph.samples[0]),
        str(file),
        input_names=list(graph.free_axes),
        output_names=outputs,
        dynamic_axes={**graph.free_axes, **{name: {0: "batch"} for name in outputs}},
        opset_version=OPSET,
        dynamo=False,
    )


@torch.no_grad()
def largest_difference(graph: Graph, file: Path) -> float:
    """Return how far the file's outputs are from torch's. Beyond 1, it is a share of those."""
    import onnxruntime

    session = onnxruntime.InferenceSession(file)
    worst = 0.0
    for sample in graph.samples:
        expected = (graph.expected or graph.module)(*sample)
        expected = np.asarray(expected[0] if isinstance(expected, tuple) else expected)
        try:
            (found,) = session.run(
                [graph.output], {n: t.numpy() for n, t in zip(graph.free_axes, sample, strict=True)}
            )
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise LockstepError(f"{file.name} fails on other sizes: {first_line(error)}.") from None
        if found.shape != expected.shape or not np.isfinite(found).all():
            return np.inf
        worst = max(worst, float(np.abs(found - expected).max() / max(1, np.abs(expected).max())))
    return worst


def milliseconds(graph: Graph, file: Path) -> float:
    """Return the median time of the file's smallest sample, for each input of it, on one thread."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    sample = graph.smallest_sample
    feed = {name: tensor.numpy() for name, tensor in zip(graph.free_axes, sample, strict=True)}
    return median_milliseconds(lambda: session.run(None, feed)) / len(sample[0])


def median_milliseconds(call: Callable[[], object]) -> float:
    """Time a call again and again, for about a second."""
    seconds: list[float] = []
    while len(seconds) < 3 or (len(seconds) < MAX_TIMINGS and sum(seconds) < 1):
        started = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - started)
    return 1000 * float(np.median(seconds))


def quantise(file: Path, precise: Sequence[Tensor]) -> None:
    """Store large layers' weights in 8 bits, apart from those shaped like the `precise` ones.

    Convolutions stay as they are, since ONNX Runtime's in 8 bits are up to six times slower.
    """
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    model = onnx.load(file)
    del model.graph.value_info[:]  # which the quantiser's own shape inference trips over
    shapes = {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}
    spared = [sorted(tensor.shape) for tensor in precise]
    chosen = []
    for node in model.graph.node:
        if node.op_type in ("MatMul", "Gemm") and (shape := shapes.get(node.input[1])):
            inputs = shape[0] if node.op_type == "MatMul" else shape[1]
            is_large = inputs >= MIN_INPUTS and np.prod(shape) >= MIN_WEIGHTS
            if is_large and sorted(shape) not in spared:
                chosen += [node.name, f"{node.name}_MatMul"]  # as the quantiser renames a Gemm
    if chosen:
        with _without_chatter():
            # Seven bits of range keep the sums from saturating on CPUs without VNNI.
            quantize_dynamic(
                model,
                file,
                per_channel=True,
                reduce_range=True,
                weight_type=QuantType.QInt8,
                nodes_to_quantize=chosen,
            )


# An export's predict.py, and beside it the modules with which Lockstep itself reads files.

READERS = "lockstep_readers"
"""What `common` is called there, so that an installed Lockstep of another release is not used."""


def script_files(portable: Portable) -> dict[str, str]:
    """Return predict.py, its requirements and the modules that it imports, by their paths."""
    needs = ["numpy>=2.0", "onnxruntime>=1.24.1", *portable.script.packages]
    script = _script(portable)
    files = {"requirements.txt": "\n".join(needs) + "\n", "predict.py": _renamed(script)}
    waiting = list(_imported(ast.walk(ast.parse(script))))
    while waiting:
        path = "/".join(waiting.pop().split(".")[1:]) + ".py"
        if f"{READERS}/{path}" not in files:
            source = (PACKAGE / path).read_text(encoding="utf-8")
            files[f"{READERS}/{path}"] = _renamed(source)
            waiting += _imported(ast.parse(source).body)
    return files


def load_script(portable: Portable, folder: Path) -> ModuleType:
    """Return the script as a module of this process, on the graphs in `folder`."""
    script = ModuleType("predict")
    script.__file__ = str(folder / "predict.py")
    exec(_script(portable), vars(script))
    return script


def _imported(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("common."):
            yield node.module


def _renamed(source: str) -> str:
    return re.sub(r"\bfrom common\.", f"from {READERS}.", source)


def _script(portable: Portable) -> str:
    """Return the template with only the functions that this model needs."""
    source = (shipped("templates") / portable.script.template).read_text(encoding="utf-8")
    source = re.sub(r"    main\(.*\)\n$", f"    main({portable.script.main_arguments})\n", source)
    *nodes, ending = ast.parse(source).body
    functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
    needed: set[str] = set()
    waiting = [ending]
    while waiting:
        names = {node.id for node in ast.walk(waiting.pop()) if isinstance(node, ast.Name)}
        waiting += [functions[name] for name in names & functions.keys() - needed]
        needed |= names
    lines = source.splitlines(keepends=True)
    for name, node in reversed(functions.items()):
        if name not in needed and node.end_lineno:
            del lines[node.lineno - 1 : node.end_lineno + 2]
    return "".join(lines)
