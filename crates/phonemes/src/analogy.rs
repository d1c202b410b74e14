//! Pronunciation by analogy: the dictionary words with the longest matching context vote on each letter's phonemes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use crate::alignment::align_letters;
use crate::dictionary::{WORDS, get_entry_at};
use crate::symbols::{PRIMARY_STRESS, SECONDARY_STRESS, STRESS_MARKS, is_vowel};

/// Maximum number of matches that vote on one letter.
const MAX_VOTER_COUNT: usize = 24;
/// Factor by which a vote's weight grows for each point of context score.
const WEIGHT_BASE: f64 = 1.15;
/// Score for a matching context of 0, 1, 2, ... letters on one side. Near letters count more than distant ones.
const LEFT_SCORES: [i32; 8] = [0, 12, 20, 26, 31, 35, 38, 40];
const RIGHT_SCORES: [i32; 8] = [0, 18, 30, 38, 44, 49, 53, 56];

/// The result of the vote on one letter. Shares are fractions of the weight that voted for `phonemes`.
#[derive(Default)]
struct Prediction {
    phonemes: String,
    primary_share: f64,
    stressed_share: f64,
}

/// Returns, for each letter of `word`, the best matches as (context score, offset of that letter in `WORDS`).
fn find_matches(word: &str) -> Vec<Vec<(i32, usize)>> {
    let table = WORDS.as_bytes();
    let padded = format!("\n{word}\n").into_bytes();
    // A dictionary word is excluded from its own search, which lets tests measure accuracy on held-out words.
    let own_range = memchr::memmem::find(table, &padded).map_or(0..0, |offset| offset..offset + word.len() + 1);
    let mut matches = vec![Vec::new(); word.len()];
    for (start, bigram) in padded.windows(2).enumerate() {
        for offset in memchr::memmem::find_iter(table, bigram).filter(|offset| !own_range.contains(offset)) {
            if start > 0 && table[..offset].last() == Some(&padded[start - 1]) {
                continue; // Already found from an earlier bigram.
            }
            let length = padded[start..].iter().zip(&table[offset..]).take_while(|(left, right)| left == right).count();
            for index in start.max(1)..(start + length).min(word.len() + 1) {
                let left_length = index - start;
                let right_length = length - left_length - 1;
                let score = LEFT_SCORES[left_length.min(7)] + RIGHT_SCORES[right_length.min(7)];
                matches[index - 1].push((score, offset + left_length));
            }
        }
    }
    for letter_matches in &mut matches {
        if letter_matches.len() > MAX_VOTER_COUNT {
            // Ties are ordered by the bit-reversed offset, which samples the whole alphabet.
            letter_matches.select_nth_unstable_by_key(MAX_VOTER_COUNT, |&(score, offset)| {
                (Reverse(score), offset.reverse_bits())
            });
            letter_matches.truncate(MAX_VOTER_COUNT);
        }
    }
    matches
}

/// Returns the winner among `votes`, which are (phonemes with stress marks, weight). No votes give a silent letter.
fn count_votes(votes: impl Iterator<Item = (&'static str, f64)>) -> Prediction {
    let mut totals = BTreeMap::<String, [f64; 3]>::new();
    for (phonemes, weight) in votes {
        let [total, primary, stressed] =
            totals.entry(phonemes.replace(STRESS_MARKS, "").replace('ɝ', "ɚ")).or_default();
        *total += weight;
        *primary += weight * f64::from(phonemes.contains(PRIMARY_STRESS));
        *stressed += weight * f64::from(phonemes.contains(STRESS_MARKS));
    }
    let winner = totals.into_iter().max_by(|left, right| left.1[0].total_cmp(&right.1[0]));
    winner.map_or_else(Prediction::default, |(phonemes, [total, primary, stressed])| Prediction {
        phonemes,
        primary_share: primary / total,
        stressed_share: stressed / total,
    })
}

/// Predicts the phonemes of the lowercase ASCII `word`, with exactly one primary stress.
///
/// Returns `None` if the prediction has no vowel.
pub fn predict_pronunciation(word: &str) -> Option<String> {
    let mut alignments = HashMap::new();
    let mut predictions = Vec::new();
    for letter_matches in find_matches(word) {
        predictions.push(count_votes(letter_matches.into_iter().filter_map(|(score, offset)| {
            let entry = get_entry_at(offset);
            let alignment =
                alignments.entry(entry.word).or_insert_with(|| align_letters(entry.word.as_bytes(), entry.phonemes));
            Some((alignment.as_ref()?[offset - entry.word_offset], WEIGHT_BASE.powi(score)))
        })));
    }
    let (primary_index, _) = predictions
        .iter()
        .enumerate()
        .filter(|(_, prediction)| prediction.phonemes.contains(is_vowel))
        .min_by(|(_, left), (_, right)| right.primary_share.total_cmp(&left.primary_share))?;

    let mut output = String::new();
    for (index, Prediction { mut phonemes, stressed_share, .. }) in predictions.into_iter().enumerate() {
        if let Some(vowel_offset) = phonemes.find(is_vowel)
            && (index == primary_index || stressed_share > 0.5)
        {
            phonemes.insert(vowel_offset, if index == primary_index { PRIMARY_STRESS } else { SECONDARY_STRESS });
            phonemes = phonemes.replace('ə', "ʌ").replace('ɚ', "ɝ");
        }
        // Letters vote independently, so "or" can yield both a vowel and a syllabic r.
        if phonemes == "ɚ" && output.ends_with(['ɑ', 'ɔ', 'ɛ']) {
            phonemes = "ɹ".to_owned();
        } else if phonemes.ends_with(['ɚ', 'ɝ']) && output.ends_with('ə') {
            output.pop();
        }
        // Two letters can vote for the same consonant, which English does not double.
        if phonemes.contains(is_vowel) || !output.ends_with(&phonemes) {
            output += &phonemes;
        }
    }
    Some(output)
}

#[cfg(test)]
mod tests {
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{SeedableRng, seq::IndexedRandom};

    use super::*;
    use crate::dictionary::find_pronunciation;
    use crate::symbols::remove_stress;

    #[test]
    fn predicts_held_out_words() {
        let words: Vec<_> = WORDS.split_whitespace().collect();
        let sample_size = 200;
        let (mut error_count, mut phoneme_count, mut correct_count, mut exact_count) = (0, 0, 0, 0);
        for word in words.sample(&mut Xoshiro256PlusPlus::seed_from_u64(1), sample_size) {
            let predicted = predict_pronunciation(word).unwrap_or_default();
            assert!(predicted.is_empty() || predicted.matches(PRIMARY_STRESS).count() == 1, "{word}: {predicted}");
            let expected = find_pronunciation(word).unwrap();
            let distance = strsim::levenshtein(&remove_stress(&predicted), &remove_stress(expected));
            error_count += distance;
            phoneme_count += remove_stress(expected).chars().count();
            correct_count += usize::from(distance == 0);
            exact_count += usize::from(predicted == expected);
        }
        let error_rate = error_count as f64 / phoneme_count as f64;
        println!("of {sample_size} words, {correct_count} are correct without stress and {exact_count} with stress");
        println!("phoneme error rate: {error_rate:.4}");
        assert!(error_rate < 0.12, "expected a phoneme error rate below 0.12, got {error_rate}");
    }
}
