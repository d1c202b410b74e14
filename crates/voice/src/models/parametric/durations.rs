//! The rules that turn predicted durations into whole numbers of frames.

use super::{CENTER_STATE, STATE_COUNT};
use crate::text::TokenKind;

/// A predicted pause of fewer frames is dropped. It is the mean of a rare pause and of none.
const MIN_PAUSE_FRAME_COUNT: f32 = 6.0;
/// Bounds the duration of a state, at a speed of 1.
pub const MAX_STATE_FRAME_COUNT: f32 = 100.0;

/// The limits on the duration of one state, in frames.
#[derive(Clone, Copy)]
pub struct DurationLimits {
    /// A shorter prediction becomes 0.
    pub threshold: f32,
    pub minimum: f32,
}

impl DurationLimits {
    pub fn for_token(kind: TokenKind) -> [Self; STATE_COUNT] {
        std::array::from_fn(|state| match (kind, state) {
            (TokenKind::Spoken, _) => Self { threshold: 0.0, minimum: f32::from(state == CENTER_STATE) },
            (TokenKind::Space | TokenKind::Punctuation, CENTER_STATE) => {
                Self { threshold: MIN_PAUSE_FRAME_COUNT, minimum: 0.0 }
            }
            _ => Self { threshold: f32::MAX, minimum: 0.0 },
        })
    }

    /// Returns whether the state can have frames.
    pub fn is_used(self) -> bool {
        self.threshold < f32::MAX
    }
}

/// Returns the frame count of each state. The cumulative sum is rounded, so that rounding errors do not add up.
pub fn round_durations(log_durations: &[f32], limits: impl Iterator<Item = DurationLimits>, speed: f32) -> Vec<u32> {
    let round_duration = |end: &mut f64, (log_duration, limits): (&f32, DurationLimits)| {
        let duration = log_duration.exp().min(MAX_STATE_FRAME_COUNT);
        let duration = if duration > limits.threshold { duration / speed } else { 0.0 };
        let start = std::mem::replace(end, *end + f64::from(duration.max(limits.minimum)));
        Some((end.round() - start.round()) as u32)
    };
    log_durations.iter().zip(limits).scan(0.0, round_duration).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_for_kinds(kinds: &[TokenKind], duration: f32, speed: f32) -> Vec<u32> {
        let limits = kinds.iter().copied().flat_map(DurationLimits::for_token);
        round_durations(&vec![duration.ln(); STATE_COUNT * kinds.len()], limits, speed)
    }

    #[test]
    fn no_spoken_token_is_skipped_at_any_speed() {
        for duration in [0.0, 0.3, 2.4, f32::INFINITY, f32::NAN] {
            let durations = round_for_kinds(&[TokenKind::Spoken; 7], duration, 4.0);
            assert!(
                durations.chunks(STATE_COUNT).all(|states| (1..=25).contains(&states[CENTER_STATE])),
                "{durations:?}"
            );
        }
    }

    #[test]
    fn only_long_pauses_are_kept_and_modifiers_have_no_frames() {
        let kinds = [TokenKind::Space, TokenKind::Modifier];
        assert_eq!(round_for_kinds(&kinds, 3.0, 1.0), [0; 6]);
        assert_eq!(round_for_kinds(&kinds, 20.0, 2.0), [0, 10, 0, 0, 0, 0]);
    }
}
