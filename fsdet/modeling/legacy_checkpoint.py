"""Reading other programs' weight files without running any code from them."""

import pickle
import types
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from fsdet.utils.errors import UserError

LEGACY_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
TAR_MAGIC = b"ustar"
TAR_MAGIC_OFFSET = 257


class _Placeholder(dict[Any, Any]):
    """Replaces every pickled class and function that is not needed to rebuild a tensor."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def _discard(self, *_: Any, **__: Any) -> None:
        pass

    __call__ = __setstate__ = append = extend = add = _discard
    __hash__ = object.__hash__  # type: ignore[assignment]


class _PickledDtype:
    """Replaces `numpy.dtype`, which would let an object array's bytes be read as pointers."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _PickledArray:
    """Replaces `numpy.ndarray`. `tensor` holds the values of a numeric array."""

    tensor: Tensor | None = None

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        self.load_buffer(data, dtype, shape, "F" if is_fortran else "C")

    def load_buffer(
        self, data: Any, dtype: _PickledDtype, shape: Any, order: Any, axes: Any = None
    ) -> "_PickledArray":
        numpy_dtype = dtype.dtype
        if numpy_dtype.kind not in "fiub":
            return self
        if isinstance(data, str):  # pickled by Python 2
            data = data.encode("latin-1")
        array = np.frombuffer(data, numpy_dtype).reshape(shape, order="C" if axes else order)
        if axes:
            array = array.transpose(axes)
        self.tensor = torch.from_numpy(array.astype(numpy_dtype.newbyteorder("="), order="C"))
        return self


def _rebuild_tensor(storage: Any, offset: int, size: Any, stride: Any, *_: Any) -> Tensor:
    return torch._utils._rebuild_tensor(storage, offset, size, stride)  # type: ignore[no-any-return]


_ALLOWED_GLOBALS: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),
    ("torch", "_rebuild_tensor"): _rebuild_tensor,
    ("torch", "_rebuild_tensor_v2"): _rebuild_tensor,
    ("torch", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("numpy", "dtype"): _PickledDtype,
    ("numpy", "_reconstruct"): _PickledArray,
    ("numpy", "_frombuffer"): lambda *arguments: _PickledArray().load_buffer(*arguments),
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = _ALLOWED_GLOBALS.get((module.partition(".")[0], name))
        if allowed is None:
            return type("Placeholder", (_Placeholder,), {})
        # A new function each time, since a pickle can set attributes on the objects that it loads.
        return lambda *arguments: allowed(*arguments)

    def load(self) -> Any:
        # Old torch files also refer to classes by id, and for those torch.load may write files.
        resolve = getattr(self, "persistent_load", None)
        if resolve:
            self.persistent_load = lambda key: resolve(key) if key[0] == "storage" else _Placeholder  # type: ignore[method-assign]
        return super().load()


def _unpickle(file: Any, **_: Any) -> Any:
    return _RestrictedUnpickler(file, encoding="latin-1").load()


def _load_checkpoint(path: Path) -> Any:
    with path.open("rb") as file:
        header = file.read(32)
        file.seek(TAR_MAGIC_OFFSET)
        if file.read(len(TAR_MAGIC)) == TAR_MAGIC:
            raise UserError(
                f"{path} is a tar archive, as PyTorch saved weights until 2017, and fsdet does not "
                "unpack those. For torchvision's ResNets, give the name instead, such as "
                "torchvision/resnet101. Otherwise load and save it again with PyTorch."
            )
        if header[8:9] == b"{":
            return load_file(path)
        file.seek(0)
        if header.startswith(b"PK"):
            # torch.load would pass a TorchScript archive to its interpreter.
            member_names = zipfile.ZipFile(file).namelist()
            if any(name.endswith("constants.pkl") for name in member_names):
                raise ValueError("it is a TorchScript program")
        elif LEGACY_TORCH_MAGIC not in header:
            return _unpickle(file)
    # `weights_only` would refuse the whole file over one config object or NumPy value.
    restricted = types.SimpleNamespace(
        __name__=__name__, Unpickler=_RestrictedUnpickler, load=_unpickle
    )
    return torch.load(path, "cpu", restricted, weights_only=False, encoding="latin-1")


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return the named tensors in the .safetensors, .pth or .pkl file at `path`."""
    try:
        content = _load_checkpoint(path)
    except UserError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(
            f"{path} cannot be read as weights ({error}). Download it again."
        ) from error
    for wrapper_key in ("model", "state_dict", "blobs"):
        if isinstance(content, Mapping) and isinstance(content.get(wrapper_key), Mapping):
            content = content[wrapper_key]
    tensors = {}
    items = dict.items(content) if isinstance(content, dict) else ()
    for key, value in items:
        tensor = value.tensor if isinstance(value, _PickledArray) else value
        if isinstance(tensor, Tensor):
            tensors[str(key).removeprefix("module.")] = tensor
    if not tensors:
        raise UserError(f"{path} holds no named tensors. Save the model's state_dict instead.")
    return tensors
