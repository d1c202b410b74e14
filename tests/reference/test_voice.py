"""Audio features against librosa, DC-TTS against PyTorch, and checkpoints that TensorFlow wrote."""

import re
import shutil

import librosa
import numpy
import pytest
import soundfile
import torch
from models.checkpoint import read_metadata
from models.dctts import LAYERS, DcTts
from outputs import get_error, join_transfer_notes, read_config, read_findings
from safetensors.torch import load_file
from tf_models.slim import Slim
from voice_comparison import assert_gradients_match, dump_voice_step, isolate_feature_cache  # noqa: F401

DCTTS_VOCABULARY = "PE abcdefghijklmnopqrstuvwxyz'.?"
EMBEDDING_WEIGHT = "Text2Mel/TextEnc/embed_1.weight"
# DC-TTS at an eighth of its widths: each scope's input channels, and the output channels of its 1x1 convolutions.
INPUT_CHANNELS = {"Text2Mel/TextEnc": 16, "Text2Mel/AudioEnc": 80, "Text2Mel/AudioDec": 64, "SSRN": 80}
OUTPUT_CHANNELS = {
    "Text2Mel/TextEnc": [64, 64],
    "Text2Mel/AudioEnc": [32] * 3,
    "Text2Mel/AudioDec": [32] * 4 + [80],
    "SSRN": [64, 128] + [1025] * 4,
}


@pytest.fixture
def dataset(data_root, tmp_path):
    """Three spoken digits."""
    directory = tmp_path / "words"
    directory.mkdir()
    for digit, word in {1: "one", 7: "seven", 0: "zero"}.items():
        shutil.copyfile(data_root / f"digits/wavs/{digit}_jackson_0.wav", directory / f"{word}.wav")
        (directory / f"{word}.txt").write_text(word)
    return directory


def dump_dctts_step(output_path, *settings):
    """`input_noise` applies only to DC-TTS, so it also selects that model."""
    return dump_voice_step(output_path, "input_noise=0", *settings)


def assert_spectrogram_matches(tensor, amplitudes, padding_lengths):
    """Compares checkrail's normalized `tensor`, which ends in silent frames, with librosa's `[C, T]` `amplitudes`."""
    expected = numpy.clip((20 * numpy.log10(numpy.maximum(amplitudes.T, 1e-5)) + 80) / 100, 1e-8, 1)
    actual = tensor.view(-1, len(amplitudes)).numpy()
    assert len(actual) - len(expected) in padding_lengths and actual[len(expected) :].max() <= 1e-8
    errors_db = 100 * abs(actual[: len(expected)] - expected)
    max_error_db = errors_db[expected > 0.5].max()
    print(f"{len(amplitudes)} bins: mean error {errors_db.mean():.3f} dB, maximum above -30 dB {max_error_db:.3f} dB")
    assert errors_db.mean() < 0.01 and max_error_db < 0.01


