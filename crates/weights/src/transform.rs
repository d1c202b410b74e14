//! Transforms that convert the output channels of a stored tensor to those that a model expects.

/// The number of regression targets of one box.
const BOX_DELTA_COUNT: usize = 4;

/// Each variant's documentation starts with its keyword in a key map.
#[derive(Clone, Debug, PartialEq)]
pub enum TensorTransform {
    /// `yx`: box deltas are stored as y, x, height, width.
    SwapXy,
    /// `pairs`: interleaved background and foreground logits are replaced by their difference.
    SubtractInterleavedLogits,
    /// `halves`: like `pairs`, with all background logits stored first.
    SubtractGroupedLogits,
    /// `background-last`: the background class is stored last.
    MoveBackgroundFirst,
    /// `no-background`: the background class has no box deltas, which become zero.
    InsertBackgroundDeltas,
    /// `after=LAYER`: a batch norm follows a layer with a bias, which is subtracted from its running mean. Holds the
    /// key of that bias.
    SubtractBias(String),
    /// `chunk=INDEX/COUNT`: takes one of `count` equal parts, such as the keys of a packed QKV projection.
    Chunk { index: usize, count: usize },
}

/// An output channel that equals stored channel `added` minus stored channel `subtracted`. `None` counts as zero.
#[derive(Clone, Copy)]
pub(crate) struct ChannelSource {
    pub added: Option<usize>,
    pub subtracted: Option<usize>,
}

impl TensorTransform {
    /// Parses every keyword except `after=LAYER`, which needs a key lookup.
    pub(crate) fn parse(keyword: &str) -> Option<Self> {
        Some(match keyword {
            "yx" => Self::SwapXy,
            "pairs" => Self::SubtractInterleavedLogits,
            "halves" => Self::SubtractGroupedLogits,
            "background-last" => Self::MoveBackgroundFirst,
            "no-background" => Self::InsertBackgroundDeltas,
            _ => {
                let (index, count) = keyword.strip_prefix("chunk=")?.split_once('/')?;
                let count = count.parse().ok()?;
                Self::Chunk { index: index.parse().ok().filter(|&index| index < count)?, count }
            }
        })
    }

    /// Returns the key of the bias that [`SubtractBias`](Self::SubtractBias) reads.
    pub(crate) fn get_bias_key(&self) -> Option<&str> {
        if let Self::SubtractBias(key) = self { Some(key) } else { None }
    }

    /// Returns the source of each output channel, for a tensor with `stored_count` output channels.
    pub(crate) fn map_channels(&self, stored_count: usize) -> Vec<ChannelSource> {
        let copy = |index: Option<usize>| ChannelSource {
            added: index.filter(|&index| index < stored_count),
            subtracted: None,
        };
        let subtract = |added, subtracted| ChannelSource { added: Some(added), subtracted: Some(subtracted) };
        let half_count = stored_count / 2;
        let channels = 0..stored_count;
        match *self {
            Self::SwapXy => channels.map(|channel| copy(Some(channel ^ 1))).collect(),
            Self::SubtractInterleavedLogits => {
                (0..half_count).map(|anchor| subtract(2 * anchor + 1, 2 * anchor)).collect()
            }
            Self::SubtractGroupedLogits => {
                (0..half_count).map(|anchor| subtract(half_count + anchor, anchor)).collect()
            }
            Self::MoveBackgroundFirst => {
                channels.map(|channel| copy(Some((channel + stored_count - 1) % stored_count))).collect()
            }
            Self::InsertBackgroundDeltas => {
                (0..stored_count + BOX_DELTA_COUNT).map(|channel| copy(channel.checked_sub(BOX_DELTA_COUNT))).collect()
            }
            Self::SubtractBias(_) => channels.map(Some).map(copy).collect(),
            Self::Chunk { index, count } => {
                let chunk_size = stored_count.checked_div(count).unwrap_or(0);
                channels.skip(index * chunk_size).take(chunk_size).map(Some).map(copy).collect()
            }
        }
    }
}
