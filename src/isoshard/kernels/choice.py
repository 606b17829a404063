"""The choice between plain and tuned kernels is a value that is passed to whatever runs one."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class KernelChoice:
    """Each field allows one tuned kernel. A case that the kernel does not take still runs the plain one."""

    fused_norm: bool = False
    fused_activation: bool = False
    fused_rotary: bool = False
    fused_dropout: bool = False
    fused_softmax: bool = False
    fused_fp8_cast: bool = False
    cudnn_attention: bool = False
    triton_attention: bool = False
    fp32_gemm_output: bool = False  # cuBLAS writes a 16-bit product's fp32 sums without rounding them.
    tp_overlap: bool = False  # A tensor-parallel product overlaps with its collective.


PLAIN = KernelChoice()
TUNED = KernelChoice(**{field.name: True for field in fields(KernelChoice)})
