"""GPU kernels that a CUDA graph can hold, each as a torch operator.

`ctc`, `transducer` and `depthwise` define the operators, and the plain torch versions that run on
the CPU. The modules that end in `_triton` hold the Triton versions. They are imported at the first
call on a GPU, because only the CUDA builds of torch come with Triton.
"""

from torch import nn


def offered(model: nn.Module) -> set[str]:
    """The names of the kernels that some part of the model can use."""
    return {name for module in model.modules() for name in getattr(module, "kernels", ())}


def switch(model: nn.Module, name: str, *, is_on: bool) -> None:
    """Turn a kernel on or off in every module that offers it.

    A module offers a kernel by naming it in a dict called `kernels`, whose values say whether to
    use each one. They start as false, so that decoding and export take the plain torch path.
    """
    for module in model.modules():
        if name in (kernels := getattr(module, "kernels", {})):
            kernels[name] = is_on
