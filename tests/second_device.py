"""A second device for machines that have no GPU. It computes on the CPU, and refuses what a GPU would refuse.

Importing this registers a torch backend for the rest of the process, so only a test's own process may import it.
"""

import traceback
from collections import Counter

import torch
from pytorch_lightning.accelerators import AcceleratorRegistry, CPUAccelerator
from pytorch_lightning.strategies import SingleDeviceStrategy, StrategyRegistry
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.nn.functional import linear
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

from lit_ppo.support import user_state
from lit_ppo.support.trees import map_tensors, tensors_in

aten = torch.ops.aten
COPIES = (aten.copy_, aten._to_copy)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
# The host needs these operations' results, or their shapes, before it can go on.
READS = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2)


class Backend(backend_registration._DummyBackendModule):
    has_float64 = True  # Apple's GPUs have none

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("second", backend := Backend())
torch.__future__.set_swap_module_params_on_conversion(True)  # a weight that moves to a GPU stays the same object
DEVICE = torch.device("second", 0)
waits = Counter()  # by the line of lit_ppo at which the host would wait for a GPU


class DeviceTensor(Tensor):
    """Holds a CPU tensor, and reports the second device as its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype is torch.float64 and not backend.has_float64:
            raise TypeError("This device has no float64.")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, values.shape, **layout, dtype=values.dtype, device=DEVICE)
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        return compute(op, args, kwargs or {})

    # torch gives a subclass other versions of these than it gives a GPU's tensor.

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("A tensor on a device cannot become an array. Copy it to the CPU first.")
        return self.detach().cpu().numpy()

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __reduce_ex__(self, protocol):
        return self.on_host.clone().__reduce_ex__(protocol)

    def __repr__(self):
        return f"{self.on_host} on {DEVICE}"


user_state.TORCH_TYPES += (DeviceTensor,)  # a GPU's tensor is a plain one, which a checkpoint takes as it is


def is_on_host(value):
    return isinstance(value, Tensor) and not isinstance(value, DeviceTensor)


def compute(op, args, kwargs):
    if op.overloadpacket is aten.to:  # in inference mode, it has not yet become a copy
        return op.decompose(*args, **kwargs)
    kind, target = op.overloadpacket, kwargs.get("device") or (args[0].device if op is aten.copy_.default else DEVICE)
    if kind not in COPIES:
        check_one_device(op, args, kwargs)
    has_slow_index = kind in INDEXING and any(is_on_host(i) or getattr(i, "dtype", 0) is torch.bool for i in args[1])
    if kind in READS or has_slow_index or (kind in COPIES and (target.type == "cpu" or any(map(is_on_host, args)))):
        count_wait()

    host_args, host_kwargs = map_tensors(lambda tensor: tensor.on_host, (args, kwargs), DeviceTensor)
    result = op(*host_args, **host_kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
    if target.type == "cpu" or result is None:
        return result
    result = map_tensors(DeviceTensor, result)
    return return_and_correct_aliasing(op, args, kwargs, result) if op.is_view or op._schema.is_mutable else result


def check_one_device(op, args, kwargs):
    """A GPU takes the CPU's tensors only as indices, and as scalars that an elementwise operation reads."""
    is_indexing = op.overloadpacket in INDEXING
    for value in filter(is_on_host, tensors_in((args[:1], args[1 + is_indexing :], kwargs))):
        takes_scalars = is_indexing or torch.Tag.pointwise in op.tags or "_foreach" in op.name() or "fill" in op.name()
        if value.dim() or not takes_scalars or (op._schema.is_mutable and value is args[0]):
            raise RuntimeError(f"{op} was given tensors on both {DEVICE} and the CPU.")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op} cannot draw on {DEVICE} from a generator on the CPU.")


def count_wait():
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    waits[next((f"{file.partition('/lit_ppo/')[2]}:{line}" for file, line in frames if "/lit_ppo/" in file), "")] += 1


# Off the CPU, torch computes these two cells with kernels that only a GPU has.


def gru_cell(x, h, x_weight, h_weight, x_bias=None, h_bias=None):
    from_x, from_h = linear(x, x_weight, x_bias).chunk(3, -1), linear(h, h_weight, h_bias).chunk(3, -1)
    reset, keep = (from_x[0] + from_h[0]).sigmoid(), (from_x[1] + from_h[1]).sigmoid()
    return torch.lerp((from_x[2] + reset * from_h[2]).tanh(), h, keep)


def lstm_cell(x, state, x_weight, h_weight, x_bias=None, h_bias=None):
    write, keep, new, show = (linear(x, x_weight, x_bias) + linear(state[0], h_weight, h_bias)).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + write.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell


def scaled_dot_product_attention(query, key, value, *args, **kwargs):
    """torch picks the memory-efficient kernel without checking that rows are a multiple of 4 numbers apart."""
    is_picked = query.shape[-1] % 4 == 0 and all(part.stride(-1) == 1 for part in (query, key, value))
    if is_picked and any(part.stride(-2) % 4 for part in (query, key, value)):
        raise RuntimeError("The memory-efficient attention kernel got rows that are not aligned.")
    return aten.scaled_dot_product_attention.default.decompose(query, key, value, *args, **kwargs)


def send_as_nccl(free_bytes):
    """NCCL sends from the GPU's memory, and stages an object's whole pickle there."""
    send = distributed_c10d.send

    def staged(tensor, *args, **kwargs):
        if tensor.nbytes > free_bytes:
            raise torch.OutOfMemoryError(f"{tensor.nbytes} bytes do not fit on the device.")
        return send(tensor, *args, **kwargs)

    torch.distributed.send = distributed_c10d.send = staged


kernels = torch.library.Library("aten", "IMPL")
for kernel in (gru_cell, lstm_cell, scaled_dot_product_attention):
    kernels.impl(kernel.__name__, kernel, "AutogradPrivateUse1")
# These make the device's first tensors, so no argument of theirs leads to `DeviceTensor`.
for op in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start_step):
    kernels.impl(op, lambda *args, op=op, **kwargs: compute(op, args, kwargs), "PrivateUse1")
kernels.impl("_copy_from", lambda source, to, *_: compute(aten.copy_.default, (to, source), {}), "PrivateUse1")


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        assert device == DEVICE


AcceleratorRegistry.register("second", Accelerator)
StrategyRegistry.register("second", SingleDeviceStrategy, device=DEVICE)
