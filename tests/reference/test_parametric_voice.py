"""The parametric voice model against PyTorch, its export against ONNX Runtime, and its pitch against librosa."""

import json

import librosa
import numpy
import onnx
import onnxruntime
import pytest
import soundfile
from models.checkpoint import read_metadata
from models.parametric import PERIODICITY_BAND_COUNT, ParametricModel
from outputs import read_config
from voice_comparison import assert_gradients_match, dump_voice_step, isolate_feature_cache  # noqa: F401

END_TOKEN_ID = 1
MEL_COUNT = 80
REFERENCE_PITCH_HZ = 160
FRAMES_PER_SECOND = 100


def read_transcripts(dataset, line_indices):
    """Returns the texts of those lines of `dataset`'s metadata.csv, by clip name."""
    rows = [line.split("|") for line in (dataset / "metadata.csv").read_text().splitlines()]
    return {rows[index][0]: rows[index][-1] for index in line_indices}


def write_dataset(source_dataset, transcripts, output_directory):
    """Writes `transcripts` with symlinks to their clips in `source_dataset`, and returns `output_directory`."""
    (output_directory / "wavs").mkdir(parents=True)
    (output_directory / "metadata.csv").write_text("".join(f"{name}|{text}\n" for name, text in transcripts.items()))
    for name in transcripts:
        (output_directory / f"wavs/{name}.ogg").symlink_to((source_dataset / f"wavs/{name}.ogg").resolve())
    return output_directory


@pytest.fixture
def dataset(data_root, tmp_path):
    """Three sentences of different lengths."""
    source_dataset = data_root / "arctic-slt"
    return write_dataset(source_dataset, read_transcripts(source_dataset, [1, 4, 17]), tmp_path / "sentences")


def test_outputs_and_gradients(run_checkrail, dataset, tmp_path):
    run_directory = tmp_path / "run"
    run_checkrail("train", dataset, "--steps", 2, "--set=phonemes=true", "--set=dropout=0", "--out", run_directory)
    assert read_config(run_directory)["model"] == "parametric"
    tensors = dump_voice_step(tmp_path / "step", f"data={dataset}", f"weights={run_directory}")
    reference = ParametricModel(run_directory / "best.safetensors", tmp_path / "step")
    expected = reference.forward()
    token_mask = reference.token_ids.mask
    for name, mask in {"frames": reference.frames.mask, "log_durations": token_mask, "pitches": token_mask}.items():
        assert not mask.all()
        max_error = ((tensors[f"output.{name}"][:, 0] - getattr(expected, name)) * mask).abs().max()
        print(f"{name} within {max_error:.1e}")
        assert max_error < 1e-3, name
    expected_losses = {name: loss.item() for name, loss in expected.losses.items()}
    assert read_metadata(tmp_path / "step")["losses"] == pytest.approx(expected_losses, rel=1e-4)
    gradients = {name: tensor for name, tensor in tensors.items() if name.endswith((".weight", ".bias"))}
    assert_gradients_match(gradients, reference.weights, lambda: reference.forward().losses)


def export_character_voice(run_checkrail, dataset, run_directory):
    """Trains a narrow voice without phonemes, and returns the path of its ONNX model."""
    flags = ["--set=phonemes=false", "--set=width=32", "--set=warmup_steps=0", "--val", "none", "--steps", 40]
    run_checkrail("train", dataset, *flags, "--out", run_directory)
    run_checkrail("export", run_directory, "--out", run_directory / "voice.onnx")
    return run_directory / "voice.onnx"


def synthesize_with_onnx(session, text):
    symbols = json.loads(session.get_modelmeta().custom_metadata_map["symbols"])
    token_ids = numpy.array([*map(symbols.index, text), END_TOKEN_ID], numpy.int64)
    [audio] = session.run(["audio"], {"tokens": token_ids})
    return audio


