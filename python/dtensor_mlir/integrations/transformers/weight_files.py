"""Writes a checkpoint's files: one tensor at a time, and visible only once all are complete."""

import contextlib
import importlib
import json
import os
import re
import shutil
import struct
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from .deferred import values_of

_HEADER_LENGTH = struct.Struct("<Q")
# The name of a single file of weights, of one of several, or of their index. The groups are the
# model's name and the variant, as in "model.fp16-00001-of-00002.safetensors".
_WEIGHTS = re.compile(r"(.+?)(?:-\d{5}-of-\d{5})?\.safetensors(?:\.index(\..+)?\.json)?")
_SHARD = re.compile(r".+-\d{5}-of-\d{5}\.safetensors")


def _name_of(dtype: torch.dtype) -> str:
    """What the safetensors format calls `dtype`."""
    example = {"": torch.empty(1, dtype=dtype, device="cpu")}
    file = importlib.import_module("safetensors.torch").save(example)
    (length,) = _HEADER_LENGTH.unpack_from(file)
    return str(json.loads(file[_HEADER_LENGTH.size :][:length])[""]["dtype"])


def write_safetensors(
    tensors: Mapping[str, torch.Tensor],
    filename: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """As safetensors' `save_file`, which needs the values of all tensors at once."""
    # With the widest types first, each tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    names = {dtype: _name_of(dtype) for dtype in {tensor.dtype for tensor in tensors.values()}}
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, tensor in ordered:
        offsets = end, (end := end + tensor.numel() * tensor.element_size())
        header[name] = {
            "dtype": names[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(filename, "wb") as file:
        file.write(_HEADER_LENGTH.pack(len(text)) + text)
        for _, tensor in ordered:
            if tensor.numel():
                data = values_of(tensor).to("cpu", tensor.dtype).contiguous()
                file.write(data.view(-1).view(torch.uint8).numpy().data)
                del data  # Otherwise it would be held while the next tensor is read.


def _checkpoint_of(file: Path) -> str | None:
    """The name that the files of one model's weights share. It is None for any other file."""
    match = _WEIGHTS.fullmatch(file.name)
    return match and match[1] + (match[2] or "")


def _is_entry(file: Path) -> bool:
    """Whether a loader starts from `file`, and so takes the checkpoint to be complete."""
    return _checkpoint_of(file) is not None and not _SHARD.fullmatch(file.name)


def _publish(stage: Path, folder: Path) -> None:
    """Moves the files of `stage` into `folder`. At no time do old and new weights load together."""
    new = sorted(stage.iterdir(), key=_is_entry)
    replaced = set(filter(None, map(_checkpoint_of, new)))
    for old in sorted(folder.iterdir(), key=_is_entry, reverse=True):
        if _checkpoint_of(old) in replaced:
            old.unlink()
    for file in new:
        if file.is_dir():
            shutil.copytree(file, folder / file.name, dirs_exist_ok=True)
        else:
            file.replace(folder / file.name)


@contextlib.contextmanager
def staged(folder: str | os.PathLike[str]) -> Iterator[str]:
    """Gives an empty folder, whose files go into `folder` unless writing them fails."""
    target = Path(folder).absolute()
    target.mkdir(parents=True, exist_ok=True)
    hidden = tempfile.mkdtemp(prefix=".saving-", dir=target)
    # `push_to_hub` names the repository after the folder.
    (stage := Path(hidden, target.resolve().name)).mkdir()
    is_complete = False
    try:
        yield str(stage)
        is_complete = True
    finally:
        # The model card is the last file before an upload, whose failure must lose nothing.
        if is_complete or (stage / "README.md").exists():
            try:
                _publish(stage, target)
            except BaseException as error:
                # The old weights may be gone, so the new ones must stay.
                error.add_note(f"the files that were not moved to {target} are in {stage}")
                raise
        shutil.rmtree(hidden)
