"""The parametric voice model, without its aligner and its vocoder. Sequences are `[B, length, C]`.

Shapes: `B` clips, `S` tokens with the start token, `T` frames, `C` channels, `W` values in a vocoder frame.
"""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from .checkpoint import read_metadata
from .dctts import PaddedBatch

# The dilation of each residual block, by stack.
DILATIONS = {"encoder": [1, 1, 2, 1], "duration": [2], "pitch": [4, 12], "decoder": [1, 2, 4, 1, 2, 1]}
STATE_COUNT = 3
START_TOKEN_ID = 0
PERIODICITY_BAND_COUNT = 5
PITCH_INPUT_SCALE = 3.0
LOSS_WEIGHTS = {"mel": 1.0, "periodicity": 0.3, "pitch": 0.5, "duration": 0.05, "state_pitch": 0.2}


class ParametricOutput(NamedTuple):
    # `[B, T, W]`
    frames: Tensor
    # `[B, S, STATE_COUNT]`
    log_durations: Tensor
    # `[B, S, STATE_COUNT]`, in octaves.
    pitches: Tensor
    losses: dict[str, Tensor]


class ExpandedClip(NamedTuple):
    # `[T]`: each frame's index among the states of its clip.
    state_indices: Tensor
    # `[T, 3]`: each frame's position in its state from -1 to 1, and the log duration and the pitch of that state.
    frame_inputs: Tensor
    # `[S, STATE_COUNT]`: the mean pitch of each state, or 0 if it has no frames.
    state_pitches: Tensor


def expand_clip(durations: Tensor, frames: Tensor) -> ExpandedClip:
    """`durations` is `[S * STATE_COUNT]`, and its sum is the length of `frames`."""
    state_indices = torch.repeat_interleave(durations.long())
    pitches = torch.zeros_like(durations).index_add(0, state_indices, frames[:, -1]) / durations.clamp(min=1)
    offsets = torch.arange(len(frames)) - (durations.cumsum(0) - durations)[state_indices]
    frame_durations = durations[state_indices]
    positions = (2 * offsets + 1) / frame_durations - 1
    frame_inputs = torch.stack([positions, frame_durations.log(), PITCH_INPUT_SCALE * pitches[state_indices]], 1)
    return ExpandedClip(state_indices, frame_inputs, pitches.view(-1, STATE_COUNT))


def get_state_mask(symbol: str) -> list[bool]:
    """Returns which states of the English `symbol` can have frames."""
    if symbol in "ˈˌː":
        return [False] * STATE_COUNT
    return [symbol.isalnum(), True, symbol.isalnum()]


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum()