def test_onnx_audio_matches_speak(run_checkrail, dataset, tmp_path):
    model_path = export_character_voice(run_checkrail, dataset, tmp_path / "run")
    onnx.checker.check_model(model_path, full_check=True)
    session = onnxruntime.InferenceSession(model_path)
    metadata = session.get_modelmeta().custom_metadata_map
    assert "".join(json.loads(metadata["symbols"])) == read_config(tmp_path / "run")["vocab"]
    assert metadata["phonemes"] == "false"
    for text in ["a", "not at this particular case, tom, apologized whittemore."]:
        run_checkrail("speak", tmp_path / "run", text, "--precision", "f32", "--out", tmp_path / "speech.wav")
        expected, sample_rate = soundfile.read(tmp_path / "speech.wav")
        audio = synthesize_with_onnx(session, text)
        assert metadata["sample_rate"] == str(sample_rate)
        assert audio.shape == expected.shape
        peak = abs(expected).max()
        max_error = abs(audio - expected).max()
        print(f"{len(audio)} samples with a peak of {peak:.3f}, within {max_error:.1e}")
        # A step of 16-bit PCM is 3e-5.
        assert peak > 0.01 and max_error < 1e-4


@pytest.mark.parametrize("dataset_name", ["arctic-slt", "arctic-bdl"])
def test_pitch_matches_librosa(data_root, tmp_path, dataset_name):
    source_dataset = data_root / dataset_name
    transcripts = read_transcripts(source_dataset, range(3))
    dataset = write_dataset(source_dataset, transcripts, tmp_path / "sentences")
    tensors = dump_voice_step(tmp_path / "step", f"data={dataset}", "trim_db=200", "loudness=none", "width=32")
    clip_errors = []
    expected_voiced_count = 0
    for index, name in enumerate(transcripts):
        waveform, sample_rate = soundfile.read(dataset / f"wavs/{name}.ogg")
        hop_length = sample_rate // FRAMES_PER_SECOND
        expected_hz, is_expected_voiced, _ = librosa.pyin(
            waveform, fmin=60, fmax=400, sr=sample_rate, frame_length=4 * hop_length, hop_length=hop_length
        )
        frames = tensors[f"frames.{index}"].view(-1, MEL_COUNT + PERIODICITY_BAND_COUNT + 1).numpy()
        assert len(frames) == len(expected_hz)
        is_voiced = frames[:, MEL_COUNT:-1].any(1)
        relative_errors = abs(REFERENCE_PITCH_HZ * 2 ** frames[:, -1] / expected_hz - 1)
        clip_errors.append(relative_errors[is_voiced & is_expected_voiced])
        expected_voiced_count += is_expected_voiced.sum()
    errors = numpy.concatenate(clip_errors)
    voiced_recall = len(errors) / expected_voiced_count
    gross_error_rate = (errors > 0.2).mean()
    median_error = numpy.median(errors)
    print(f"{len(errors)} frames: {voiced_recall=:.3f}, {gross_error_rate=:.4f}, {median_error=:.4f}")
    assert voiced_recall > 0.9 and gross_error_rate < 0.01 and median_error < 0.01


def test_swapped_transcripts_are_reported(run_checkrail, data_root, tmp_path):
    source_dataset = data_root / "arctic-bdl"
    transcripts = read_transcripts(source_dataset, range(200))
    names = sorted(transcripts, key=lambda name: len(transcripts[name]))
    swapped_pairs = [names[index : index + 2] for index in (40, 100, 160)]
    for first, second in swapped_pairs:
        transcripts[first], transcripts[second] = transcripts[second], transcripts[first]
    dataset = write_dataset(source_dataset, transcripts, tmp_path / "swapped")
    [report] = run_checkrail("check", dataset, "--json")
    findings = [finding for finding in report["findings"] if finding["code"] == "transcript-mismatch"]
    print(*(finding["message"] for finding in findings), sep="\n")
    expected_locations = [f"line {[*transcripts].index(name) + 1}" for pair in swapped_pairs for name in pair]
    assert sorted(finding["place"] for finding in findings) == sorted(expected_locations)
