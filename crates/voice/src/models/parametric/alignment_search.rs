//! Monotonic alignment search: the Viterbi path through the left-to-right HMM of a text. Costs are in nats.

use super::{CENTER_STATE, START_TOKEN_ID, STATE_COUNT};
use crate::text::TokenKind;

/// The distribution of every pause.
pub const SILENCE_DISTRIBUTION: usize = STATE_COUNT * START_TOKEN_ID + CENTER_STATE;
/// The cost of skipping the first or the last state of a spoken token.
const SKIP_COST: f32 = 15.0;
/// A pause between words has this many frames at least and costs this much, so that a stop's closure is none.
const MIN_WORD_PAUSE_FRAME_COUNT: usize = 8;
const WORD_PAUSE_COST: f32 = 25.0;
/// A path stays in a band of this many nodes around the diagonal, about 20 s of speech, so that time is linear.
const MAX_BAND_WIDTH: usize = 1024;

/// A node of the HMM. It takes at least one frame unless it is skipped.
#[derive(Clone, Copy)]
pub struct Node {
    /// The index among the states of the text, `[S, STATE_COUNT]`.
    pub state: usize,
    /// The index among the states of the vocabulary, `[vocabulary_size, STATE_COUNT]`.
    pub distribution: usize,
    entry_cost: f32,
    /// The number of nodes up to this one that can be skipped together, and the cost of that.
    skip: Option<(usize, f32)>,
}

/// `token_ids` has the start token. Consecutive spaces and punctuation share one pause, which belongs to the first.
pub fn build_nodes(token_ids: &[usize], token_kinds: &[TokenKind]) -> Vec<Node> {
    let mut nodes: Vec<Node> = Vec::new();
    for (position, &token_id) in token_ids.iter().enumerate() {
        let follows_pause = nodes.last().is_some_and(|node| node.distribution == SILENCE_DISTRIBUTION);
        let pause_state = STATE_COUNT * position + CENTER_STATE;
        let pause = Node { state: pause_state, distribution: SILENCE_DISTRIBUTION, entry_cost: 0.0, skip: None };
        match token_kinds[token_id] {
            TokenKind::Spoken => nodes.extend((0..STATE_COUNT).map(|state| Node {
                state: STATE_COUNT * position + state,
                distribution: STATE_COUNT * token_id + state,
                entry_cost: 0.0,
                skip: (state != CENTER_STATE).then_some((1, SKIP_COST)),
            })),
            TokenKind::Space if !follows_pause => {
                nodes.extend([pause; MIN_WORD_PAUSE_FRAME_COUNT - 1]);
                nodes.push(Node {
                    entry_cost: WORD_PAUSE_COST,
                    skip: Some((MIN_WORD_PAUSE_FRAME_COUNT, 0.0)),
                    ..pause
                });
            }
            TokenKind::Punctuation if !follows_pause => nodes.push(Node { skip: Some((1, 0.0)), ..pause }),
            _ => {}
        }
    }
    nodes
}

/// The best path that is about to enter a node.
#[derive(Clone, Copy)]
struct Entry {
    score: f32,
    /// The node of its last frame.
    source: usize,
}

/// Writes the entry of each of `nodes`, and that of their end, for the paths that end in each with `scores`.
fn find_entries(nodes: &[Node], scores: &[f32], start_score: f32, entries: &mut Vec<Entry>) {
    entries.clear();
    entries.push(Entry { score: start_score, source: 0 });
    for (index, (node, &score)) in nodes.iter().zip(scores).enumerate() {
        let skipping = node.skip.and_then(|(node_count, cost)| {
            let entry = entries[(index + 1).checked_sub(node_count)?];
            Some(Entry { score: entry.score - cost, ..entry })
        });
        entries.push(skipping.filter(|entry| entry.score > score).unwrap_or(Entry { score, source: index }));
    }
}

