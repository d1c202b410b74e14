//! The sections of a voice's HTML report: attention plots, spectrograms and audio.

use std::io::Cursor;

use checkrail_dataset::SplitSample;
use checkrail_findings::Result;
use checkrail_report::{Axis, Chart, Figure, Section, Series, Thumbnail};

use crate::data::{Clip, ClipAudio};
use crate::plan::Plan;
use crate::speech::Speech;

/// The maximum number of clips in the scatter plot of durations.
const MAX_POINT_COUNT: usize = 1500;
/// In pixels, as is the height.
const THUMBNAIL_WIDTH: usize = 392;
const THUMBNAIL_HEIGHT: usize = 200;
/// The side of one heatmap cell, in pixels.
const CELL_SIZE: usize = 4;
/// Embedded audio is truncated to this many samples, to limit the size of the report.
const MAX_AUDIO_SAMPLE_COUNT: usize = 500_000;
const EXAMPLE_CLIP_COUNT: usize = 2;

/// The voice's output for the text of one validation clip.
pub(crate) struct ValidationExample {
    pub attention_png: Vec<u8>,
    /// `[time_step_count, mel_count]`
    pub mels: Vec<f32>,
    /// `None` if SSRN is untrained.
    pub speech: Option<Speech>,
}

/// Returns a PNG of `values` `[time_step_count, row_count]`, which are from 0 to 1. Time is on the x axis, and row 0 is
/// at the bottom.
pub(crate) fn render_heatmap(values: &[f32], row_count: usize) -> Vec<u8> {
    let width = CELL_SIZE * values.len() / row_count;
    let height = CELL_SIZE * row_count;
    let image = image::RgbImage::from_fn(width as u32, height as u32, |x, y| {
        let value = values[x as usize / CELL_SIZE * row_count + row_count - 1 - y as usize / CELL_SIZE];
        image::Rgb([255.0 * value.sqrt(), 20.0 + 220.0 * value, 70.0 + 40.0 * value].map(|channel| channel as u8))
    });
    let mut png = Cursor::new(Vec::new());
    // Encoding into memory fails only for an empty image.
    image.write_to(&mut png, image::ImageFormat::Png).map_or(Vec::new(), |()| png.into_inner())
}

fn render_spectrogram(plan: &Plan, mels: &[f32]) -> Vec<u8> {
    // Squaring increases the contrast between speech and the noise floor.
    render_heatmap(&mels.iter().map(|value| value * value).collect::<Vec<_>>(), plan.settings.audio.n_mels)
}

fn build_figure(png: Vec<u8>, speech: Option<Speech>, caption: String) -> Figure {
    let wav_bytes = speech.map(|mut speech| {
        speech.samples.truncate(MAX_AUDIO_SAMPLE_COUNT);
        speech.to_wav()
    });
    Figure { thumbnails: vec![Thumbnail::new(png, THUMBNAIL_WIDTH, THUMBNAIL_HEIGHT, Vec::new())], wav_bytes, caption }
}

fn build_recording_figure(plan: &Plan, clip: &Clip) -> Result<Figure> {
    let ClipAudio { mels, waveform } = clip.load_audio(&plan.cache)?;
    let speech = Speech { sample_rate: plan.settings.audio.sample_rate, samples: waveform };
    let caption = format!("{}: {}", clip.get_name(), clip.utterance.text);
    Ok(build_figure(render_spectrogram(plan, &mels), Some(speech), caption))
}

/// Returns the sections about the training data of `plan`.
pub fn build_data_sections(plan: &Plan) -> Vec<Section> {
    let sampled_clips = plan.train.iter().step_by(plan.train.len() / MAX_POINT_COUNT + 1);
    let points = sampled_clips.map(|clip| (clip.token_ids.len() as f64 - 1.0, clip.seconds.into())).collect();
    let series = vec![Series { name: "clips".into(), points, marker_radius: Some(2) }];
    let chart = Chart::with_axes(Axis::linear("symbols"), Axis::linear("seconds"), series);
    let figures: Vec<Figure> =
        plan.train.iter().take(EXAMPLE_CLIP_COUNT).filter_map(|clip| build_recording_figure(plan, clip).ok()).collect();
    vec![
        Section::figures("Training clips", "After silence trimming and loudness normalization.", &figures),
        Section::charts("Duration against text length", "An outlier may have the wrong transcript.", &[chart]),
    ]
}

/// Returns the section that compares `example` with the recording of `clip`.
pub(crate) fn build_validation_section(plan: &Plan, clip: &Clip, example: ValidationExample) -> Section {
    let ValidationExample { attention_png, mels, speech } = example;
    let attention_caption =
        "The alignment, with time on the x axis and symbols on the y axis. It should be one rising line.";
    let mut figures = vec![
        build_figure(attention_png, None, attention_caption.into()),
        build_figure(render_spectrogram(plan, &mels), speech, "Synthesized speech".into()),
    ];
    figures.extend(build_recording_figure(plan, clip));
    Section::figures("A validation clip", "", &figures)
}
