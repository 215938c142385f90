"""An emulated CUDA device with real values, for a CPU-only build of torch on Linux.

Import it before torch, and call `install`. It is no GPU: it has no races, no memory limit and no
cuDNN, and its rules are written by hand. gloo carries what NCCL would.

A `Dev` is a wrapper tensor that says it is on cuda:0 and holds a CPU tensor. Every aten op on one
comes to `run`, which applies CUDA's rules, counts, and computes on the CPU.
"""

import ctypes
import gc
import os
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

# Before torch loads: autograd must not ask a device that is not there for its streams.
SHIM = "int _ZN2at11accelerator13isAcceleratorEN3c1010DeviceTypeE(void) { return 0; }"
with tempfile.TemporaryDirectory() as scratch:
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", f"{scratch}/shim.so"]
    subprocess.run(command, input=SHIM, text=True, check=True)
    ctypes.CDLL(f"{scratch}/shim.so", ctypes.RTLD_GLOBAL)

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.flop_counter import flop_registry

aten, CUDA, CPU = torch.ops.aten, torch.device("cuda", 0), torch.device("cpu")
counts, syncs, seen, notes = Counter(), Counter(), Counter(), Counter()
state = {"started": False, "forked": False, "stream": "default"}
generator = torch.Generator()  # the device's own

FREE = {
    "empty",
    "empty_strided",
    "empty_like",
    "new_empty",
    "new_empty_strided",
    "_unsafe_view",
    "resize_",
    "squeeze_",
    "unsqueeze_",
    "as_strided_",
    "transpose_",
    "t_",
    "detach_",
    "set_",
    "is_same_size",
    "_local_scalar_dense",
    "unsafe_split",
    "lift_fresh",
}
READS = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "equal",
    "is_nonzero",
    "bincount",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "allclose",
    "_linalg_check_errors",
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
TAKES_HOST_SCALAR = {
    "where",
    "masked_fill",
    "masked_fill_",
    "fill_",
    "fill",
    "index_fill_",
    "floor_divide",
    "rsub",
    *INDEXING,
}
UNORDERED = (
    "scatter_add",
    "index_add",
    "upsample_bicubic2d_backward",
    "upsample_bilinear2d_back",
    "_adaptive_avg_pool2d_backward",
    "reflection_pad1d_backward",
    "grid_sampler_2d_back",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
)


def here() -> str:
    """The innermost line of the project, and the library line below it if there is one."""
    frame, library = sys._getframe(1), ""
    while frame:
        file = frame.f_code.co_filename
        if "/transformers/" in file and not library:
            library = f" > {file.rpartition('/')[2]}:{frame.f_lineno}"
        for top in ("/common/", "/recipes/"):
            if top in file:
                return f"{top[1:]}{file.rpartition(top)[2]}:{frame.f_lineno}{library}"
        frame = frame.f_back
    return "?"


def sync(what: str) -> None:
    counts["syncs"] += 1
    syncs[f"{here()} {what}"] += 1


class Dev(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        state["started"] = True
        self = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=CUDA
        )
        self.held = held
        vars(held.untyped_storage()).setdefault("streams", {state["stream"]})
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})

    def numpy(self, *, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")

    def tolist(self):
        sync("tolist")
        return self.held.tolist()

    def record_stream(self, stream):
        self.held.untyped_storage().streams.add(stream.name)

    def data_ptr(self):
        return self.held.data_ptr()

    def __reduce_ex__(self, protocol):
        sync("pickled")
        return self.held.__reduce_ex__(protocol)

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __repr__(self):
        return f"Dev({self.held!r})"


def check(func, name, args, kwargs, tensors):
    if state["forked"]:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    hosts = [t for t in tensors if not isinstance(t, Dev)]
    if name in INDEXING:
        if not isinstance(args[0], Dev):
            raise RuntimeError("indices should be either on cpu or on the same device (cpu)")
        indices = [i for i in args[1] if i is not None]
        fills = name != "index" and len(indices) == 1 and args[2].is_cpu  # becomes masked_fill_
        for index in indices:
            if not isinstance(index, Dev):
                sync("host index")
            elif index.dtype in (torch.bool, torch.uint8) and not fills:
                sync("boolean index")
        hosts = [t for t in hosts if not any(t is index for index in indices)]
    if hosts and name != "copy_":
        lenient = torch.Tag.pointwise in func.tags or name in TAKES_HOST_SCALAR or "foreach" in name
        written = name.endswith("_") and any(t is h for t in tree_leaves(args[0]) for h in hosts)
        if name != "_foreach_copy_" and (written or not lenient or any(t.ndim for t in hosts)):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"cuda:0 and cpu! ({func})"
            )
    if name.startswith("_fused_adam"):  # the CPU's kernel does not check this, and CUDA's does
        for group in zip(*(a for a in args[:5] if a), strict=True):
            layouts = {
                (t.dtype, *(s for s, n in zip(t.stride(), t.shape, strict=True) if n != 1))
                for t in group
            }
            if len(layouts) > 1:
                raise RuntimeError(
                    "params, grads, exp_avgs must have same dtype, device, and layout"
                )
    if name in ("mm", "bmm", "addmm", "convolution") and not tensors[0].is_floating_point():
        raise RuntimeError(f"{name}_cuda is not implemented for {tensors[0].dtype}")
    for t in tensors:
        if isinstance(t, Dev) and state["stream"] not in t.held.untyped_storage().streams:
            notes[f"{here()} uses a tensor of another stream without record_stream"] += 1


