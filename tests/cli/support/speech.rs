//! Writes speech datasets, in which each symbol is a tone.

use std::f32::consts::TAU;

use hound::{SampleFormat, WavReader, WavSpec, WavWriter};

use super::TestDirectory;

pub const TEXTS: [&str; 6] = ["a bad cab.", "dab a bed", "bead, ace", "cede", "a face", "fade, dad!"];
pub const MONO_WAV: WavSpec =
    WavSpec { channels: 1, sample_rate: 8000, bits_per_sample: 16, sample_format: SampleFormat::Int };

/// Returns a text of two words that differs for each `index` below 1000.
pub fn generate_text(index: usize) -> String {
    let digits = format!("{:04o}", (index * 2731 + 1234) % 4096);
    let letters: String = digits.bytes().map(|digit| char::from(digit - b'0' + b'a')).collect();
    format!("{} {}", &letters[..2], &letters[2..])
}

/// Returns the center frequency of the tone for `symbol`, in Hz.
fn get_tone_frequency(symbol: char) -> f32 {
    200.0 + 450.0 * (symbol as u32 % 8) as f32
}

/// Returns a waveform with 0.1 s for each symbol of `text`: 7 sinusoids, 50 Hz apart, around the symbol's frequency.
pub fn synthesize_tones(text: &str, sample_rate: u32) -> Vec<f32> {
    let synthesize_symbol = |symbol: char| {
        let frequency = get_tone_frequency(symbol);
        let compute_sinusoid = move |index: u32, offset: f32| {
            (TAU * (frequency + 50.0 * offset) * index as f32 / sample_rate as f32 + offset * offset).sin()
        };
        (0..sample_rate / 10)
            .map(move |index| (-3..=3).map(|offset| 0.04 * compute_sinusoid(index, offset as f32)).sum())
    };
    text.chars().flat_map(synthesize_symbol).collect()
}

/// Returns the symbols from `a` to `d` whose tones are in `speech`, at 8 kHz, without repetitions.
pub fn decode_tones(speech: &[i16]) -> String {
    let compute_component = |frame: &[i16], frequency: f32| {
        let radians_per_sample = TAU * frequency / 8000.0;
        let [real, imaginary] = [f32::cos, f32::sin].map(|basis| {
            frame
                .iter()
                .zip(0..)
                .map(|(&sample, index)| f32::from(sample) * basis(radians_per_sample * index as f32))
                .sum::<f32>()
        });
        real.hypot(imaginary)
    };
    let compute_magnitude = |frame: &[i16], symbol: char| {
        (-6..=6)
            .map(|offset| compute_component(frame, get_tone_frequency(symbol) + 25.0 * offset as f32))
            .fold(0.0, f32::max)
    };
    // Each frame of 25 ms is decoded as the symbol with the strongest tone, unless it is silent.
    let decode_frame = |frame: &[i16]| {
        "abcd"
            .chars()
            .max_by(|&left, &right| compute_magnitude(frame, left).total_cmp(&compute_magnitude(frame, right)))
            .filter(|&symbol| compute_magnitude(frame, symbol) > 1e5)
    };
    let mut symbols: Vec<char> = speech.as_chunks::<200>().0.iter().filter_map(|frame| decode_frame(frame)).collect();
    symbols.dedup();
    String::from_iter(symbols)
}

impl TestDirectory {
    /// Returns the samples that the voice in `run` synthesizes for `text`.
    pub fn synthesize_speech(&self, run: &str, text: &str) -> Vec<i16> {
        self.run_with_arguments(0, &format!("speak {run} --out speech.wav"), &[text]);
        WavReader::open(self.path("speech.wav")).unwrap().samples().map(Result::unwrap).collect()
    }

    pub fn read_best_tensor(&self, run: &str, name: &str) -> Vec<f32> {
        let tensors = self.read_weights(&format!("{run}/best.safetensors"));
        tensors.into_iter().find(|(tensor_name, _)| tensor_name == name).unwrap().1
    }

    /// Returns a directory with 64 clips of words over the letters `a` to `d`.
    pub fn with_tone_words() -> Self {
        let texts: Vec<String> = (0..64)
            .map(|index: usize| {
                (0..3 + index % 3)
                    .map(|position| char::from(b'a' + (index * 37 / 4_usize.pow(position as u32) % 4) as u8))
                    .collect()
            })
            .collect();
        Self::with_speech(&texts.iter().map(String::as_str).collect::<Vec<_>>())
    }

    /// Returns a directory with `data/wavs/INDEX.wav` for each of `texts`, and their transcript `data/metadata.csv`.
    pub fn with_speech(texts: &[&str]) -> Self {
        let test_dir = Self::new();
        let mut transcript = String::new();
        for (index, text) in texts.iter().enumerate() {
            test_dir.write_clip(&format!("data/wavs/{index}.wav"), MONO_WAV, &synthesize_tones(text, 8000));
            transcript += &format!("{index}|{text}\n");
        }
        test_dir.write("data/metadata.csv", transcript);
        test_dir
    }

    /// Writes a WAV file with `waveform` in each channel.
    pub fn write_clip(&self, name: &str, spec: WavSpec, waveform: &[f32]) {
        let mut writer = WavWriter::create(self.create_parent_directories(name), spec).unwrap();
        for sample in waveform.iter().flat_map(|sample| vec![sample; spec.channels.into()]) {
            match spec.sample_format {
                SampleFormat::Float => writer.write_sample(*sample),
                SampleFormat::Int => {
                    writer.write_sample((sample * ((1 << (spec.bits_per_sample - 1)) - 1) as f32) as i32)
                }
            }
            .unwrap();
        }
    }
}