@pytest.mark.parametrize(("extension", "sample_rate"), [("wav", 22050), ("flac", 22050), ("wav", 16000)])
def test_features_match_librosa(data_root, tmp_path, extension, sample_rate):
    path = tmp_path / f"a.{extension}"
    waveform, _ = librosa.load(data_root / "ljspeech8/wavs/LJ001-0002.wav", sr=sample_rate)
    soundfile.write(path, numpy.pad(waveform, 9000), sample_rate)
    (tmp_path / "a.txt").write_text("in being comparatively modern.")
    tensors = dump_dctts_step(tmp_path / "step", f"data={tmp_path}", "crop_steps=10000", "loudness=none", "trim_db=60")

    fft_size = 2048 if sample_rate == 22050 else 1024
    hop_length = 275 if sample_rate == 22050 else 200
    waveform, _ = librosa.effects.trim(soundfile.read(path)[0], frame_length=fft_size, hop_length=fft_size // 4)
    waveform = numpy.append(waveform[0], waveform[1:] - 0.97 * waveform[:-1])
    magnitudes = abs(
        librosa.stft(waveform, n_fft=fft_size, hop_length=hop_length, win_length=sample_rate // 20, pad_mode="reflect")
    )
    mels = (librosa.filters.mel(sr=sample_rate, n_fft=fft_size, n_mels=80) @ magnitudes)[:, ::4]
    assert_spectrogram_matches(tensors["mels.0"], mels, padding_lengths=[2])
    assert_spectrogram_matches(tensors["magnitudes.0"], magnitudes, padding_lengths=range(8, 12))


@pytest.mark.parametrize("model", ["auto", "dctts"])
def test_outputs_and_gradients(run_checkrail, dataset, tmp_path, model):
    # With --stage, `auto` is a DC-TTS whose size fits the data.
    flags = ["--model", model, "--stage", "both", "--steps", 2, "--set", "dropout=0"]
    run_checkrail("train", dataset, *flags, "--out", tmp_path / "run")
    tensors = dump_dctts_step(tmp_path / "step", f"data={dataset}", f"weights={tmp_path / 'run'}")
    reference = DcTts(tmp_path / "run/best.safetensors", tmp_path / "step")
    text2mel = reference.forward_text2mel()
    ssrn = reference.forward_ssrn()
    assert ((tensors["logits.mel"][:, 0] - text2mel.logits) * reference.mels.mask).abs().max() < 1e-3
    assert ((tensors["logits.magnitude"][:, 0] - ssrn.logits) * reference.magnitudes.mask).abs().max() < 1e-3
    expected_losses = {name: loss.item() for name, loss in (text2mel.losses | ssrn.losses).items()}
    assert read_metadata(tmp_path / "step")["losses"] == pytest.approx(expected_losses, rel=1e-4)
    gradients = {name: tensor for name, tensor in tensors.items() if "/" in name}
    assert_gradients_match(
        gradients, reference.weights, lambda: reference.forward_text2mel().losses | reference.forward_ssrn().losses
    )


def create_dctts_variables(scopes, symbol_count):
    """Returns a `Slim` with DC-TTS's variables in `scopes`, and some optimizer slots."""
    slim = Slim()

    def create_layer(layer_scope, conv_name, kernel_shape, norm_names, norm_channels):
        slim.create_variable(f"{layer_scope}/{conv_name}/kernel", kernel_shape, 0, 0.1)
        slim.create_variable(f"{layer_scope}/{conv_name}/bias", kernel_shape[-1:], 0.0, 0.1)
        for norm_name in norm_names:
            slim.create_variable(f"{layer_scope}/{norm_name}/gamma", [norm_channels], 1.0, 0.1)
            slim.create_variable(f"{layer_scope}/{norm_name}/beta", [norm_channels], 0.0, 0.1)

    if "Text2Mel/TextEnc" in scopes:
        slim.create_variable("Text2Mel/TextEnc/embed_1/lookup_table", [symbol_count, 16])
    for scope in scopes:
        channels = INPUT_CHANNELS[scope]
        output_channels = iter(OUTPUT_CHANNELS[scope])
        for number, layer in enumerate(LAYERS[scope], 2 if "TextEnc" in scope else 1):
            if layer == "upsample":
                create_layer(
                    f"{scope}/D_{number}", "conv2d_transpose", [1, 3, channels, channels], ["normalize"], channels
                )
            elif isinstance(layer, int):
                kernel_size = 1 if "TextEnc" in scope and number >= 14 else 3
                create_layer(
                    f"{scope}/HC_{number}", "conv1d", [kernel_size, channels, 2 * channels], ["H1", "H2"], channels
                )
            else:
                input_channels = channels
                channels = next(output_channels)
                create_layer(f"{scope}/C_{number}", "conv1d", [1, input_channels, channels], ["normalize"], channels)
    for name, variable in [*slim.variables.items()][:5]:
        slim.create_variable(f"{name}/Adam", variable.shape)
    slim.create_variable("gs/global_step", [1])
    return slim


def write_dctts_checkpoints(output_directory, symbol_count=32):
    """Writes DC-TTS's two log directories, and returns the values of their variables by name."""
    text2mel = create_dctts_variables([scope for scope in LAYERS if scope != "SSRN"], symbol_count)
    ssrn = create_dctts_variables(["SSRN"], symbol_count)
    for name, slim in {"LJ01-1": text2mel, "LJ01-2": ssrn}.items():
        (output_directory / name).mkdir()
        slim.save_checkpoint(output_directory / name / "model_gs_800k")
    return {name: variable.numpy() for name, variable in (text2mel.variables | ssrn.variables).items()}


def test_tensorflow_checkpoints_load_into_an_extended_or_reordered_vocabulary(run_checkrail, dataset, tmp_path):
    variables = write_dctts_checkpoints(tmp_path)
    extended_vocabulary = DCTTS_VOCABULARY + ",!-"
    vocabularies = {"LJ01": DCTTS_VOCABULARY, "LJ01-1": extended_vocabulary, "LJ01-2": "PE" + DCTTS_VOCABULARY[:1:-1]}
    wav_files = []
    for index, (log_directory, vocabulary) in enumerate(vocabularies.items()):
        run_directory = tmp_path / f"run{index}"
        flags = ["--weights", tmp_path / log_directory, "--vocab", vocabulary]
        run_checkrail("train", dataset, *flags, "--steps", 0, "--out", run_directory)
        notes = join_transfer_notes(read_findings(run_directory))
        assert "Text2Mel and SSRN" in notes and re.search(r"\b32\b", notes), notes
        assert ("`,` `!` `-`" in notes) == (vocabulary == extended_vocabulary), notes
        assert read_config(run_directory)["sample_rate"] == 22050
        run_checkrail("speak", run_directory, "it's ok.", "--out", tmp_path / "a.wav")
        wav_files.append((tmp_path / "a.wav").read_bytes())
    assert len(wav_files[0]) > 10_000 and wav_files[0] == wav_files[1] == wav_files[2]

    weights = load_file(tmp_path / "run1/best.safetensors")
    assert weights[EMBEDDING_WEIGHT].shape == (35, 16)
    for name, weight in weights.items():
        layer, suffix = name.split(".")
        tf_suffixes = ["bias", "beta"] if suffix == "bias" else ["kernel", "gamma", "lookup_table"]
        [tf_name] = variables.keys() & {f"{layer}/{tf_suffix}" for tf_suffix in tf_suffixes}
        expected = torch.from_numpy(variables[tf_name])
        if expected.dim() > 2:
            # PyTorch has a filter's last axis first, and its taps last.
            expected = expected.view(-1, *expected.shape[-2:]).permute(2, 1, 0)[:, :, None]
        assert torch.equal(weight[:32] if name == EMBEDDING_WEIGHT else weight, expected), name
    flags = ["--weights", tmp_path / "LJ01", "--vocab", extended_vocabulary]
    run_checkrail("train", dataset, *flags, "--steps", 2, "--out", tmp_path / "fine-tuned")


def test_a_checkpoint_with_another_vocabulary_size_needs_weight_vocab(run_checkrail, dataset, tmp_path):
    write_dctts_checkpoints(tmp_path, symbol_count=33)
    flags = ["--weights", tmp_path / "LJ01", "--json"]
    [report] = run_checkrail("check", dataset, *flags, expected_status=1)
    error = get_error(report)
    assert error["code"] == "bad-setting" and re.search(r"\b33\b", error["message"]), error
    [report] = run_checkrail("check", dataset, *flags, "--set", f"weight_vocab={DCTTS_VOCABULARY},")
    assert re.search(r"\b33\b", join_transfer_notes(report["findings"]))


@pytest.mark.parametrize(
    ("path", "clip_count"),
    [
        ("digits", 500),
        ("arctic-bdl", 200),
        ("ljspeech8", 8),
        *((f"ljspeech8/metadata_{extension}.csv", 8) for extension in ("wav", "flac", "mp3")),
    ],
)
def test_real_speech_loads_unmodified(run_checkrail, data_root, path, clip_count):
    # These transcripts give their one speaker four names.
    speaker_flags = ["--set", "speaker=all"] if path.endswith(".csv") else []
    [report] = run_checkrail("check", data_root / path, *speaker_flags, "--json")
    assert report["clips"] == clip_count
    assert [finding for finding in report["findings"] if finding["level"] != "note"] == []
