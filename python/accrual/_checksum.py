"""Notices a change to a tensor in one pass over it, without a copy."""

import math

import torch
from torch import Tensor

_LANES = 32
_BANDS = 16
# Any multiple of this gets all bands.
BANDED_BYTES = 8 * _LANES * _BANDS


def checksum(values: Tensor) -> Tensor:
    """Of a contiguous multiple of 256 bytes.

    It adds them as integers in interleaved lanes, so that changes of sign do not cancel out, and
    in consecutive bands, so that rows which move show too.
    """
    rows = values.view(torch.int64).view(-1, _LANES)
    return rows.view(math.gcd(len(rows), _BANDS), -1, _LANES).sum(1).view(-1)
