//! Aligning every clip to its text before training, and finding the clips whose text does not fit.

use std::cmp::Reverse;

use checkrail_dataset::SplitSample;
use checkrail_findings::{Code, Finding, Result};
use checkrail_train::partition_load_results;
use rayon::prelude::*;

use crate::data::{Clip, FeatureCache};
use crate::models::parametric::{Aligner, Alignment, ParametricModel, START_TOKEN_ID};
use crate::text::TokenKind;

/// The aligner is fitted to about this much of the training data.
const MAX_FITTED_SECONDS: f32 = 900.0;
/// A clip's text is compared with this many of the most frequent symbols.
const RIVAL_COUNT: usize = 64;
/// With fewer clips the aligner memorizes each, whatever its text.
const MIN_COMPARED_CLIP_COUNT: usize = 30;
/// A clip is reported if its mismatch is this many times the median.
const MAX_MISMATCH_RATIO: f32 = 2.0;

/// Fits `aligner` to clips that are evenly spaced in `train`.
pub fn fit_aligner(aligner: &mut Aligner, model: &ParametricModel, train: &[Clip], cache: &FeatureCache) -> Result<()> {
    let stride = (train.iter().map(|clip| clip.seconds).sum::<f32>() / MAX_FITTED_SECONDS).ceil().max(1.0);
    let results = (train.par_iter().step_by(stride as usize))
        .map(|clip| Ok((&clip.token_ids[..], clip.load_vocoder_frames(cache, &model.vocoder)?)));
    // Training reports the clips that can no longer be read.
    let (clips, _) = partition_load_results(results.collect())?;
    aligner.fit(&clips, model.vocoder.get_mel_count());
    Ok(())
}

/// Returns the start token, which stands for silence, and the most frequent spoken tokens of `clips`.
fn list_rival_tokens(clips: &[&Clip], token_kinds: &[TokenKind]) -> Vec<usize> {
    let mut counts = vec![0_usize; token_kinds.len()];
    clips.iter().flat_map(|clip| &clip.token_ids).for_each(|&token_id| counts[token_id] += 1);
    let mut token_ids =
        Vec::from_iter((0..counts.len()).filter(|&id| counts[id] > 0 && token_kinds[id] == TokenKind::Spoken));
    token_ids.sort_by_key(|&token_id| Reverse(counts[token_id]));
    std::iter::once(START_TOKEN_ID).chain(token_ids.into_iter().take(RIVAL_COUNT)).collect()
}

pub fn align_clips(
    aligner: &Aligner,
    model: &ParametricModel,
    clips: &[&Clip],
    cache: &FeatureCache,
) -> Vec<Result<Alignment>> {
    let rival_ids = list_rival_tokens(clips, &model.token_kinds);
    let progress = indicatif::ProgressBar::new(clips.len() as u64);
    let alignments = clips.par_iter().map(|clip| {
        let frames = clip.load_vocoder_frames(cache, &model.vocoder)?;
        progress.inc(1);
        Ok(aligner.align(&clip.token_ids, &frames, model.vocoder.get_mel_count(), &rival_ids))
    });
    let alignments = alignments.collect();
    progress.finish_and_clear();
    alignments
}

/// Returns a finding for each of `clips` that fits its text far worse than the others do, the worst first.
pub fn report_mismatches(clips: &[&Clip], alignments: &[Result<Alignment>]) -> Vec<Finding> {
    let mismatches =
        clips.iter().zip(alignments).filter_map(|(clip, alignment)| Some((clip, alignment.as_ref().ok()?.mismatch)));
    let mut ranked = Vec::from_iter(mismatches);
    if ranked.len() < MIN_COMPARED_CLIP_COUNT {
        return Vec::new();
    }
    ranked.sort_by(|(_, first), (_, second)| second.total_cmp(first));
    // Synthetic audio can fit almost exactly.
    let median = ranked[ranked.len() / 2].1.max(1.0);
    let report = |(clip, mismatch): (&&Clip, f32)| {
        let message = format!(
            "{} does not align with this text: its mismatch is {:.1} times the median",
            clip.get_name(),
            mismatch / median
        );
        let finding =
            Finding::note(Code::TranscriptMismatch, message).hint("listen to the clip, and correct or remove its line");
        clip.utterance.location.locate_finding(finding)
    };
    ranked.into_iter().take_while(|&(_, mismatch)| mismatch > MAX_MISMATCH_RATIO * median).map(report).collect()
}