def run(func, args, kwargs):
    name = func._opname
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    check(func, name, args, kwargs, tensors)
    target = kwargs.get("device") or CUDA
    pins = kwargs.get("pin_memory")
    if name in ("copy_", "_to_copy"):
        source = args[name == "copy_"]
        there = isinstance(args[0], Dev) if name == "copy_" else target.type == "cuda"
        waits = not (kwargs.get("non_blocking") or (len(args) > 2 and args[2]))
        if there != isinstance(source, Dev) and source.numel():
            counts["bytes to device" if there else "bytes to host"] += source.nbytes
            if waits:
                sync("copy to device" if there else "copy to host")
    elif name in READS or (func is aten.repeat_interleave.Tensor and "output_size" not in kwargs):
        sync(name)
    if name == "_to_copy" and target.type == "cpu" and kwargs.get("dtype") == torch.float64:
        notes[f"{here()} makes float64 on its way from the device"] += (
            args[0].dtype != torch.float64
        )
    if name in ("mm", "bmm", "addmm") and torch.get_float32_matmul_precision() != "highest":
        notes[f"{here()} multiplies in TF32"] += 1
    if name.startswith(UNORDERED):
        notes[f"not deterministic on CUDA by default: {name}"] += 1

    plain = {n: CPU if n == "device" else v for n, v in kwargs.items() if n != "pin_memory"}
    held = tree_map(lambda t: t.held if isinstance(t, Dev) else t, (args, plain))
    with device_generator(torch.Tag.nondeterministic_seeded in func.tags), widened(name, held) as w:
        result = w(func)
    owners = {id(t.held if isinstance(t, Dev) else t): t for t in tensors}
    is_write = func._schema.is_mutable

    def wrap(t):
        if not isinstance(t, torch.Tensor):
            return t
        if is_write and (owner := owners.get(id(t))) is not None:
            if isinstance(owner, Dev) and (owner.shape, owner.stride()) != (t.shape, t.stride()):
                owner.data = Dev(t)
            return owner
        if target.type == "cpu":
            t.untyped_storage().pinned = bool(pins)
            return t
        return Dev(t.detach() if id(t) in owners else t)

    outputs = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
    seen[str(func)] += 1
    if any(t.dtype == torch.float64 for t in (outputs if target.type == "cuda" else ())):
        notes[f"{here()} makes float64 on the device"] += 1
    if not (func.is_view or name in FREE):
        counts["launches"] += 1
        counts["bytes"] += sum(
            t.nbytes
            for t in {
                id(t): t for t in tree_leaves(held) + outputs if isinstance(t, torch.Tensor)
            }.values()
        )
        if formula := flop_registry.get(func.overloadpacket):
            counts[f"flops {str(tensors[0].dtype)[6:]}"] += formula(
                *held[0], **held[1], out_val=result
            )
    return tree_map(wrap, result)


@contextmanager
def widened(name, held):
    """Most CPUs multiply halves very slowly, so those products go through fp32, as in a GPU."""
    slow = name in ("convolution", "convolution_backward", "mm", "addmm", "bmm")
    halves = {t.dtype for t in tree_leaves(held) if isinstance(t, torch.Tensor)} if slow else set()
    if len(halves) == 1 and (half := halves.pop()) in (torch.float16, torch.bfloat16):

        def cast(tree, to):
            return tree_map(lambda t: t.to(to) if torch.is_tensor(t) else t, tree)

        yield lambda f: cast(f(*cast(held[0], torch.float32), **held[1]), half)
    elif name in ("_softmax", "_log_softmax") and held[0][2]:
        yield lambda f: f(held[0][0].float(), held[0][1], False)  # half_to_float is CUDA's alone
    elif name.endswith("softmax_backward_data") and held[0][0].dtype != held[0][3]:
        yield lambda f: f(*held[0][:3], held[0][0].dtype).to(held[0][3])
    else:
        yield lambda f: f(*held[0], **held[1])


@contextmanager
def device_generator(draws: bool):
    if not draws:
        yield
        return
    host = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)


class Stream:
    def __init__(self, device=None, name="side"):
        self.name = name

    def is_capturing(self):
        return False

    def wait_stream(self, other):
        counts["stream waits"] += 1


