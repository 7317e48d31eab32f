"""The private parts of PyTorch that deferred results need."""

import torch
from torch.distributed import _composable_state

# The property behind `tensor.data`.
DATA = vars(torch._C.TensorBase)["data"]


def refuse_data_pointer(tensor: torch.Tensor, message: str) -> None:
    """Makes native code raise `message` if it asks for the address of the tensor's storage."""
    storage = torch.Tensor.untyped_storage(tensor)
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)


def is_freed_after_forward(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a parameter that FSDP has gathered, and frees when the forward ends."""
    for reference in list(_composable_state._module_state_mapping.values()):
        state = reference()
        # Older versions have one group.
        groups = getattr(state, "_fsdp_param_groups", [getattr(state, "_fsdp_param_group", None)])
        for group in filter(None, groups):
            frees = group.is_unsharded and group._reshard_after_forward
            if frees and any(tensor is each._unsharded_param for each in group.fsdp_params):
                return True
    return False
