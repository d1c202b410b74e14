"""DC-TTS. Sequences are `[B, T, C]`: clips, time steps and channels."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from .checkpoint import read_metadata

DILATIONS = [1, 3, 9, 27]
# The layers of each variable scope. An integer is a highway convolution with that dilation, `relu` and `linear` are 1x1
# convolutions with that activation, and `upsample` is a transposed convolution of stride 2.
LAYERS: dict[str, list[int | str]] = {
    "Text2Mel/TextEnc": ["relu", "linear", *DILATIONS, *DILATIONS, 1, 1, 1, 1],
    "Text2Mel/AudioEnc": ["relu", "relu", "linear", *DILATIONS, *DILATIONS, 3, 3],
    "Text2Mel/AudioDec": ["linear", *DILATIONS, 1, 1, "relu", "relu", "relu", "linear"],
    "SSRN": ["linear", 1, 3, "upsample", 1, 3, "upsample", 1, 3, "linear", 1, 1, "linear", "relu", "relu", "linear"],
}
MEL_COUNT = 80


@dataclass
class PaddedBatch:
    values: Tensor
    # `[B, T, 1]`, false on padding.
    mask: Tensor

    @staticmethod
    def from_sequences(sequences: list[Tensor]) -> "PaddedBatch":
        masks = [torch.ones(len(sequence), 1, dtype=torch.bool) for sequence in sequences]
        return PaddedBatch(pad_sequence(sequences, batch_first=True), pad_sequence(masks, batch_first=True))

    def compute_relative_positions(self) -> Tensor:
        """Returns `[B, T, 1]`: each time step's index over its sequence's length."""
        return (self.mask.cumsum(1) - 1) / self.mask.sum(1, keepdim=True)


class NetworkOutput(NamedTuple):
    logits: Tensor
    losses: dict[str, Tensor]


def compute_spectrogram_loss(logits: Tensor, targets: PaddedBatch) -> Tensor:
    """Returns the mean of binary cross-entropy plus L1 error, without the padding."""
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, targets.values, reduction="none")
    losses = cross_entropy + (logits.sigmoid() - targets.values).abs()
    return (losses * targets.mask).sum() / (targets.mask.sum() * logits.shape[2])


class DcTts:
    def __init__(self, checkpoint: Path, batch_path: Path) -> None:
        """`batch_path` is a file that dump-voice wrote. Every forward pass takes that batch."""
        self.settings = read_metadata(checkpoint)["settings"]
        self.weights = {
            name: (weight.to(memory_format=torch.channels_last) if weight.dim() == 4 else weight).requires_grad_()
            for name, weight in load_file(checkpoint).items()
        }
        token_ids = read_metadata(batch_path)["ids"]
        tensors = load_file(batch_path)

        def read_spectrograms(name: str, channels: int) -> PaddedBatch:
            clips = [tensors[f"{name}.{index}"].view(-1, channels) for index in range(len(token_ids))]
            return PaddedBatch.from_sequences(clips)

        self.token_ids = PaddedBatch.from_sequences([torch.tensor(ids) for ids in token_ids])
        self.mels = read_spectrograms("mels", MEL_COUNT)
        self.mel_segments = read_spectrograms("excerpt", MEL_COUNT)
        self.magnitudes = read_spectrograms("magnitudes", self.settings["fft_size"] // 2 + 1)

    def layer_norm(self, name: str, x: Tensor) -> Tensor:
        gamma = self.weights[f"{name}.weight"]
        beta = self.weights[f"{name}.bias"]
        return functional.layer_norm(x, x.shape[2:], gamma, beta, 1e-12)

    def conv(self, name: str, x: Tensor, dilation: int, is_causal: bool) -> Tensor:
        weight = self.weights[f"{name}/conv1d.weight"]
        bias = self.weights[f"{name}/conv1d.bias"]
        if weight.shape[3] == 1:
            return functional.linear(x, weight.flatten(1), bias)
        x = functional.pad(x, (0, 0, 2 * dilation, 0)) if is_causal else x
        padding = 0 if is_causal else dilation
        # As images of height 1, these tensors are channels-last without a copy.
        return functional.conv2d(x.mT[:, :, None], weight, bias, 1, (0, padding), dilation)[:, :, 0].mT

    def forward_layers(self, scope: str, x: Tensor, mask: Tensor | None) -> Tensor:
        """Applies `LAYERS[scope]`. The convolutions are causal if `mask` is None."""
        for number, layer in enumerate(LAYERS[scope], 2 if "TextEnc" in scope else 1):
            if isinstance(layer, int):
                name = f"{scope}/HC_{number}"
                gate, candidate = self.conv(name, x, layer, mask is None).chunk(2, 2)
                candidate = self.layer_norm(f"{name}/H2", candidate)
                x = torch.lerp(x, candidate, self.layer_norm(f"{name}/H1", gate).sigmoid())
            elif layer == "upsample" and mask is not None:
                name = f"{scope}/D_{number}"
                weight = self.weights[f"{name}/conv2d_transpose.weight"]
                bias = self.weights[f"{name}/conv2d_transpose.bias"]
                x = functional.conv_transpose2d(x.mT[:, :, None], weight, bias, (1, 2))[:, :, 0, :-1].mT
                x = self.layer_norm(f"{name}/normalize", x)
                mask = mask.repeat_interleave(2, 1)
            else:
                name = f"{scope}/C_{number}"
                x = self.conv(name, x, 1, False)
                if f"{name}/normalize.weight" not in self.weights:
                    return x
                x = self.layer_norm(f"{name}/normalize", x)
                x = x.relu() if layer == "relu" else x
            x = functional.dropout(x, self.settings["dropout"])
            x = x if mask is None else x * mask
        return x

    def forward_text2mel(self) -> NetworkOutput:
        embeddings = functional.embedding(self.token_ids.values, self.weights["Text2Mel/TextEnc/embed_1.weight"])
        keys, values = self.forward_layers("Text2Mel/TextEnc", embeddings, self.token_ids.mask).chunk(2, 2)
        queries = self.forward_layers("Text2Mel/AudioEnc", functional.pad(self.mels.values, (0, 0, 1, -1)), None)
        scores = queries @ keys.mT / keys.shape[2] ** 0.5
        attention = scores.masked_fill(~self.token_ids.mask.mT, -torch.inf).softmax(2)
        logits = self.forward_layers("Text2Mel/AudioDec", torch.cat([attention @ values, queries], 2), None).float()
        diagonal_distances = self.mels.compute_relative_positions() - self.token_ids.compute_relative_positions().mT
        penalties = 1 - torch.exp(-(diagonal_distances**2) / (2 * 0.2**2))
        guided_attention_loss = (attention * penalties * self.mels.mask).sum() / self.mels.mask.sum()
        losses = {
            "mel": compute_spectrogram_loss(logits, self.mels),
            "attention": self.settings["guide_weight"] * guided_attention_loss,
        }
        return NetworkOutput(logits, losses)

    def forward_ssrn(self) -> NetworkOutput:
        logits = self.forward_layers("SSRN", self.mel_segments.values, self.mel_segments.mask).float()
        return NetworkOutput(logits, {"magnitude": compute_spectrogram_loss(logits, self.magnitudes)})
