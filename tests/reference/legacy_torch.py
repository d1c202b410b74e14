"""Writes state dicts as Python 2 and early versions of PyTorch did, which current versions can read but not write."""

import io
import pickle
import struct
import tarfile
from collections import OrderedDict

import torch

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
PROTOCOL_VERSION = 1001
STORAGE_TYPES = {torch.float32: torch.FloatStorage, torch.int64: torch.LongStorage}
# Keys were memory addresses, which exceed 32 bits.
FIRST_KEY = 140_000_000_000_000
# Unused elements before the data of each storage, so that a reader must apply the offset.
STORAGE_OFFSET = 3


class Long(int):
    """Python 2's `long`."""


class PersistentId:
    def __init__(self, persistent_id):
        self.persistent_id = persistent_id


class ReduceValue:
    """Pickles as the given result of `__reduce__`."""

    def __init__(self, *reduce_value):
        self.reduce_value = reduce_value


class Python2Pickler(pickle._Pickler):
    def persistent_id(self, value):
        return value.persistent_id if isinstance(value, PersistentId) else None

    def save(self, value, save_persistent_id=True):
        if type(value) is str:
            self.write(pickle.SHORT_BINSTRING + bytes([len(value)]) + value.encode())
        elif type(value) is Long:
            encoded = pickle.encode_long(value)
            self.write(pickle.LONG1 + bytes([len(encoded)]) + encoded)
        elif type(value) is int and value >= 2**31:
            self.write(pickle.INT + f"{value}\n".encode())
        elif type(value) is OrderedDict:
            self.save_reduce(OrderedDict, ([list(item) for item in value.items()],))
        elif type(value) is ReduceValue:
            self.save_reduce(*value.reduce_value)
        else:
            super().save(value, save_persistent_id)


def dump_pickle(value):
    buffer = io.BytesIO()
    Python2Pickler(buffer, protocol=2).dump(value)
    return buffer.getvalue()


def dump_storage(tensor):
    elements = torch.cat([torch.full([STORAGE_OFFSET], 7, dtype=tensor.dtype), tensor.flatten()])
    return struct.pack("<q", len(elements)) + elements.numpy().tobytes()


def drop_batch_counters(state):
    return OrderedDict((name, tensor) for name, tensor in state.items() if tensor.dim() > 0)


def save_as_python2(state, path):
    """The format of PyTorch 0.3. Each tensor is on a view of its storage."""
    state = drop_batch_counters(state)
    pickled_state = OrderedDict()
    for key, (name, tensor) in enumerate(state.items(), FIRST_KEY):
        view = (f"view{key}", Long(STORAGE_OFFSET), Long(tensor.numel()))
        storage = PersistentId(
            ("storage", STORAGE_TYPES[tensor.dtype], str(key), "cpu", STORAGE_OFFSET + tensor.numel(), view)
        )
        arguments = (storage, Long(0), tuple(map(Long, tensor.shape)), tuple(map(Long, tensor.stride())))
        pickled_state[name] = ReduceValue(torch._utils._rebuild_tensor, arguments)
    keys = [str(FIRST_KEY + index) for index in range(len(state))]
    pickles = [Long(MAGIC_NUMBER), PROTOCOL_VERSION, {"little_endian": True}, pickled_state, keys]
    path.write_bytes(b"".join([*map(dump_pickle, pickles), *map(dump_storage, state.values())]))


def save_as_tar(state, path):
    """The format of torchvision's first ImageNet files, in which the trained tensors are parameters."""
    state = drop_batch_counters(state)
    storages = [dump_pickle(len(state))]
    tensors = [dump_pickle(len(state))]
    views = []
    pickled_state = OrderedDict()
    for index, (name, tensor) in enumerate(state.items()):
        storage_key, view_key, tensor_key = (FIRST_KEY + 3 * index + part for part in range(3))
        storages += [dump_pickle((storage_key, "cpu", STORAGE_TYPES[tensor.dtype])), dump_storage(tensor)]
        views.append((view_key, storage_key, 1, STORAGE_OFFSET - 1 + tensor.numel()))
        layout = [*tensor.shape, *tensor.stride(), STORAGE_OFFSET - 1]
        tensors += [
            dump_pickle((tensor_key, view_key, None)),
            struct.pack(f"<i4x{len(layout)}q", tensor.dim(), *layout),
        ]
        data = PersistentId(str(tensor_key))
        pickled_state[name] = (
            data if "running" in name else ReduceValue(torch.nn.Parameter, (), (data, None, None, True, False))
        )
    members = {
        "sys_info": dump_pickle({"little_endian": True}),
        "pickle": dump_pickle(pickled_state),
        "tensors": b"".join(tensors),
        "storages": b"".join([*storages, dump_pickle(views)]),
    }
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            # A fractional time needs an extended header, as in the published files.
            member.mtime = 1.5
            archive.addfile(member, io.BytesIO(content))
