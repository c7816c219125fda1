"""--shard-model: FSDP2 splits the rows of each weight matrix among the ranks of a node.

The parameters that the recipe gave its optimiser become views of this rank's rows. So the
optimiser and the running average work on plain tensors, and hold only their share. Vectors and
scalars, about a thousandth of a model, stay whole on every rank, and in fp32.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from nunatak.runtime.checkpoints.average import averaged_weights
from nunatak.runtime.ranks.group import Group
from nunatak.runtime.ranks.process import return_freed_memory
from nunatak.training.layers import repeated_layers

State = dict[str, Any]


def make_mesh(group: Group) -> DeviceMesh:
    """Shard within each node, and replicate across nodes."""
    ranks = group.ranks_per_shard()
    if ranks == group.world_size:
        return init_device_mesh(group.device.type, (ranks,), mesh_dim_names=("shard",))
    shape = group.world_size // ranks, ranks
    return init_device_mesh(group.device.type, shape, mesh_dim_names=("replicate", "shard"))


class _Root(nn.Module):
    """FSDP changes the class of what it wraps, and a checkpoint names the task's class."""

    def __init__(self, task: nn.Module) -> None:
        super().__init__()
        self.task = task

    def forward(self, batch: Any) -> Any:
        return self.task(batch)


class Shards:
    """Shards `task` in place, with the leader's weights. All ranks call every method together.

    Layers are gathered in `layer_dtype`, and gradients are reduced in `reduce_dtype`.
    """

    def __init__(
        self,
        task: nn.Module,
        group: Group,
        layer_dtype: torch.dtype | None = None,
        reduce_dtype: torch.dtype = torch.float32,
    ) -> None:
        self._task, self._group, self._mesh = task, group, make_mesh(group)
        if group.device.type == "cpu":  # The gathered layers would fragment the heap.
            return_freed_memory(1 << 19)
        self.module: Any = _Root(task)  # Training calls this in place of the task.
        self._sharded: dict[Tensor, DTensor] = {}  # FSDP's parameter for each of the recipe's
        self._whole = [p for p in task.parameters() if p.ndim < 2]
        for tensor in (*self._whole, *task.buffers()):
            tensor.data = self._from_leader(tensor)
        # A layer with tied weights stays with the root, which gathers all that no layer has.
        uses = Counter(p for _, p in task.named_parameters(remove_duplicate=False))
        self._layers: dict[str, Any] = {
            path: layer
            for path, layer in repeated_layers(task).items()
            if all(uses[p] == 1 for p in layer.parameters())
        }
        for layer in self._layers.values():
            has_rnn = any(isinstance(module, nn.RNNBase) for module in layer.modules())
            dtype = None if has_rnn else layer_dtype  # Recurrences run in fp32, without autocast.
            policy = MixedPrecisionPolicy(dtype, reduce_dtype, cast_forward_inputs=False)
            self._shard(layer, mp_policy=policy, reshard_after_forward=True)
        # FSDP would prefetch by the order of past calls, which validation makes differ by rank.
        layers = [*self._layers.values()]
        for layer, before in zip(layers, [*layers[:1], *layers], strict=False):
            layer.set_modules_to_backward_prefetch([before])
        self._shard(self.module, mp_policy=MixedPrecisionPolicy(reduce_dtype=reduce_dtype))

    def _from_leader(self, tensor: Tensor) -> Tensor:
        """The leader's values, on the device. The other ranks' `tensor` gives only the shape."""
        shared = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._group.device)
        if self._group.is_leader:
            shared.copy_(tensor.detach())
        with self._group.watch("sharing the weights", meets_peers=True):
            distributed.broadcast(shared, src=0)
        return shared

    def _shard(self, module: nn.Module, **options: Any) -> None:
        named = module.named_parameters()
        own = {name: p for name, p in named if p.ndim > 1 and not isinstance(p, DTensor)}
        for parameter in own.values():
            parameter.data = self._from_leader(parameter)
        fully_shard(module, mesh=self._mesh, ignored_params={*self._whole}, **options)
        for name, parameter in own.items():
            sharded: Any = module.get_parameter(name)
            self._sharded[parameter], parameter.data = sharded, sharded.detach().to_local()

    def _own_rows(self, whole: Tensor) -> Tensor:
        rows, place = -(-len(whole) // self._mesh.size(-1)), self._mesh.get_local_rank("shard")
        return whole[place * rows : (place + 1) * rows].clone()

    def adopt(self, optimizer: torch.optim.Optimizer) -> None:
        """Note the optimiser's order of parameters, and cut down any state that it has already."""
        self._optimized = [p for group in optimizer.param_groups for p in group["params"]]
        for state in optimizer.state.values():
            state.update({k: self._own_rows(t) for k, t in state.items() if _is_matrix(t)})

    def finish_backward(self) -> None:
        """Average the gradients that FSDP does not, and hand the others to the optimiser."""
        for parameter, sharded in self._sharded.items():
            gradient: Any = sharded.grad
            parameter.grad = None if gradient is None else gradient.to_local()
        if gradients := _gradients(self._whole):
            flat = torch.cat([gradient.flatten() for gradient in gradients])
            distributed.all_reduce(flat.div_(self._group.world_size))
            parts = flat.split([gradient.numel() for gradient in gradients])
            torch._foreach_copy_(gradients, [*map(Tensor.view_as, parts, gradients)])

    def gradient_norm(self) -> Tensor:
        """The norm of the whole model's gradient, which is the same on every rank."""
        own, whole = (
            torch.nn.utils.get_total_norm(_gradients(each)).to(self._group.device).square()
            for each in ([p for p in self._sharded if p.numel()], self._whole)
        )
        distributed.all_reduce(own, group=self._mesh.get_group("shard"))
        return (own + whole).sqrt()

    def zero_gradients(self) -> None:
        for parameter in (*self._whole, *self._sharded, *self._sharded.values()):
            parameter.grad = None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Let each rank run the model as often as it likes, though gathering a layer takes all.

        A decoder runs once per token, so it stays gathered. Any other layer is gathered when a
        rank asks for it, and a rank that has finished goes on answering until all have.
        """
        held = [layer for path, layer in self._layers.items() if "decoder" in path]
        others = [layer for path, layer in self._layers.items() if "decoder" not in path]
        with ExitStack() as stack:
            for layer in held:
                layer.set_reshard_after_forward(False)
                stack.callback(layer.set_reshard_after_forward, True)
            with self._group.watch("gathering the weights", meets_peers=True):
                for unit in (self.module, *held):
                    unit.unshard()
            for number, layer in enumerate(others):
                hook = partial(self._gather_on_request, others, number)
                stack.enter_context(layer.register_forward_pre_hook(hook, prepend=True))
            yield
            self._gather_on_request(others, len(others))
            for unit in (self.module, *held, *others):
                unit.reshard()

    def _gather_on_request(self, layers: Sequence[Any], wanted: int, *_: Any) -> None:
        """Gather layers with the other ranks, until it is the turn of `wanted`.

        The lowest request goes first, which keeps the ranks in step. `len(layers)` asks for none.
        """
        while True:
            requests = self._group.sum([number == wanted for number in range(len(layers) + 1)])
            number = next(number for number, count in enumerate(requests) if count)
            if number < len(layers):
                with self._group.watch("gathering the weights", meets_peers=True):
                    layers[number].reshard()  # After an error, it may be gathered on one rank.
                    layers[number].unshard()
            if number == wanted:
                return
            layers[number].reshard()

    def label(self, state: State) -> State:
        """A checkpoint of this rank, with every shard as a `DTensor`, which knows its whole."""
        state = dict(state)
        if average := state.get("average"):
            weights = self._task.get_submodule("model").state_dict()
            means = {k: _like(mean, weights[k]) for k, mean in average["weights"].items()}
            state["average"] = average | {"weights": means}
        wholes = [self._sharded.get(parameter, parameter) for parameter in self._optimized]
        moments = {
            i: {k: _like(t, wholes[i]) if _is_matrix(t) else t for k, t in own.items()}
            for i, own in state["optimizer"]["state"].items()
        }
        return state | {"optimizer": state["optimizer"] | {"state": moments}}

    def collect(self, state: State) -> State:
        """Join a checkpoint's `DTensor`s in the leader's main memory. The others keep nothing."""

        def join(tensor: Any) -> Tensor | None:
            with self._group.watch("gathering a checkpoint", meets_peers=True):
                whole = tensor.detach().full_tensor()
                return whole.to("cpu", copy=True) if self._group.is_leader else None

        return tree_map_only(DTensor, join, state)

    def distribute(self, state: State) -> State:
        """This rank's part of the leader's checkpoint, sent one tensor at a time."""
        if self._group.is_leader and "average" in state:
            average = {"count": state["average"]["count"], "weights": averaged_weights(state)}
            state = state | {"average": average}
        outline = self._group.broadcast_outline(state)
        state, now = dict(state if self._group.is_leader else outline), self._task.state_dict()

        def weights(given: State, prefix: str) -> State:
            found = {}
            for name, tensor in given.items():
                found[name], target = self._from_leader(tensor), now.get(prefix + name)
                if isinstance(target, DTensor) and target.shape == tensor.shape:
                    found[name] = _like(self._own_rows(found[name]), target)
            return found

        def moment(tensor: Tensor) -> Tensor:
            whole = self._from_leader(tensor)
            return self._own_rows(whole) if _is_matrix(whole) else whole

        for key, value in outline.items():
            if key in ("model", "task_weights"):
                state[key] = weights(state[key], "model." if key == "model" else "")
            elif key == "average":
                state[key] = value | {"weights": weights(state[key]["weights"], "model.")}
            else:
                take = moment if key == "optimizer" else lambda t: self._from_leader(t).cpu()
                state[key] = tree_map_only(Tensor, take, state[key])
        return state


def _is_matrix(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 1


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _like(rows: Tensor, other: Tensor) -> Tensor:
    """`rows` as a shard of a tensor that is laid out as `other`, if that is sharded."""
    if not isinstance(other, DTensor):
        return rows
    mesh, placements = other.device_mesh, other.placements
    return DTensor.from_local(rows, mesh, placements, shape=other.shape, stride=other.stride())
