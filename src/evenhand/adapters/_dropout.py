"""Monte Carlo dropout with one mask for all rows, so that a pass is one network and no row depends on its batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

from evenhand._utils.exceptions import InputError

_DROPOUT_MODULES = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_DROPOUT_FUNCTIONS = {
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.alpha_dropout,
    functional.feature_alpha_dropout,
}
_RECURRENT_FUNCTIONS = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}


class FixedDropout(TorchFunctionMode):
    """Intercepts a model's dropout calls in evaluation mode, and applies seeded masks that all rows share.

    Args:
        model: The network, which must be in evaluation mode when it is called.
        seed: Determines the masks, together with the pass index and the position of the call in the pass.
        mask_builtin_dropout: Whether to also apply the dropout inside attention and stacked recurrent layers.
            It renumbers the calls, so a stored model must always be scored with the same setting.
    """

    def __init__(self, model: nn.Module, seed: int, *, mask_builtin_dropout: bool = False) -> None:
        super().__init__()
        if not any(map(_has_dropout, model.modules())):
            raise InputError(
                "the model has no dropout module with p > 0, so all passes would be identical. "
                "Add nn.Dropout and train with it."
            )
        self._model = model
        self._seed = seed
        self._mask_builtin_dropout = mask_builtin_dropout
        self._pass_index = 0
        self._call_count = 0
        self._called_modules: set[nn.Module] = set()
        # Maps the one-based number of a dropout call in a pass to the axis of its input that indexes rows.
        self._row_axes: dict[int, int] | None = None
        # While this is a list, dropout calls record their input's shape in it and apply no mask.
        self._recorded_shapes: list[torch.Size] | None = None
        # Inside nn.MultiheadAttention, the weights' first axis combines rows with this many heads.
        self._head_count: int | None = None

    @contextmanager
    def attach(self) -> Iterator[None]:
        """Prepare the model for the callables of `make_member`, and restore it on exit."""
        with ExitStack() as stack:
            for module in self._model.modules():
                if _has_dropout(module) or any(map(_has_dropout, module.children())):
                    stack.enter_context(module.register_forward_pre_hook(self._record_call))
                if self._mask_builtin_dropout and _is_attention(module):
                    # Attention modules pass a dropout rate of 0 unless this flag is set. Their children are unaffected.
                    stack.callback(setattr, module, "training", module.training)
                    module.training = True
            yield

    def make_member(self, pass_index: int) -> Callable[..., Any]:
        """Return a callable that runs the model with the masks of one pass."""

        def run_pass(*args: Any, **kwargs: Any) -> Any:
            if self._row_axes is None:
                self._row_axes = self._find_row_axes([*args, *kwargs.values()], list(kwargs))
            self._pass_index, self._call_count = pass_index, 0
            with self:
                output = self._model(*args, **kwargs)
            if not self._call_count:
                raise InputError("the model calls no dropout in evaluation mode, so all passes would be identical.")
            return output

        return run_pass

    def find_skipped_modules(self) -> list[str]:
        """Return the names of dropout modules that were not called although their parent module was."""
        names = []
        for parent_name, parent in self._model.named_modules():
            # An attention module may read its child's rate and apply the dropout itself.
            if parent in self._called_modules and not _is_attention(parent):
                for name, child in parent.named_children():
                    if isinstance(child, _DROPOUT_MODULES) and child.p > 0 and child not in self._called_modules:
                        names.append(f"{parent_name}.{name}".lstrip("."))
        return names

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUT_FUNCTIONS and kwargs["p"] > 0:
            if self._head_count is None:
                return self._apply_dropout(args[0], kwargs["p"], func)
            weights = args[0].unflatten(0, (-1, self._head_count))
            return self._drop_attention_weights(weights, kwargs["p"]).flatten(0, 1)
        if func is functional.scaled_dot_product_attention:
            return self._compute_attention(*args, **kwargs)
        if func is functional.multi_head_attention_forward:
            self._head_count = args[4]
            try:
                with self:
                    return redispatch_function(func, types, args, kwargs)
            finally:
                self._head_count = None
        if func in _RECURRENT_FUNCTIONS and self._mask_builtin_dropout and not kwargs:
            return self._run_recurrent_layers(func, args)
        return func(*args, **kwargs)

    def _record_call(self, module: nn.Module, _inputs: object) -> None:
        self._called_modules.add(module)

    def _apply_dropout(self, values: Tensor, p: float, dropout: Callable[..., Tensor] = functional.dropout) -> Tensor:
        """Apply the mask of the current call, which has length 1 on the row axis."""
        if self._recorded_shapes is not None:
            self._recorded_shapes.append(values.shape)
            return values
        self._call_count += 1
        seed = int(np.random.SeedSequence([self._seed, self._pass_index, self._call_count]).generate_state(1)[0])
        shape = list(values.shape)
        shape[(self._row_axes or {}).get(self._call_count, 0)] = 1

        def drop_constant(constant: float) -> Tensor:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                return dropout(torch.full(shape, constant, device="cpu"), p, training=True).to(values)

        # Every kind of dropout is an elementwise affine map, so its outputs for 0 and 1 determine it.
        shift = drop_constant(0.0)
        return values * (drop_constant(1.0) - shift) + shift

    def _draw_mask(self, shape: Sequence[int], p: float) -> Tensor:
        """Return the scaled mask of the current call for a single row."""
        return self._apply_dropout(torch.ones(1, 1, *shape), p)[0, 0]

    def _drop_attention_weights(self, weights: Tensor, p: float) -> Tensor:
        """Apply dropout to weights of shape (row, head, query, key), with a mask that padding does not change."""
        queries, keys = torch.meshgrid(*map(torch.arange, weights.shape[-2:]), indexing="ij")
        # Szudzik's pairing function numbers the (query, key) pairs independently of the sequence length.
        pair_indices = torch.where(queries < keys, keys**2 + queries, queries**2 + queries + keys)
        pair_count = max(weights.shape[-2:]) ** 2
        mask = self._draw_mask((pair_count, *weights.shape[1:-2]), p).movedim(0, -1)
        return weights * mask[..., pair_indices].to(weights)

    def _compute_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        """Compute `scaled_dot_product_attention`, whose own dropout would draw a different mask for each row."""
        kwargs |= {"attn_mask": attn_mask, "is_causal": is_causal}
        if not dropout_p:
            return functional.scaled_dot_product_attention(query, key, value, **kwargs)
        # With the identity matrix as the values, the output is the attention weights.
        identity = torch.eye(key.shape[-2]).to(value).expand(*value.shape[:-1], -1)
        weights = functional.scaled_dot_product_attention(query, key, identity, **kwargs)
        weights = self._drop_attention_weights(weights, dropout_p)
        if kwargs.get("enable_gqa"):
            value = value.repeat_interleave(query.shape[-3] // value.shape[-3], dim=-3)
        return weights @ value

    def _run_recurrent_layers(self, func: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Run a stacked RNN, GRU or LSTM one layer at a time, with dropout between the layers."""
        is_packed = not isinstance(args[3], bool)
        if is_packed:
            values, batch_sizes, hidden, parameters, has_biases, layer_count, p, _, bidirectional = args
        else:
            values, hidden, parameters, has_biases, layer_count, p, _, bidirectional, batch_first = args
        if layer_count == 1 or not p:
            return func(*args)
        # An LSTM has a hidden state and a cell state; the other types have only the first.
        states = [hidden] if isinstance(hidden, Tensor) else hidden
        parameter_count = len(parameters) // layer_count
        final_states = []
        for layer in range(layer_count):
            layer_states = [state.chunk(layer_count)[layer] for state in states]
            layer_hidden = layer_states[0] if isinstance(hidden, Tensor) else layer_states
            layer_parameters = parameters[layer * parameter_count : (layer + 1) * parameter_count]
            layer_args = (layer_hidden, layer_parameters, has_biases, 1, 0.0, False, bidirectional)
            if is_packed:
                if layer:
                    # Packed values are ordered by time step, with `batch_sizes[step]` rows in each.
                    mask = self._draw_mask((len(batch_sizes), values.shape[1]), p).to(values)
                    values = values * mask.repeat_interleave(batch_sizes.to(mask.device), dim=0)
                values, *layer_states = func(values, batch_sizes, *layer_args)
            else:
                if layer:
                    values = self._apply_dropout(values, p)
                values, *layer_states = func(values, *layer_args, batch_first)
            final_states.append(layer_states)
        return values, *map(torch.cat, zip(*final_states, strict=True))

    def _record_shapes(self, inputs: Sequence[Any], keywords: Sequence[str]) -> tuple[int, list[torch.Size]]:
        """Run the model without masks, and return its output's row count and the input shape of each dropout call.

        The last `len(keywords)` of `inputs` are passed by keyword.
        """
        shapes: list[torch.Size] = []
        positional_count = len(inputs) - len(keywords)
        keyword_inputs = dict(zip(keywords, inputs[positional_count:], strict=True))
        self._recorded_shapes = shapes
        try:
            with self:
                output = self._model(*inputs[:positional_count], **keyword_inputs)
        finally:
            self._recorded_shapes = None
        output = getattr(output, "logits", output)
        row_count = len(output) if isinstance(output, Tensor) and output.ndim else 1
        return row_count, shapes

    def _find_row_axes(self, inputs: Sequence[Any], keywords: Sequence[str]) -> dict[int, int]:
        """Find each dropout call's row axis (1 for time-major sequences): the one that grows with the batch size."""
        copies = [value.clone() if isinstance(value, Tensor) else value for value in inputs]
        row_count, shapes = self._record_shapes(copies, keywords)
        # If the sequence length equals the row count, the inputs' row axes are found by trial.
        # The first input and the others can differ, since a padding mask is always batch-major.
        for first_axis, other_axis in ((0, 0), (1, 0), (1, 1)):
            with suppress(RuntimeError, ValueError, AssertionError, IndexError):
                doubled_inputs = [
                    _duplicate_rows(value, row_count, other_axis if index else first_axis)
                    for index, value in enumerate(inputs)
                ]
                doubled_row_count, doubled_shapes = self._record_shapes(doubled_inputs, keywords)
                if doubled_row_count == 2 * row_count:
                    return {
                        number: int(shape[:1] == doubled[:1] and shape[1:2] != doubled[1:2])
                        for number, (shape, doubled) in enumerate(zip(shapes, doubled_shapes, strict=True), 1)
                    }
        return {
            number: int(len(shape) > 2 and shape[0] != row_count and shape[1] == row_count)
            for number, shape in enumerate(shapes, 1)
        }


def _has_dropout(module: nn.Module) -> bool:
    if isinstance(module, _DROPOUT_MODULES):
        return module.p > 0
    return isinstance(module, nn.MultiheadAttention | nn.RNNBase) and module.dropout > 0


def _is_attention(module: nn.Module) -> bool:
    return any("Attention" in base.__name__ for base in type(module).__mro__)


def _duplicate_rows(value: Any, row_count: int, preferred_axis: int) -> Any:
    """Copy a tensor, concatenated with itself along whichever of its first two axes has length `row_count`."""
    if not isinstance(value, Tensor):
        return value
    for axis in (preferred_axis, 1 - preferred_axis):
        if axis < value.ndim and value.shape[axis] == row_count:
            return torch.cat([value, value], dim=axis)
    return value.clone()
