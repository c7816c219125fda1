"""GPU kernels that a CUDA graph can hold, each as a torch operator.

`ctc` and `depthwise` define the operators, and the plain torch versions that run on the CPU.
`ctc_triton` and `depthwise_triton` hold the Triton versions. They are imported at the first call
on a GPU, because only the CUDA builds of torch come with Triton.
"""
