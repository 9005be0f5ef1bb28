"""The fused cells of LSTM and GRU, which torch has only for CUDA. A workspace holds what the backward pass needs."""

import torch
from torch import Tensor


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _through_sigmoid(slope: Tensor, value: Tensor) -> Tensor:
    return slope * value * (1 - value)


def _through_tanh(slope: Tensor, value: Tensor) -> Tensor:
    return slope * (1 - value * value)


def lstm_cell(
    from_input: Tensor, from_state: Tensor, cell: Tensor, input_bias: Tensor | None = None, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    if cell.shape != (len(from_input), from_input.shape[1] // 4) or from_input.shape != from_state.shape:
        raise RuntimeError(f"An LSTM's gates of size {list(from_input.shape)} do not fit a state of {list(cell.shape)}")
    admit, keep, news, emit = (_biased(from_input, input_bias) + _biased(from_state, bias)).chunk(4, 1)
    admit, keep, news, emit = admit.sigmoid(), keep.sigmoid(), news.tanh(), emit.sigmoid()
    new_cell = keep * cell + admit * news
    return emit * new_cell.tanh(), new_cell, torch.cat([admit, keep, news, emit], 1)


def lstm_cell_backward(
    by_state: Tensor | None, by_cell: Tensor | None, cell: Tensor, new_cell: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    admit, keep, news, emit = workspace.chunk(4, 1)
    by_state, by_cell = (torch.zeros_like(cell) if slope is None else slope for slope in (by_state, by_cell))
    squashed = new_cell.tanh()
    by_cell = by_cell + _through_tanh(by_state * emit, squashed)
    by_gate = [
        _through_sigmoid(by_cell * news, admit),
        _through_sigmoid(by_cell * cell, keep),
        _through_tanh(by_cell * admit, news),
        _through_sigmoid(by_state * squashed, emit),
    ]
    by_gates = torch.cat(by_gate, 1)
    return by_gates, by_cell * keep, by_gates.sum(0) if has_bias else None


def gru_cell(
    from_input: Tensor, from_state: Tensor, state: Tensor, input_bias: Tensor | None = None, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if state.shape != (len(from_input), from_input.shape[1] // 3) or from_input.shape != from_state.shape:
        raise RuntimeError(f"A GRU's gates of size {list(from_input.shape)} do not fit a state of {list(state.shape)}")
    input_reset, input_keep, input_news = _biased(from_input, input_bias).chunk(3, 1)
    state_reset, state_keep, state_news = _biased(from_state, bias).chunk(3, 1)
    reset, keep = (input_reset + state_reset).sigmoid(), (input_keep + state_keep).sigmoid()
    news = (input_news + reset * state_news).tanh()
    return news + keep * (state - news), torch.cat([reset, keep, news, state, state_news], 1)


def gru_cell_backward(
    slope: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    reset, keep, news, state, state_news = workspace.chunk(5, 1)
    by_news = _through_tanh(slope * (1 - keep), news)
    by_reset, by_keep = _through_sigmoid(by_news * state_news, reset), _through_sigmoid(slope * (state - news), keep)
    by_input, by_state = torch.cat([by_reset, by_keep, by_news], 1), torch.cat([by_reset, by_keep, by_news * reset], 1)
    by_input_bias, by_bias = (by_input.sum(0), by_state.sum(0)) if has_bias else (None, None)
    return by_input, by_state, slope * keep, by_input_bias, by_bias