@contextmanager
def on_stream(stream):
    before, state["stream"] = state["stream"], stream.name
    try:
        yield
    finally:
        state["stream"] = before


def pin(tensor):
    if state["forked"] or isinstance(tensor, Dev):
        raise RuntimeError("cannot pin this tensor, or not in a forked process")
    if getattr(tensor.untyped_storage(), "pinned", False):
        return tensor
    pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
    pinned.untyped_storage().pinned = True
    return pinned


def before_fork():
    """A child that collects a parent's CUDA garbage may abort."""
    if state["started"]:
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        if found := sum(type(o) is Dev for o in gc.garbage):
            notes[f"{here()} forks with device tensors in uncollected cycles"] += found
        gc.set_debug(0)
        gc.garbage.clear()


def install():
    import accelerate  # noqa: F401  (these must first see the real torch.cuda)
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    __import__("torch._dynamo")
    _setup_privateuseone_for_python_backend()
    c10 = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
    guards = (ctypes.c_void_p * 21).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[20]  # a CPU build has no guard for CUDA, so it borrows PrivateUse1's
    torch.autograd.set_multithreading_enabled(False)
    global library
    library = torch.library.Library("aten", "IMPL")
    for op in (aten.empty.memory_format, aten.empty_strided.default, aten.copy_.default):
        library.impl(op, lambda *a, op=op, **k: run(op, a, k), "CUDA")

    fakes = dict(
        is_available=lambda: True,
        _lazy_init=lambda: None,
        device_count=lambda: 8,
        current_device=lambda: 0,
        set_device=lambda _: None,
        get_device_name=lambda *_: "emulated",
        is_bf16_supported=lambda *_, **__: True,
        get_device_capability=lambda *_, **__: (9, 0),
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda *_: generator.get_state(),
        set_rng_state=lambda state, *_: generator.set_state(state),
        is_current_stream_capturing=lambda: False,
        synchronize=lambda *_: sync("synchronize"),
        empty_cache=lambda: None,
        Stream=Stream,
        stream=on_stream,
        current_stream=lambda *_: Stream(name=state["stream"]),
    )
    vars(torch.cuda).update(fakes)
    vars(torch.accelerator).update(
        current_accelerator=lambda check_available=False: CUDA,
        is_available=lambda: True,
        device_count=lambda: 8,
        synchronize=fakes["synchronize"],
        current_device_index=lambda: 0,
        set_device_index=lambda _: None,
        current_stream=fakes["current_stream"],
    )
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cuda:0"
    torch.Tensor.pin_memory = pin
    os.register_at_fork(
        before=before_fork, after_in_child=lambda: state.update(forked=state["started"])
    )
    from torch.optim import optimizer
    from torch.utils import _foreach_utils

    optimizer._foreach_supported_types.append(Dev)
    _foreach_utils._foreach_supported_types.append(Dev)

    apply = torch.nn.Module._apply

    def keeping_identity(*args, **kwargs):  # as `.data =` does for a real CUDA tensor
        before = torch.__future__.get_swap_module_params_on_conversion()
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            return apply(*args, **kwargs)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(before)

    torch.nn.Module._apply = keeping_identity

    def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **_):
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=q.dtype).masked_fill_(
                ~attn_mask, -torch.inf
            )
        if attn_mask is not None and attn_mask.dtype != q.dtype:
            raise RuntimeError("invalid dtype for bias - should match query's dtype")
        if dropout_p:
            return aten._scaled_dot_product_attention_math(
                q, k, v, attn_mask, dropout_p, is_causal, scale=scale
            )[0]
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return fused(q, k, v, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]

    library.impl(aten.scaled_dot_product_attention.default, attention, "AutogradCUDA")

    distributed = torch.distributed
    distributed.Logger.set_runtime_stats_and_log = lambda _: None  # with CUDA's events
    start = distributed.init_process_group

    def without_nccl(backend=None, **options):
        if backend != "gloo":  # as on Windows
            raise RuntimeError("Distributed package doesn't have NCCL built in")
        start(backend, **options)

    distributed.init_process_group = without_nccl

    def as_nccl(real):
        def collective(*args, group=None, **kwargs):
            tensors = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
            if group is None and not all(isinstance(t, Dev) for t in tensors):
                raise RuntimeError("No backend type associated with device type cpu")
            counts["collectives"] += 1
            held = tree_map(lambda t: t.held if isinstance(t, Dev) else t, args)
            if real.__name__ in ("all_gather_single", "all_gather_into_tensor"):
                held = held[0].view(-1), held[1].view(-1)
            return real(*held, group=group, **kwargs)

        return collective

    for name in ("all_reduce", "all_gather", "all_gather_single", "all_gather_into_tensor"):
        if hasattr(distributed, name):
            setattr(distributed, name, as_nccl(getattr(distributed, name)))