/// Returns the node of each frame, or `None` if there are too few frames. `score_frame` returns the log-likelihood of a
/// frame under a distribution, from the indices of the two.
pub fn search_alignment(
    nodes: &[Node],
    frame_count: usize,
    score_frame: impl Fn(usize, usize) -> f32,
) -> Option<Vec<usize>> {
    let width = nodes.len().min(MAX_BAND_WIDTH);
    let get_band = |frame_index: usize| {
        let start =
            ((frame_index + 1) * nodes.len() / frame_count.max(1)).saturating_sub(width / 2).min(nodes.len() - width);
        start..start + width
    };
    // Each distribution's latest log-likelihood, with the index of its frame.
    let mut likelihoods = vec![(usize::MAX, 0.0); nodes.iter().map(|node| node.distribution + 1).max()?];
    let mut scores = vec![f32::NEG_INFINITY; nodes.len()];
    let mut entries = Vec::new();
    // For each frame and node of its band, the distance to the node of the previous frame. That is a dozen at most.
    let mut distances: Vec<u8> = Vec::with_capacity(frame_count * width);
    for frame_index in 0..frame_count {
        let (nodes, scores) = (&nodes[get_band(frame_index)], &mut scores[get_band(frame_index)]);
        find_entries(nodes, scores, if frame_index == 0 { 0.0 } else { f32::NEG_INFINITY }, &mut entries);
        distances.extend(scores.iter_mut().zip(nodes).zip(&entries).enumerate().map(
            |(index, ((score, node), entry))| {
                let (scored_frame, likelihood) = &mut likelihoods[node.distribution];
                if *scored_frame != frame_index {
                    (*scored_frame, *likelihood) = (frame_index, score_frame(frame_index, node.distribution));
                }
                let entry_score = entry.score - node.entry_cost;
                let source = if entry_score > *score { entry.source } else { index };
                *score = score.max(entry_score) + *likelihood;
                (index - source) as u8
            },
        ));
    }
    let last_band = nodes.len() - width..;
    find_entries(&nodes[last_band.clone()], &scores[last_band.clone()], f32::NEG_INFINITY, &mut entries);
    let mut index = last_band.start + entries.last().filter(|end| end.score.is_finite())?.source;
    let mut path = vec![0; frame_count];
    for (frame_index, node_index) in path.iter_mut().enumerate().rev() {
        *node_index = index;
        index -= usize::from(distances[frame_index * width + index - get_band(frame_index).start]);
    }
    Some(path)
}

#[cfg(test)]
mod tests {
    use super::*;
    use TokenKind::{Modifier, Punctuation, Space, Spoken};

    /// Aligns `start, 2, space, modifier, 3, end` to frames that each fit only the given distribution.
    fn align(frames: &[usize]) -> Option<Vec<usize>> {
        let nodes = build_nodes(&[0, 2, 4, 5, 3, 1], &[Punctuation, Punctuation, Spoken, Spoken, Space, Modifier]);
        let path = search_alignment(
            &nodes,
            frames.len(),
            |index, distribution| if distribution == frames[index] { 0.0 } else { -100.0 },
        );
        Some(path?.into_iter().map(|index| nodes[index].state).collect())
    }

    #[test]
    fn pauses_and_outer_states_are_optional() {
        assert_eq!(align(&[6, 7, 7, 8, 10, 1]).unwrap(), [3, 4, 4, 5, 13, 16]);
        let frames = [&[1, 7][..], &[1; 9], &[9, 10, 11]].concat();
        assert_eq!(align(&frames).unwrap(), [&[1, 4][..], &[7; 9], &[12, 13, 14]].concat());
    }

    #[test]
    fn a_text_that_is_wider_than_the_band_is_aligned() {
        let nodes = build_nodes(&[2, 3].repeat(MAX_BAND_WIDTH), &[Punctuation, Punctuation, Spoken, Spoken]);
        let expected = Vec::from_iter((0..nodes.len()).flat_map(|index| vec![index; 1 + index / 100 % 3]));
        let score_frame =
            |index: usize, distribution| -100.0 * f32::from(distribution != nodes[expected[index]].distribution);
        assert_eq!(search_alignment(&nodes, expected.len(), score_frame), Some(expected));
    }

    #[test]
    fn every_spoken_token_needs_a_frame() {
        assert_eq!(align(&[1, 1]).unwrap(), [4, 13]);
        assert_eq!([align(&[7]), align(&[])], [None, None]);
    }
}