class ParametricModel:
    def __init__(self, checkpoint: Path, batch_path: Path) -> None:
        """`batch_path` is a file that dump-voice wrote. Every forward pass takes that batch."""
        self.settings = read_metadata(checkpoint)["settings"]
        self.weights = {
            name: (weight.to(memory_format=torch.channels_last) if weight.dim() == 4 else weight).requires_grad_()
            for name, weight in load_file(checkpoint).items()
            if not name.startswith("aligner.")
        }
        token_ids = [torch.tensor([START_TOKEN_ID, *ids]) for ids in read_metadata(batch_path)["ids"]]
        tensors = load_file(batch_path)
        self.channel_counts = [self.settings["mels"], PERIODICITY_BAND_COUNT, 1]
        frames = [tensors[f"frames.{index}"].view(-1, sum(self.channel_counts)) for index in range(len(token_ids))]
        durations = [tensors[f"durations.{index}"].flatten() for index in range(len(token_ids))]
        clips = list(map(expand_clip, durations, frames))

        self.token_ids = PaddedBatch.from_sequences(token_ids)
        self.frames = PaddedBatch.from_sequences(frames)
        self.durations = pad_sequence([counts.view(-1, STATE_COUNT) for counts in durations], batch_first=True)
        self.state_pitches = pad_sequence([clip.state_pitches for clip in clips], batch_first=True)
        self.frame_inputs = pad_sequence([clip.frame_inputs for clip in clips], batch_first=True)
        # `[B, T]`: each frame's index among the states of the padded batch.
        self.state_indices = pad_sequence(
            [clip.state_indices + index * self.durations[0].numel() for index, clip in enumerate(clips)],
            batch_first=True,
        )
        # The start token and the end-of-sequence token are pauses, like punctuation.
        state_masks = torch.tensor([get_state_mask(symbol) for symbol in ".." + self.settings["vocab"][2:]])
        self.duration_mask = state_masks[self.token_ids.values] & self.token_ids.mask

    def activate_input(self, name: str, x: Tensor) -> Tensor:
        gamma = self.weights[f"{name}.norm.weight"]
        beta = self.weights[f"{name}.norm.bias"]
        return functional.layer_norm(x, x.shape[2:], gamma, beta).relu()

    def apply_linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self.weights[f"{name}.weight"].flatten(1), self.weights[f"{name}.bias"])

    def project_output(self, stack: str, x: Tensor) -> Tensor:
        return self.apply_linear(f"{stack}.output.conv", self.activate_input(f"{stack}.output", x))

    def forward_stack(self, stack: str, x: Tensor, mask: Tensor) -> Tensor:
        dropout = self.settings["dropout"] / (2 if stack == "decoder" else 1)
        for index, dilation in enumerate(DILATIONS[stack]):
            name = f"{stack}.{index}"
            activations = functional.dropout(self.activate_input(name, x), dropout) * mask
            weight = self.weights[f"{name}.conv.weight"]
            bias = self.weights[f"{name}.conv.bias"]
            # As images of height 1, these tensors are channels-last without a copy.
            images = activations[:, None].permute(0, 3, 1, 2)
            x = x + functional.conv2d(images, weight, bias, 1, (0, dilation), (1, dilation)).squeeze(2).mT
        return x

    def compute_losses(self, frames: Tensor, log_durations: Tensor, pitches: Tensor) -> dict[str, Tensor]:
        channel_errors = ((frames - self.frames.values).abs() * self.frames.mask).sum((0, 1)) / self.frames.mask.sum()
        envelope_errors, periodicity_errors, pitch_errors = channel_errors.split_with_sizes(self.channel_counts)
        # Half the Poisson deviance.
        deviances = functional.poisson_nll_loss(log_durations, self.durations, reduction="none")
        deviances = deviances + self.durations.xlogy(self.durations) - self.durations
        losses = {
            "mel": envelope_errors.mean(),
            "periodicity": periodicity_errors.mean(),
            "pitch": pitch_errors.mean(),
            "duration": compute_masked_mean(deviances, self.duration_mask),
            "state_pitch": compute_masked_mean((pitches - self.state_pitches).abs(), self.durations > 0),
        }
        return {name: LOSS_WEIGHTS[name] * loss for name, loss in losses.items()}

    def forward(self) -> ParametricOutput:
        """The decoder reads the batch's durations and pitches, and not the predicted ones."""
        embeddings = functional.embedding(self.token_ids.values, self.weights["encoder.embedding.weight"])
        hidden = self.forward_stack("encoder", embeddings, self.token_ids.mask)
        log_durations, pitches = (
            self.project_output(stack, self.forward_stack(stack, hidden, self.token_ids.mask)).float()
            for stack in ("duration", "pitch")
        )
        states = self.project_output("encoder", hidden).view(-1, hidden.shape[2])
        x = functional.embedding(self.state_indices, states) + self.apply_linear("decoder.input", self.frame_inputs)
        frames = self.project_output("decoder", self.forward_stack("decoder", x, self.frames.mask)).float()
        return ParametricOutput(frames, log_durations, pitches, self.compute_losses(frames, log_durations, pitches))
