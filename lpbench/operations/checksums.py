"""Checksums of a tensor's bytes, since a kernel can write to one without torch's knowing."""

import zlib

import torch
from torch import Tensor

PART_ELEMENTS = 2**22
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ODD = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D  # multipliers of xorshift* and of Knuth's MMIX


def checksum(tensor: Tensor, device: torch.device) -> int:
    """Only those that were taken on one `device` can be compared, wherever the tensors lie."""
    found = 0
    if tensor.numel():
        for part in tensor.detach().split(max(1, PART_ELEMENTS * len(tensor) // tensor.numel())):
            data = part.to(device).contiguous().as_strided((part.numel(),), (1,))
            if device.type != "cpu":  # the host would take seconds for a call's gigabytes
                data = mixed_sum(data).cpu()
            found = zlib.crc32(data.view(torch.uint8).numpy(), found)
    return found


def mixed_sum(data: Tensor) -> Tensor:
    """One int64 that depends on each value's bits and its place. Its arithmetic wraps round."""
    words = data.view(_WORDS[min(8, data.element_size())])
    mixed = torch.arange(len(words), device=data.device).mul_(_ODD[0]).add_(words)
    for odd in _ODD:
        mixed.bitwise_xor_((mixed >> 32).bitwise_and_(2**32 - 1)).mul_(odd)
    return mixed.bitwise_xor_((mixed >> 32).bitwise_and_(2**32 - 1)).sum(0, keepdim=True)
