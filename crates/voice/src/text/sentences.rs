//! Splitting a text into chunks that are short enough to synthesize at once.

/// In characters.
const MAX_SENTENCE_LENGTH: usize = 180;
const SENTENCE_DELIMITERS: &str = ".?!。？！।؟";
const CLAUSE_DELIMITERS: &str = ",;:，、；";

/// Returns the byte offset after each character of `text[..limit]` for which `is_delimiter` is true. ASCII punctuation
/// counts only before a space, so that `3.5` is not split.
fn find_boundaries(
    text: &str,
    limit: usize,
    is_delimiter: impl Fn(char) -> bool,
) -> impl DoubleEndedIterator<Item = usize> {
    text[..limit].char_indices().filter_map(move |(offset, character)| {
        let end = offset + character.len_utf8();
        let is_standalone = !character.is_ascii_punctuation() || text[end..].starts_with(' ');
        (is_delimiter(character) && is_standalone).then_some(end)
    })
}

/// Splits the normalized `text` into sentences, or into words if `split_words` is true. A sentence that is too long is
/// split at its last clause boundary within the limit, or else at a space, or else at the limit.
pub fn split_sentences(text: &str, split_words: bool) -> Vec<&str> {
    let is_sentence_end = |character| SENTENCE_DELIMITERS.contains(character) || (split_words && character == ' ');
    let mut sentences = Vec::new();
    let mut remaining = text;
    while !remaining.is_empty() {
        let limit = remaining.char_indices().nth(MAX_SENTENCE_LENGTH).map_or(remaining.len(), |(offset, _)| offset);
        let end = (find_boundaries(remaining, limit, is_sentence_end).next())
            .or((limit == remaining.len()).then_some(limit))
            .or_else(|| {
                find_boundaries(remaining, limit, |character| CLAUSE_DELIMITERS.contains(character)).next_back()
            })
            .or_else(|| find_boundaries(remaining, limit, |character| character == ' ').next_back())
            .unwrap_or(limit);
        sentences.push(remaining[..end].trim_end());
        remaining = remaining[end..].trim_start();
    }
    sentences
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_split_at_sentences_then_clauses_then_spaces() {
        assert_eq!(split_sentences("It is 3.5 m. Is it?! 是。不", false), ["It is 3.5 m.", "Is it?!", "是。", "不"]);
        assert_eq!(split_sentences("one two", true), ["one", "two"]);
        let long_text = "word ".repeat(20) + "end, " + &"more ".repeat(50) + &"é".repeat(200);
        let lengths: Vec<usize> =
            split_sentences(&long_text, false).iter().map(|chunk| chunk.chars().count()).collect();
        assert_eq!(lengths, [104, 179, 69, 180, 20]);
    }
}
