"""The private parts of PyTorch that deferred results need."""

import torch


def refuse_data_pointer(tensor: torch.Tensor, message: str) -> None:
    """Makes native code raise `message` if it asks for the address of the tensor's storage."""
    storage = torch.Tensor.untyped_storage(tensor)
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)
