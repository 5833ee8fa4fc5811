"""Two simulated accelerators, `sim:0` and `sim:1`. Their numbers are the CPU's, and their rules a GPU's.

- The tensors of an operation must be on one device. As on CUDA, a CPU tensor of no dimensions goes with any, and
  indices may be on the CPU.
- A random generator serves only its own kind of device.
- NumPy cannot read a tensor until it is back on the CPU.
- As on MPS, no tensor may be float64.

`WAITS` counts the operations at which CUDA makes the host wait for the device: every read of a value, every result
whose size depends on values, and every copy from the host that is not marked `non_blocking`.

`install()` cannot be undone, and changes what `torch.accelerator` reports, so call it in a process of its own.
It needs torch 2.10 or later.
"""

import os
from collections import Counter
from functools import cache

import safetensors.torch
import torch
from torch.utils import backend_registration

NAME, COUNT = "sim", 2
PRODUCTS = Counter()  # matrix products so far, by the device that ran them
WAITS = Counter()  # by operation
FREE = {"bytes": 2**36}  # what each device says that it has free
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_SIZED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount", "repeat_interleave"}

_CPU, _aten = torch.device("cpu"), torch.ops.aten
_HostGenerator = torch.Generator
_generators = set()  # the addresses of those made for a simulated device. A kernel gets them as plain ones
_libraries = []  # torch drops a library's kernels with the library


class OnDevice(torch.Tensor):
    """Has a device's name and no memory. `host` is the CPU tensor that holds its numbers."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data, requires_grad):
        """accelerate makes a parameter anew by calling its type, which on a GPU is `Parameter`."""
        return torch.nn.Parameter(data, requires_grad)

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    def tolist(self):
        WAITS["tolist"] += 1
        return self.host.tolist()

    def new_tensor(self, data, dtype=None, device=None):
        """Torch would put it on the current device, which it cannot set here."""
        return torch.tensor(data, dtype=dtype or self.dtype, device=device or self.device)

    def untyped_storage(self):
        """safetensors tells tied weights by their storage."""
        return self.host.untyped_storage()

    def data_ptr(self):
        return self.host.data_ptr()

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __reduce_ex__(self, protocol):
        """A trainer's checkpoint holds the optimiser's state, which it reads back onto the CPU."""
        return self.host.__reduce_ex__(protocol)

    def __format__(self, spec):
        return format(self.host, spec)

    def __repr__(self):
        return f"{self.host!r} on {self.device}"


class _Generator(_HostGenerator):
    """Draws as the CPU's does, so that samples can be compared."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls) if torch.device(device).type == NAME else _HostGenerator(device)

    def __init__(self, device):
        _generators.add(self._cdata)

    def __del__(self):
        _generators.discard(self._cdata)


def _place(value, device):
    if isinstance(value, torch.Tensor):
        if value.dtype is torch.float64:
            raise TypeError(f"{device} has no float64.")
        placed = torch.Tensor._make_wrapper_subclass(
            OnDevice, value.shape, value.stride(), value.storage_offset(), dtype=value.dtype, device=device
        )
        placed.host = value
        return placed
    return type(value)(_place(each, device) for each in value) if isinstance(value, list | tuple) else value


def _fetch(values, devices):
    """The arguments as the CPU's kernel takes them. Adds to `devices` those of their tensors."""
    fetched = list(values)
    for i, value in enumerate(fetched):
        kind = type(value)
        if kind is OnDevice:
            devices.add(value.device)
            fetched[i] = value.host
        elif kind is list or kind is tuple:
            fetched[i] = _fetch(value, devices)
        elif kind is not int and isinstance(value, torch.Tensor) and value.ndim:
            devices.add(value.device)
    return fetched


@cache
def _about(operation):
    """Its name, and the names of the arguments that it changes."""
    written = [a.name for a in operation._schema.arguments if a.alias_info and a.alias_info.is_write]
    return operation.overloadpacket.__name__, written


def _waits(name, args, kwargs):
    if name == "_to_copy":
        source, target, queued = args[0].device, kwargs.get("device") or args[0].device, kwargs.get("non_blocking")
    elif name == "copy_":
        source, target, queued = args[1].device, args[0].device, args[2:] == (True,)
    elif name in _INDEXING:
        return any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1])
    else:
        return name in ("_local_scalar_dense", "equal") or name in _SIZED_BY_VALUES
    return source.type != target.type and (target == _CPU or not queued)


def _run(operation, args, kwargs):
    (name, written), devices = _about(operation), set()
    if _waits(name, args, kwargs):
        WAITS[name] += 1
    host_args = _fetch(args, devices)
    host_kwargs = dict(zip(kwargs, _fetch(kwargs.values(), devices), strict=True)) if kwargs else {}
    if name in ("copy_", "_to_copy"):
        devices = {args[0].device}
    elif name in _INDEXING:
        devices, of_indices = {args[0].device}, set()
        _fetch(args[2:], devices)
        _fetch(args[1], of_indices)
        devices |= of_indices - {_CPU}
    if len(devices) > 1:
        raise RuntimeError(f"{operation} needs one device, and got {' and '.join(sorted(map(str, devices)))}.")
    device = kwargs.get("device") or devices.pop()
    if "device" in kwargs:
        if device.type != NAME:
            return operation(*host_args, **host_kwargs)
        device, host_kwargs["device"] = torch.device(NAME, device.index or 0), _CPU
        if device.index >= COUNT:
            raise RuntimeError(f"There is no {device}.")
    if (generator := kwargs.get("generator")) and generator._cdata not in _generators:
        raise RuntimeError(f"{operation} on {device} got a generator of the CPU.")
    if name in ("mm", "addmm", "bmm"):
        PRODUCTS[str(device)] += 1

    result = operation(*host_args, **host_kwargs)
    if not written or result is None:
        return _place(result, device)
    changed = [kwargs[name] if name in kwargs else args[0] for name in written]
    if any(tensor.device != device for tensor in changed):
        raise RuntimeError(f"{operation} cannot write from {device} to the CPU.")
    for tensor in changed:
        if type(tensor) is OnDevice and tensor.shape != tensor.host.shape:  # as after `squeeze_`, or as `out=`
            tensor.data = _place(tensor.host, device)
    return changed[0] if len(changed) == 1 else tuple(changed)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """The kernel that the CPU chooses. Torch would spell it out in parts, which round differently."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    fused = _aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


class _Backend(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    def device_count(self):
        return COUNT

    def mem_get_info(self, device):
        return FREE["bytes"], 2**36

    def memory_reserved(self, device):
        return 0

    memory_allocated = memory_reserved

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        """It shares the CPU's."""


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    aten = torch.library.Library("aten", "IMPL")
    _libraries.append(aten)
    # Operations that take no tensor of ours reach no `__torch_dispatch__`. The CPU's own work pays for none of this.
    for factory in (_aten.empty.memory_format, _aten.empty_strided.default, _aten.arange.start_step):
        aten.impl(factory, lambda *a, factory=factory, **k: _run(factory, a, k), "PrivateUse1")
    aten.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(data, device=…)` then makes it on the CPU, and moves it
    torch.__future__.set_swap_module_params_on_conversion(True)  # a moved parameter stays the optimiser's own
    torch.autograd.set_multithreading_enabled(False)  # autograd has a thread for one simulated device at most
    torch.Generator = _Generator
    safetensors.torch.safe_open = lambda file, framework, **_: safetensors.safe_open(file, framework)  # knows no `sim`
    torch.accelerator.empty_cache = lambda: None
    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{NAME}:0"  # transformers' Trainer takes the first GPU
